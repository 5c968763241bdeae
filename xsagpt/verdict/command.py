"""Is this idea better? Try it on a plain transformer and on the strong recipe, and say so.

    python -m xsagpt verdict gate
    python -m xsagpt verdict my_idea.py --dataset=my_text/ --hours=8
    python -m xsagpt verdict xsa+gate --against=xsa
    python -m xsagpt verdict xsa,xsa_gate=True --recipe=strong
    python -m xsagpt verdict --against=HEAD        # judges an edit of the code

Config files after the mode set the size, and the recipe is laid over them. Flags win over both.
The same command continues, and the next idea reuses the baseline's runs.
A winner that wins again on fresh seeds is kept, and the next idea is stacked on it.
"""

import math
import os
from collections.abc import Sequence
from contextlib import closing
from types import SimpleNamespace

from xsagpt.corpus.index import open_index, pin_revision
from xsagpt.corpus.shards import Corpus
from xsagpt.settings.arguments import find_config
from xsagpt.study import old_reports, page, snapshot
from xsagpt.study.comparison import Comparison
from xsagpt.study.page import count
from xsagpt.study.sweeps import Sweep, cost_table
from xsagpt.system import cli
from xsagpt.system.console import UserError, notice
from xsagpt.system.files import check_writable
from xsagpt.system.overwriting import check_outputs
from xsagpt.training import costs
from xsagpt.verdict import answer, baseline, glance, hours, judging, ledger, pace, protocol, stages
from xsagpt.verdict.edit import Edit, opened
from xsagpt.verdict.options import STAGES, Request, read_command
from xsagpt.verdict.protocol import MOST_PASSES, TOKENS_PER_PARAMETER, Plan

UNFINISHED = "its runs have not all finished. The same command continues."


def say_length(sweep: Sweep) -> None:
    """Of the baseline, at the largest size."""
    s = protocol.largest_pair(sweep.cells)[0].settings
    parameters, tokens = costs.size_of(costs.skeleton(s)).non_embedding, s.max_iters * s.step_tokens
    if sweep.first:
        print(
            f"A run trains {count(parameters)} non-embedding parameters on "
            f"{count(tokens)} tokens in {s.max_iters:,} steps, and is scored on up to "
            f"{count(s.final_eval_tokens or s.eval_tokens or 0)} held-out tokens.",
            flush=True,
        )
    if tokens < parameters:
        steps = math.ceil(TOKENS_PER_PARAMETER * parameters / s.step_tokens)
        notice(
            "that is less than one token for each parameter, so the verdict will be about the very "
            f"start of training. --max_iters={steps} gives {TOKENS_PER_PARAMETER} for each."
        )


def say_hours(plans: list[Plan], paces: dict[str, float] | None) -> None:
    """Of what is still to be trained."""
    runs, time, request = 0, 0.0, plans[0].request
    for plan in plans:
        if left := [
            c for c in pace.expected_cells(plan) if c.status() in ("new", "started", "stale")
        ]:
            try:
                paces = paces or pace.seconds_per_flop(plan)
            except UserError as error:  # such as device=cuda on a laptop
                print(f"The hours are not known here: {error}")
                return
            runs, time = runs + len(left), time + pace.hours(plan, left, paces)
    more = f" A close answer gets up to {STAGES[-1]} seeds." * (not request.options.seeds)
    print(
        f"With {request.seeds} seeds, {runs} run(s) are left. They take about "
        f"{time:,.2f} hours ({60 * time:,.0f} minutes) on this machine.{more}",
        flush=True,
    )


def dry_run(plans: list[Plan], paces: dict[str, float] | None) -> None:
    for plan in plans:
        for sweep in plan.texts:
            print(f"On {sweep.settings.dataset}:\n{sweep.costs()}")
        if beside := [cell for cell in pace.expected_cells(plan) if "run" in cell.labels]:
            print(f"For the skills and the costs:\n{cost_table(beside, [])}")
    say_hours(plans, paces)
    if plans[0].request.commit:
        print("That is for the edit. The commit takes as long again, unless it is trained.")


def check_json(plan: Plan) -> None:
    request = plan.request
    check_writable(plan.report_folder / "report.md")
    inputs = [*(str(find_config(name)) for name in request.files), str(plan.root)]
    corpora = {name for c in plan.cells for name in (c.settings.dataset, *c.settings.val_datasets)}
    check_outputs(inputs, SimpleNamespace(json=request.options.json, dataset=corpora))


def check_data(plan: Plan) -> None:
    """Before any run, since each speaks of its data only in its own log."""
    for flag, sweep in zip(("dataset", "second_dataset"), plan.texts, strict=False):
        s = sweep.settings
        with closing(Corpus(open_index(s, pin_revision(s)), s)) as corpus:
            corpus.validation(s.block_size)
            print(corpus.describe(), flush=True)
            has = corpus.training_tokens()
        reads = max(cell.settings.max_iters * cell.settings.step_tokens for cell in sweep.cells)
        if reads > MOST_PASSES * has:
            raise UserError(
                f"{s.dataset} is too short: a run reads {count(reads)} tokens, and it has about "
                f"{count(has)} to train on. Past {MOST_PASSES} passes, the arm that memorises "
                f"least would win. Give --{flag} a text of at least {count(reads / MOST_PASSES)} "
                f"tokens, {reads / MOST_PASSES / has:,.1f} times as much, or lower --max_iters."
            )


def confirm(plans: list[Plan], lines: list[Comparison], edit: Edit | None) -> Comparison | None:
    """The deciding recipe again, on seeds that had no part in choosing the winner."""
    o, c = plans[0].request.options, glance.deciding(lines)
    usual = not (o.hours or int(os.environ.get("WORLD_SIZE", 1)) > 1)  # --hours is not overrun
    if glance.word(lines) != "better" or not (usual if o.confirm is None else o.confirm):
        return None
    print(f"{page.answer(c)}\nConfirming that on fresh seeds.", flush=True)
    plan = plans[lines.index(c)]
    try:
        (sizes,) = stages.compare([protocol.changed(plan, confirming=True)], edit).values()
    except UserError as error:
        return Comparison(c.arm, c.baseline, {}, [], withheld=str(error).rstrip("."))
    return sizes[-1]


def judge(plans: list[Plan], edit: Edit | None) -> int:
    plan = plans[0]
    request, first = plan.request, plan.texts[0].first
    unfinished = f"No verdict on {request.names[0]}: {UNFINISHED}"
    if first:
        print("{} against {}, in {}".format(*request.names, plan.root), flush=True)
        # Now, so that a command that is killed leaves nothing that reads as its verdict.
        answer.write_json(request, "interrupted", unfinished)
        if any(c.status() != "finished" for each in plans for c in pace.expected_cells(each)):
            old_reports.set_aside(plan.report_folder)
    try:
        if not (by_recipe := stages.compare(plans, edit)):
            return 0
        again = confirm(plans, [sizes[-1] for sizes in by_recipe.values()], edit)
        return answer.conclude(plan, by_recipe, again, edit.diff if edit else "")
    except judging.Stopped as stop:
        if first:
            print(unfinished)
        return 128 + stop.args[0]
    except UserError:
        if first:
            ledger.add(plan, ledger.FAILED)
        raise


def run(request: Request, argv: Sequence[str], edit: Edit | None) -> int:
    plans, paces = protocol.plans(request), None
    planning_only, first = plans[0].texts[0].settings.dry_run, plans[0].texts[0].first
    for plan in plans:
        if not planning_only:
            check_json(plan)
            judging.check_networks(plan)
        if edit:
            edit.check(plan)
    if request.options.hours:
        plans, paces = hours.fitted(plans[0].request, request.options.hours)
    say_length(plans[0].texts[0])
    for remark in plans[0].remarks:
        notice(remark)
    if planning_only:
        if first:
            dry_run(plans, paces)
        return 0
    if first:
        check_data(plans[0])
    if not edit:
        snapshot.share_with_job(plans[0].root.parent, ["xsagpt.verdict.command", *argv])
    if paces:
        say_hours(plans, paces)
    return judge(plans, edit)


def main(argv: Sequence[str]) -> int:
    request = read_command(argv, __doc__ or "")
    try:
        request, said = baseline.chosen(request)
        if os.environ.get("RANK", "0") == "0":
            print(said, flush=True)
        with opened(request) as edit:
            return run(edit.request if edit else request, argv, edit)
    except KeyboardInterrupt:
        answer.no_verdict(request, "interrupted", UNFINISHED)
        raise
    except Exception as error:
        answer.no_verdict(request, "failed", str(error))
        raise


if __name__ == "__main__":
    cli.run(main)
