"""Training and timing a plan's runs, and comparing them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from filelock import FileLock, Timeout

from xsagpt import train as trainer
from xsagpt.checks.check import Unsound
from xsagpt.study import launch, old_reports, step_times, watch
from xsagpt.study.cell import Cell, check_unchanged
from xsagpt.study.comparison import Comparison
from xsagpt.study.sweeps import Sweep, outdated
from xsagpt.system.console import UserError, notice, waiting
from xsagpt.verdict import folder, pace, side_runs
from xsagpt.verdict.protocol import AXIS, RECIPE, Plan, largest_pair

ROUNDS = 10  # of timing, a second for each arm


class Stopped(Exception):
    """By a signal, whose number is its argument. The runs have been saved."""


def check_networks(plan: Plan) -> None:
    for cell in plan.cells:
        if reason := "".join(launch.checked(cell.settings)):
            old_reports.set_aside(plan.report_folder)
            raise Unsound(f"{reason.rstrip('.')}. Nothing was trained.")


@contextmanager
def turn(plan: Plan) -> Iterator[launch.Job]:
    """Verdicts that share a folder take turns, so that the baseline is trained once."""
    lock, s = FileLock(plan.root / ".verdict.lock"), plan.texts[0].settings
    if plan.texts[0].first:
        # Now, or `xsagpt report` would take an interrupted verdict on one text for a plain sweep.
        (plan.root / "reports").mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            notice(f"waiting for another verdict, which shares the baseline in {plan.root}")
            lock.acquire()
    try:
        with launch.open_job(plan.root, s, trainer.train, plan.request.options.jobs) as job:
            job.environment |= {watch.VARIABLE: "1"} if plan.request.watched else {}
            yield job
    finally:
        lock.release()


def refuse_unfinished(reasons: list[tuple[Cell, str]]) -> None:
    """With the first thing that went wrong in each arm."""
    said: dict[str, str] = {}
    for cell, reason in reasons:
        arm, which = cell.labels[AXIS], cell.labels.get("run") or f"seed {cell.labels['seed']}"
        which += f" of the {cell.labels[RECIPE]} recipe"
        said.setdefault(arm, f"{arm}, {which}: {reason.rstrip('.') or 'it has not finished'}.")
    if said:
        raise UserError(" ".join(said.values()))


def check_finished(cells: list[Cell]) -> None:
    states = [(cell, *cell.state()) for cell in cells]
    refuse_unfinished([(cell, reason) for cell, status, reason in states if status != "finished"])


def next_round(
    plan: Plan, ready: list[list[Cell]], others: dict[str, side_runs.Tries] | None
) -> list[Cell]:
    """`ready` are the runs on each text. The skills start from a pair of those."""
    pair, on_text = largest_pair(ready[0]), [cell for cells in ready for cell in cells]
    tries = side_runs.next_tries(pair, plan.root, others) if plan.request.skills else []
    for cell in pair:
        cell.needs_weights = bool(plan.request.commit) or any(start is cell for *_, start in tries)
    longest = [each for cells in ready for each in pace.yardsticks(plan, largest_pair(cells))]
    on_text = [*longest, *on_text]
    cells = [cell for cell in on_text if cell.status() != "finished"] or outdated(on_text)
    cells = cells or [side_runs.attempt(*each, pair[0], plan.root, real=True) for each in tries]
    check_unchanged([cell for cell in cells if "run" in cell.labels])
    return cells


def tuned(plan: Plan, sweep: Sweep, job: launch.Job) -> list[Cell]:
    sweep.prepare(sweep.cells)
    ready, reasons, stopped = sweep.tuned(sweep.cells, job, launch.train_cells)
    if stopped:
        raise Stopped(stopped)
    untuned = [cell for cell in sweep.cells if cell.folder.name in reasons]
    refuse_unfinished([(cell, reasons[cell.folder.name]) for cell in untuned])
    for cell in ready if plan.request.commit else ():  # which are scored again
        cell.needs_weights, cell.watched = True, plan.request.watched
    return ready


def train(
    plans: list[Plan], job: launch.Job, others: dict[str, side_runs.Tries] | None = None
) -> list[Cell]:
    """Returns the runs on text, as tuned. Raises UserError if a run fails or diverges."""
    ready = [[tuned(plan, sweep, job) for sweep in plan.texts] for plan in plans]

    def left() -> list[Cell]:
        """Of all the plans together, so that no core waits."""
        rounds = (next_round(*each, others) for each in zip(plans, ready, strict=True))
        return [cell for cells in rounds for cell in cells]

    while cells := job.world.on_first(left):
        if stopped := launch.train_cells(cells, job):
            raise Stopped(stopped)
        job.world.on_first(partial(check_finished, cells))
    return [cell for texts in ready for cells in texts for cell in cells]


def time_steps(plan: Plan, c: Comparison) -> None:
    cells = {cell.folder: cell for cell in plan.cells}
    if not pace.can_be_timed(pair := [cells[run.folder] for run in c.pairs[0]]):
        plan.remarks.append("its steps are not timed, since both arms cannot share one device")
        return
    print("Timing a step of each arm, in turns.", flush=True)
    try:
        seconds = pace.time_steps(plan, pair, ROUNDS)
    except UserError as error:
        plan.remarks.append(f"its steps could not be timed: {error}")
        return
    step_times.keep(plan.root, dict(zip(c.pairs[0], seconds, strict=True)))


def compared(plan: Plan) -> list[Comparison]:
    """At each size, on the runs that the plan asks for and no others that its folders hold."""
    found = {run.folder: run for run in folder.runs_on_text(plan.root)}
    runs, o = [found[cell.folder] for cell in plan.cells], plan.request.options
    judge = waiting("comparing the runs")(partial(folder.judge, plan.root, runs, o.against))
    for c in judge() if o.side_runs else ():
        if not (c.withheld or c.step_times or plan.request.confirming):
            time_steps(plan, c)
    return judge()
