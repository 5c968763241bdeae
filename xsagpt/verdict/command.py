"""Is this attention better? Train it and a baseline on two texts and two skills, and say so.

    python -m xsagpt verdict gate
    python -m xsagpt verdict my_idea.py --dataset=my_text/ --hours=8
    python -m xsagpt verdict xsa+gate --against=xsa
    python -m xsagpt verdict xsa,xsa_gate=True --recipe=paper --ladder

Config files after the mode set the size, and the recipe is laid over them. Flags win over both.
The same command continues, and the next idea reuses the baseline's runs.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from types import SimpleNamespace

from filelock import FileLock, Timeout

from xsagpt import cli
from xsagpt.arguments import find_config
from xsagpt.checks.check import Unsound
from xsagpt.configurator import with_role
from xsagpt.console import UserError, notice
from xsagpt.corpus.index import open_index, pin_revision
from xsagpt.corpus.shards import Corpus
from xsagpt.files import check_writable, read_json, save_json
from xsagpt.overwriting import check_outputs
from xsagpt.study import figures, launch, old_reports, sentences, snapshot
from xsagpt.study.sweeps import Sweep, cost_table
from xsagpt.training import costs
from xsagpt.verdict import hours, judging, pace, picture, protocol, words
from xsagpt.verdict.finding import Finding
from xsagpt.verdict.options import Options, read_arm, read_command
from xsagpt.verdict.protocol import TOKENS_PER_PARAMETER, Plan, largest_pair

UNFINISHED = "Its runs have not all finished."


def mention_repeats(sweep: Sweep, mode: str, against: str) -> None:
    """As in `xsa,qk_norm=True`, under a recipe that gives qk_norm to both arms."""
    baseline, arm = (vars(cell.settings) for cell in sweep.cells[-2:])
    for name in sorted(read_arm(mode).keys() ^ read_arm(against).keys()):
        if name in arm and arm[name] == baseline[name]:
            notice(
                f"{name}={arm[name]} is given for one arm, but both have it, so it is not tested"
            )


def say_length(sweep: Sweep) -> None:
    """Of the baseline, at the largest size."""
    s = sweep.cells[-2].settings
    parameters, tokens = costs.size_of(costs.skeleton(s)).non_embedding, s.max_iters * s.step_tokens
    if sweep.first:
        print(
            f"A run trains {sentences.count(parameters)} non-embedding parameters on "
            f"{sentences.count(tokens)} tokens in {s.max_iters:,} steps, and is scored on up to "
            f"{sentences.count(s.final_eval_tokens or s.eval_tokens or 0)} held-out tokens.",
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
    plan.texts[0].mention_idle_settings()
    if plan.texts[0].first:
        for sweep in plan.texts:
            print(f"On {sweep.settings.dataset}:\n{sweep.costs()}")
        if beside := [cell for cell in pace.expected_cells(plan) if "run" in cell.labels]:
            print(f"For the skills and the costs:\n{cost_table(beside, [])}")
        say_hours(plan, paces)


def check_networks(plan: Plan) -> None:
    for cell in plan.cells:
        if reason := launch.refusal(cell.settings):
            raise Unsound(f"{reason} Nothing was trained.")


def check_data(plan: Plan) -> None:
    """Before any run, since each speaks of its data only in its own log."""
    for s in (sweep.settings for sweep in plan.texts if sweep.first):
        with closing(Corpus(open_index(s, pin_revision(s)), s)) as corpus:
            corpus.validation(s.block_size)
            print(corpus.describe(), flush=True)


def departs_from_default(plan: Plan) -> bool:
    """The track record is of the default protocol, on the default texts. It names its seeds."""
    _, files, flags, o, _ = plan.request
    usual = Options(against=o.against, seeds=o.seeds, jobs=o.jobs, out_dir=o.out_dir, json=o.json)
    return bool(files or flags.keys() - with_role("free") or o != usual or plan.remarks)


def write_json(plan: Plan, said: str, f: Finding | None = None) -> None:
    """For --json. Without `f`, or if its verdict is withheld, the figures are null."""
    mode, o = plan.request.mode, plan.request.options
    judged = f if f and not f.withheld else None
    found = judged and judged.whole.overall
    planned = [asdict(cell.settings) for cell in largest_pair(plan.texts[0].cells)[::-1]]
    ran = [run.settings for run in f.pairs[0]] if f and f.pairs else planned
    result = {
        "format": 1,
        "verdict": f.verdict if f else "can't tell",
        "arm": mode,
        "baseline": o.against,
        "margin": found and found.mean,
        "interval": found and [found.mean - found.half_width, found.mean + found.half_width],
        "p": judged and judged.whole.p,
        "seeds": len(f.pairs) if f else 0,
        "recipe": o.recipe,
        **words.details(judged),
        "track_record": read_json(words.TRACK_RECORD) if plan.is_full else None,
        "settings": {
            side: {name: value for name, value in each.items() if name not in ("seed", "out_dir")}
            for side, each in zip(("arm", "baseline"), ran, strict=True)
        },
        "notes": list({note: None for c in f.texts for note in c.notes}) if f else [],
        "paragraph": said,
        "report": f and str(plan.report_folder / "report.md"),
    }
    save_json(o.json, result)


def conclude(plan: Plan, trained: judging.Trained) -> None:
    departs, folder = departs_from_default(plan), plan.report_folder
    f, report = judging.read(plan, trained)
    said, c = words.paragraph(f, plan, report, departs), f.texts[0]
    print()
    if plan.is_full and not f.withheld:
        picture.draw(f, folder / "verdict.png")
        report.tables[:0] = words.sections(f)
        report.pictures.append("verdict.png")
    elif c.pairs and not plan.is_full:
        figures.draw_verdict(c, report.series, folder / "verdict.png")
    else:
        old_reports.set_aside(folder)
    report.write(folder, f"{c.arm} against {c.baseline}", paragraph=said)
    write_json(plan, said, f)
    notes = [f"- {note}" for note in report.notes]
    print(f"report: {folder / 'report.md'}", *notes, "", said, sep="\n")


def withhold(plan: Plan, why: str) -> str:
    """Leave nothing in place that could be read as this command's verdict."""
    said = f"There is no verdict on {plan.request.mode}. {why}"
    if plan.texts[0].first:
        old_reports.set_aside(plan.report_folder)
        write_json(plan, said)
    return said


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


def check_before_work(plan: Plan) -> None:
    request = plan.request
    check_writable(plan.report_folder / "report.md")
    inputs = [*(str(find_config(name)) for name in request.files), str(plan.root)]
    corpora = {name for c in plan.cells for name in (c.settings.dataset, *c.settings.val_datasets)}
    check_outputs(inputs, SimpleNamespace(json=request.options.json, dataset=corpora))
    try:
        check_networks(plan)
    except Unsound as error:
        withhold(plan, str(error))
        raise
    check_data(plan)


def judge(plan: Plan) -> int:
    first = plan.texts[0].first
    with turn(plan):
        # Another verdict may have tuned and trained the baseline since.
        plan.texts = [Sweep(sweep.layers) for sweep in plan.texts]
        if first:
            o = plan.request.options
            print(f"{plan.request.mode} against {o.against}, in {plan.root}", flush=True)
            if any(cell.status() != "finished" for cell in pace.expected_cells(plan)):
                withhold(plan, UNFINISHED)  # now, in case this command is killed
        trained = judging.train(plan)
        if trained.stopped:
            if first:
                print(withhold(plan, f"{UNFINISHED} The same command continues."))
            return 128 + trained.stopped
        if first and trained.trouble:
            print(withhold(plan, " ".join(trained.trouble.values())))
        elif first:
            conclude(plan, trained)
    return int(bool(trained.trouble))


def main(argv: Sequence[str]) -> int:
    request = read_command(argv, __doc__ or "")
    plan, paces, o = protocol.plan(request), None, request.options
    mention_repeats(plan.texts[0], request.mode, o.against)
    if not all(cell.settings.model_check for cell in plan.cells):
        notice("runs with model_check=False get no verdict, since a leak would look like a gain")
    if not (planning_only := plan.texts[0].settings.dry_run):
        check_before_work(plan)
    if o.hours:
        plan, paces = hours.fitted(request, o.hours)
    say_length(plan.texts[0])
    for remark in plan.remarks:
        notice(remark)
    if planning_only:
        dry_run(plan, paces)
        return 0
    snapshot.share_with_job(plan.root, ["xsagpt.verdict.command", *argv])
    if paces:
        say_hours(plan, paces)
    return judge(plan)


if __name__ == "__main__":
    cli.run(main)
