"""Is this idea better? Train it and a baseline on two texts and two skills, and say so.

    python -m xsagpt verdict gate
    python -m xsagpt verdict my_idea.py --dataset=my_text/ --hours=8
    python -m xsagpt verdict xsa+gate --against=xsa
    python -m xsagpt verdict xsa,xsa_gate=True --ladder

Config files after the mode set the size, and the recipe is laid over them. Flags win over both.
The same command continues, and the next idea reuses the baseline's runs.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from types import SimpleNamespace

from filelock import FileLock, Timeout

from xsagpt import cli
from xsagpt.arguments import find_config
from xsagpt.checks.check import Unsound
from xsagpt.console import UserError, notice
from xsagpt.corpus.index import open_index, pin_revision
from xsagpt.corpus.shards import Corpus
from xsagpt.files import check_writable
from xsagpt.overwriting import check_outputs
from xsagpt.study import launch, old_reports, snapshot
from xsagpt.study.cell import with_peers
from xsagpt.study.page import count
from xsagpt.study.sweeps import Sweep, cost_table
from xsagpt.training import costs
from xsagpt.verdict import answer, hours, judging, pace, protocol
from xsagpt.verdict.options import Request, read_command
from xsagpt.verdict.protocol import MOST_PASSES, TOKENS_PER_PARAMETER, Plan

UNFINISHED = "its runs have not all finished. The same command continues."


def say_length(sweep: Sweep) -> None:
    """Of the baseline, at the largest size."""
    s = sweep.cells[-2].settings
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


def say_hours(plan: Plan, paces: dict[str, float] | None) -> None:
    """Of what is still to be trained."""
    left = [c for c in pace.expected_cells(plan) if c.status() in ("new", "started", "stale")]
    try:
        time = pace.hours(plan, left, paces or pace.seconds_per_flop(plan)) if left else 0.0
    except UserError as error:  # such as device=cuda on a laptop
        print(f"The hours are not known here: {error}")
        return
    print(
        f"With {plan.request.options.seeds} seeds, {len(left)} run(s) are left. They take about "
        f"{time:,.2f} hours ({60 * time:,.0f} minutes) on this machine.",
        flush=True,
    )


def dry_run(plan: Plan, paces: dict[str, float] | None) -> None:
    if plan.texts[0].first:
        for sweep in plan.texts:
            print(f"On {sweep.settings.dataset}:\n{sweep.costs()}")
        if beside := [cell for cell in pace.expected_cells(plan) if "run" in cell.labels]:
            print(f"For the skills and the costs:\n{cost_table(beside, [])}")
        say_hours(plan, paces)


def check_json(plan: Plan) -> None:
    request = plan.request
    check_writable(plan.report_folder / "report.md")
    inputs = [*(str(find_config(name)) for name in request.files), str(plan.root)]
    corpora = {name for c in plan.cells for name in (c.settings.dataset, *c.settings.val_datasets)}
    check_outputs(inputs, SimpleNamespace(json=request.options.json, dataset=corpora))


def check_networks(plan: Plan) -> None:
    for cell in plan.cells:
        if reason := "".join(launch.checked(cell.settings)):
            old_reports.set_aside(plan.report_folder)
            raise Unsound(f"{reason.rstrip('.')}. Nothing was trained.")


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


@contextmanager
def turn(plan: Plan) -> Iterator[None]:
    """Verdicts that share a folder take turns, so that the baseline is trained once."""
    lock = FileLock(plan.root / ".verdict.lock")
    if plan.texts[0].first:
        try:
            lock.acquire(timeout=0)
        except Timeout:
            notice(f"waiting for another verdict, which shares the baseline in {plan.root}")
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


def judge(plan: Plan) -> int:
    request, first = plan.request, plan.texts[0].first
    with turn(plan):
        # Another verdict may have tuned and trained the baseline since.
        plan.texts = [Sweep(sweep.layers) for sweep in plan.texts]
        # An older release's runs are kept only if all are: it may have read other text.
        with_peers(plan.cells, differing_in=plan.cells[0].labels.keys())
        unfinished = f"No verdict on {request.mode}: {UNFINISHED}"
        if first:
            print(f"{request.mode} against {request.options.against}, in {plan.root}", flush=True)
            # Now, so that a command that is killed leaves nothing that reads as its verdict.
            answer.write_json(request, "interrupted", unfinished)
            if any(cell.status() != "finished" for cell in pace.expected_cells(plan)):
                old_reports.set_aside(plan.report_folder)
        if stopped := judging.train(plan):
            if first:
                print(unfinished)
            return 128 + stopped
        return answer.conclude(plan, judging.report(plan)) if first else 0


def run(request: Request, argv: Sequence[str]) -> int:
    plan, paces = protocol.plan(request), None
    if not (planning_only := plan.texts[0].settings.dry_run):
        check_json(plan)
        check_networks(plan)
    if request.options.hours:
        plan, paces = hours.fitted(plan.request, request.options.hours)
    say_length(plan.texts[0])
    for remark in plan.remarks:
        notice(remark)
    if planning_only:
        dry_run(plan, paces)
        return 0
    if plan.texts[0].first:
        check_data(plan)
    snapshot.share_with_job(plan.root, ["xsagpt.verdict.command", *argv])
    if paces:
        say_hours(plan, paces)
    return judge(plan)


def main(argv: Sequence[str]) -> int:
    request = read_command(argv, __doc__ or "")
    try:
        return run(request, argv)
    except KeyboardInterrupt:
        answer.no_verdict(request, "interrupted", UNFINISHED)
        raise
    except Exception as error:
        answer.no_verdict(request, "failed", str(error))
        raise


if __name__ == "__main__":
    cli.run(main)
