"""Training a plan's runs, and reading a finding off them."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from xsagpt import train as trainer
from xsagpt.console import UserError, notice
from xsagpt.files import digest, read_json, write_json
from xsagpt.source import comparable
from xsagpt.study import launch, stats
from xsagpt.study.cell import Cell, check_unchanged
from xsagpt.study.report import Report
from xsagpt.study.results import Run, read_runs
from xsagpt.verdict import pace, side_runs
from xsagpt.verdict.finding import Finding, SkillScore
from xsagpt.verdict.protocol import Plan, largest_pair

ROUNDS = 10  # of timing, a second for each arm


@dataclass
class Trained:
    """What has come of a plan. If there is any `trouble`, there is no verdict."""

    stopped: int = 0  # by this signal
    trouble: dict[str, str] = field(default_factory=dict)  # by arm, the first thing that went wrong
    skills: list[side_runs.SkillTest] = field(default_factory=list)
    yardsticks: list[dict[str, Cell]] = field(default_factory=list)  # for each text

    def note(self, cell: Cell, reason: str) -> None:
        arm, labels = cell.labels["attn_mode"], cell.labels
        which = labels.get("run") or f"seed {labels['seed']}"
        self.trouble.setdefault(arm, f"{arm}, {which}: {reason.rstrip('.')}.")

    def next_tries(self) -> list[Cell]:
        return [cell for test in self.skills for cell in test.next_tries()]

    def check(self, cells: list[Cell]) -> None:
        for cell in cells:
            if (state := cell.state())[0] != "finished":
                self.note(cell, state[1] or "it has not finished")


@contextmanager
def job_for(plan: Plan) -> Iterator[launch.Job]:
    """Its runs lie in several folders, but are one group in wandb."""
    group, s = os.environ.get("WANDB_RUN_GROUP"), plan.texts[0].settings
    os.environ["WANDB_RUN_GROUP"] = group or plan.root.name
    try:
        with launch.open_job(plan.root, s, trainer.train, plan.request.options.jobs) as job:
            yield job
    finally:
        if not group:
            del os.environ["WANDB_RUN_GROUP"]


def train(plan: Plan, with_costs: bool = True) -> Trained:
    """The runs on text go together, so that no core waits. The skills start from their weights."""
    result, cells = Trained(), list[Cell]()
    for sweep in plan.texts:
        sweep.prepare(sweep.cells)
    with job_for(plan) as job:
        pairs = []
        for sweep in plan.texts:
            ready, reasons, result.stopped = sweep.tuned(sweep.cells, job, launch.train_cells)
            for cell in (cell for cell in sweep.cells if cell.folder.name in reasons):
                result.note(cell, reasons[cell.folder.name])
            if result.stopped:
                return result
            cells += ready
            pairs.append(largest_pair(ready))
        if plan.is_full and not result.trouble:
            result.skills = side_runs.skill_tests(pairs[0], plan.root)
            result.yardsticks = [side_runs.yardsticks(p, plan.root) for p in pairs if with_costs]
        beside = [cell for each in result.yardsticks for cell in each.values()]
        cells = [*beside, *cells]  # the longest first
        while cells:
            job.world.on_first(partial(check_unchanged, [c for c in cells if "run" in c.labels]))
            result.stopped = launch.train_cells(cells, job)
            result.check(cells)
            result.trouble = job.world.on_first(lambda: result.trouble)
            cells = (
                [] if result.stopped or result.trouble else job.world.on_first(result.next_tries)
            )
    return result


def read(plan: Plan, trained: Trained) -> tuple[Finding, Report]:
    """From the runs that the plan asks for, and no others that its folders hold."""
    runs = []
    for sweep in plan.texts:
        found = {run.folder: run for run in read_runs(sweep.root)}
        for run in (found[cell.folder] for cell in sweep.cells):
            run.labels = run.labels | ({"text": sweep.settings.dataset} if plan.texts[1:] else {})
            runs.append(run)
    report = Report(runs, "attn_mode", plan.request.options.against)
    finding = Finding(list({c.condition.get("text"): c for c in report.comparisons}.values()))
    if plan.is_full and not finding.withheld:
        finding.parameters = finding.pairs[0][1].used["parameters"]
    for test in trained.skills:
        loser = "arm" if test.lost_by(1) else "baseline" if test.lost_by(0) else None
        finding.skills.append(SkillScore(test.name, test.accuracy(1), test.accuracy(0), loser))
        for cell in test.finished(0) + test.finished(1):
            if doubt := Run(cell.folder, cell.labels).doubt:
                finding.doubt = f"the model check of {cell.folder.name} says: {doubt}"
    if trained.yardsticks and not finding.withheld:
        add_costs(finding, plan, trained)
    return finding, report


def add_costs(finding: Finding, plan: Plan, trained: Trained) -> None:
    ours, theirs = finding.pairs[0]
    for name in trained.yardsticks[0]:
        yardsticks = []
        for c, cells in zip(finding.texts, trained.yardsticks, strict=True):
            more, plain = Run(cells[name].folder, cells[name].labels), c.pairs[0][1]
            unit = "tokens" if name == "seconds" else name
            yardsticks.append((more, plain, more.used[unit] / plain.used[unit]))
        if name == "seconds":
            ratio = log_time_ratio(finding, plan)
            ratio.mean += math.log(ours.steps / theirs.steps)
        else:
            ratio = stats.Difference(1, math.log(ours.used[name] / theirs.used[name]))
        finding.costs[name] = finding.adjusted(ratio, yardsticks)


def log_time_ratio(finding: Finding, plan: Plan) -> stats.Difference:
    """Of a step. The runs' own times drift with the machine, so the arms are timed in turns."""
    pair = largest_pair(plan.texts[0].cells)
    code = [[cell.labels, comparable.own_code(cell.settings.model_config())] for cell in pair]
    path = plan.root / "step_times" / f"{digest([code, comparable.shared_code()])[:12]}.json"
    seconds = read_json(path).get("seconds")
    if not seconds and pace.can_be_timed(pair):
        print("Timing a step of each arm, in turns.", flush=True)
        try:
            seconds = pace.time_steps(plan, ROUNDS)
            write_json(path, {"format": 1, "seconds": seconds})
        except UserError as error:
            notice(f"the steps could not be timed ({error})")
    if not seconds:
        both = [(b, a) for a, b in finding.pairs]
        seconds = [
            [run.token_seconds * run.settings["tokens_per_step"] for run in side]
            for side in zip(*both, strict=True)
        ]
        plan.remarks.append(
            "The times are those of the runs, and compare only if the machine was equally busy."
        )
    theirs, ours = ([math.log(each) for each in side] for side in seconds)
    return stats.difference(ours, theirs)
