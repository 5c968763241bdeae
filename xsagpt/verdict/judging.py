"""Training and timing a plan's runs, and the report on them."""

from functools import partial

from xsagpt import train as trainer
from xsagpt.console import UserError
from xsagpt.study import launch, step_times
from xsagpt.study.cell import Cell, check_unchanged
from xsagpt.study.comparison import Comparison
from xsagpt.study.report import Report
from xsagpt.study.sweeps import outdated
from xsagpt.verdict import folder, pace, side_runs
from xsagpt.verdict.protocol import AXIS, Plan, largest_pair

ROUNDS = 10  # of timing, a second for each arm


def refuse_unfinished(reasons: list[tuple[Cell, str]]) -> None:
    """With the first thing that went wrong in each arm."""
    said: dict[str, str] = {}
    for cell, reason in reasons:
        arm, which = cell.labels[AXIS], cell.labels.get("run") or f"seed {cell.labels['seed']}"
        said.setdefault(arm, f"{arm}, {which}: {reason.rstrip('.') or 'it has not finished'}.")
    if said:
        raise UserError(" ".join(said.values()))


def check_finished(cells: list[Cell]) -> None:
    states = [(cell, *cell.state()) for cell in cells]
    refuse_unfinished([(cell, reason) for cell, status, reason in states if status != "finished"])


def next_round(plan: Plan, on_text: list[Cell], pair: list[Cell]) -> list[Cell]:
    """The runs on text go together, so that no core waits. The skills start from `pair`."""
    tries = side_runs.next_tries(pair, plan.root)
    for cell in pair:
        cell.needs_weights = any(start is cell for *_, start in tries)
    cells = [cell for cell in on_text if cell.status() != "finished"] or outdated(on_text)
    cells = cells or [side_runs.attempt(*each, pair[0], plan.root, real=True) for each in tries]
    check_unchanged([cell for cell in cells if "run" in cell.labels])
    return cells


def train(plan: Plan) -> int:
    """Returns the signal that stopped it, or 0. Raises UserError if a run fails or diverges."""
    for sweep in plan.texts:
        sweep.prepare(sweep.cells)
    s, jobs = plan.texts[0].settings, plan.request.options.jobs
    with launch.open_job(plan.root, s, trainer.train, jobs) as job:
        on_text, pairs = list[Cell](), []
        for sweep in plan.texts:
            ready, reasons, stopped = sweep.tuned(sweep.cells, job, launch.train_cells)
            if stopped:
                return stopped
            untuned = [cell for cell in sweep.cells if cell.folder.name in reasons]
            refuse_unfinished([(cell, reasons[cell.folder.name]) for cell in untuned])
            pairs.append(pair := largest_pair(ready))
            longer = side_runs.yardsticks(pair, plan.root, pace.can_be_timed(pair))
            on_text = [*longer, *on_text, *ready]  # the longest first
        while cells := job.world.on_first(partial(next_round, plan, on_text, pairs[0])):
            if stopped := launch.train_cells(cells, job):
                return stopped
            job.world.on_first(partial(check_finished, cells))
    return 0


def time_steps(plan: Plan, c: Comparison) -> None:
    cells = {cell.folder: cell for cell in plan.cells}
    if not pace.can_be_timed(pair := [cells[run.folder] for run in c.pairs[0]]):
        c.note("its steps are not timed, since both arms cannot take turns on one device")
        return
    print("Timing a step of each arm, in turns.", flush=True)
    try:
        seconds = pace.time_steps(plan, pair, ROUNDS)
    except UserError as error:
        c.note(f"its steps could not be timed: {error}")
        return
    step_times.keep(plan.root, dict(zip(c.pairs[0], seconds, strict=True)))
    step_times.attach(plan.root, [c])


def report(plan: Plan) -> Report:
    """On the runs that the plan asks for, and no others that its folders hold."""
    found = {run.folder: run for run in folder.runs_on_text(plan.root)}
    runs = [found[cell.folder] for cell in plan.cells]
    comparisons = folder.judge(plan.root, runs, plan.request.options.against)
    for c in comparisons:
        if not (c.withheld or c.step_times):
            time_steps(plan, c)
    comparisons[-1].notes += plan.remarks
    made = Report(comparisons, AXIS)
    made.leading = comparisons[-1:]
    return made
