"""A sweep: its options, what it would cost, and tuning and training its cells."""

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, get_type_hints

from xsagpt import train
from xsagpt.configurator import Settings
from xsagpt.settings.arguments import Layer, build, merge
from xsagpt.study import launch, old_reports, tuning
from xsagpt.study.cell import Cell, check_unchanged
from xsagpt.study.grid import expand, register
from xsagpt.study.pairing import CHOOSE_BATCHES, FOLLOWS, other_batches
from xsagpt.study.results import Run
from xsagpt.system.console import SettingError, UserError, notice, table
from xsagpt.tasks.choose import task_of
from xsagpt.tasks.text import Text
from xsagpt.training import costs


@dataclass(kw_only=True)
class SweepOptions:
    grid: dict[str, Any] = field(default_factory=dict)  # setting: values, or axis: {label: group}
    tune: dict[str, Any] = field(default_factory=dict)  # setting: values; each arm gets its best
    tune_seeds: tuple[int, ...] = (1_000_001, 1_000_002)  # of the trials; none of the grid's
    tune_extensions: int = 3  # values that may be added past the edges, for each setting
    jobs: int | None = None  # cells at a time; None: one for each GPU, or each core
    cell: int | None = None  # train only this cell, from 0; None: $SLURM_ARRAY_TASK_ID, or all


@dataclass(kw_only=True)
class SweepSettings(SweepOptions, Settings):
    pass


def cost_table(cells: list[Cell], trials: list[Cell]) -> str:
    sizes: dict[str, costs.Size] = {}  # by network, which all its seeds and trials share

    def size(s: Settings) -> costs.Size:
        if (key := repr(s.model_config())) not in sizes:
            sizes[key] = costs.size_of(costs.skeleton(s))
        return sizes[key]

    def flops(cell: Cell) -> int | None:
        """None if its variant claims none."""
        s = cell.settings
        each = size(s).flops_per_token
        return None if each is None else each * s.step_tokens * s.max_iters

    rows = []
    for number, cell in enumerate(cells):
        s, work = cell.settings, flops(cell)
        counts = [f"{size(s).total:,}", f"{s.step_tokens * s.max_iters:,}"]
        shown = "not known" if work is None else f"{work:.2e}"
        rows.append([number, cell.folder.name, *counts, shown, cell.status()])
    lines = [table(["cell", "folder", "all parameters", "tokens", "FLOPs", "status"], rows)]
    if trials:
        lines += [f"Tuning comes first: {len(trials)} trials, more if a best value is at an edge."]
    left = [flops(cell) for cell in cells + trials if cell.status() in ("new", "started", "stale")]
    unknown = f", besides {left.count(None)} run(s) whose FLOPs are not known" * (None in left)
    return "\n".join([*lines, f"{sum(filter(None, left)):.2e} FLOPs to go{unknown}."])


def warn_of_unlike_tests(cells: list[Cell]) -> None:
    """The report decides this from the tokens scored, but by then the time is spent."""
    settings = [cell.settings for cell in cells if task_of(cell.settings) is Text]
    sizes = {(s.final_eval_tokens or s.eval_tokens or 0, s.block_size) for s in settings}
    if len(counts := sorted({max(1, tokens // length) * length for tokens, length in sizes})) > 1:
        notice(
            f"cells validate on {counts[0]:,} to {counts[-1]:,} tokens, and arms that differ in "
            "this get no verdict. Set eval_tokens to a multiple of every block_size."
        )


def outdated(cells: list[Cell]) -> list[Cell]:
    """The loader is judged by what it delivered. So where runs should have seen the same batches
    and did not, all but the newest are marked as stale, once."""
    names, alike = sorted({"seed", *CHOOSE_BATCHES, *FOLLOWS["data"]} - {"data"}), defaultdict(list)
    for cell in (cell for cell in cells if cell.status() == "finished"):
        alike[str([getattr(cell.settings, name) for name in names])].append(cell)
    found = []
    for group in alike.values():
        group.sort(key=lambda cell: (cell.folder / "metrics.jsonl").stat().st_mtime)
        newest = Run(group[-1].folder, {})
        for cell in (cell for cell in group[:-1] if not cell.outdated):
            if other_batches(run := Run(cell.folder, {}), newest):
                cell.outdated = run.record["run_id"]
                found.append(cell)
    return found


class Sweep:
    """What the config files and flags ask for, checked as far as it can be without training."""

    def __init__(self, layers: list[Layer]) -> None:
        self.layers = layers
        given = merge(layers, get_type_hints(SweepSettings))
        ours = get_type_hints(SweepOptions)
        self.options = o = build(SweepOptions, {k: v for k, v in given.items() if k in ours})
        *files, (_, flags) = [(at, {k: own[k] for k in own if k not in ours}) for at, own in layers]
        self.cells = expand(o.grid, files, flags)
        self.settings = s = self.cells[0].settings
        self.root, self.first = self.cells[0].folder.parent, os.environ.get("RANK", "0") == "0"
        processes = (s.dry_run and s.dry_run_devices) or int(os.environ.get("WORLD_SIZE", 1))
        self.tuning = None
        if o.tune:
            values = tuning.read_values(o.tune, [*o.grid, *flags])
            self.tuning = tuning.Tuning(values, o.tune_seeds, o.tune_extensions)
            self.tuning.check(self.cells, processes)
            self.cells = [tuning.as_last_trained(cell, values) for cell in self.cells]
        for cell in self.cells:
            cell.settings.accumulation(processes)
            if cell.settings.eval_only:
                raise SettingError("eval_only=True trains nothing, so there is nothing to compare")

    def costs(self) -> str:
        return cost_table(self.cells, self.tuning.first_trials(self.cells) if self.tuning else [])

    def prepare(self, wanted: list[Cell]) -> None:
        """The last checks, and the first changes to its folder."""
        for s in {cell.settings.dataset: cell.settings for cell in self.cells}.values():
            task_of(s).locate(s)
        check_unchanged(self.cells)
        warn_of_unlike_tests(self.cells)
        register(self.cells)
        if self.first and any(cell.status() == "stale" for cell in wanted):
            old_reports.set_aside(self.root)

    def tuned(
        self, wanted: list[Cell], job: launch.Job, train_trials: Callable[..., int]
    ) -> tuple[list[Cell], dict[str, str], int]:
        """The cells with their best values; by folder, why others have none; and any signal."""
        if not self.tuning:
            return wanted, {}, 0
        groups = tuning.by_condition(self.cells, wanted)
        choices, stopped = self.tuning.run(groups, partial(train_trials, job=job), job.world)
        if stopped:
            if self.first:
                print("Tuning was stopped.")
            return [], {}, stopped
        job.world.on_first(lambda: tuning.announce(choices, wanted))
        return *tuning.apply(choices, wanted), 0

    def run(self, number: int | None = None) -> int:
        """Train every cell, or that one. Returns the exit status."""
        if number is not None and number >= len(self.cells):
            raise UserError(f"cell={number}, but the cells are 0 to {len(self.cells) - 1}")
        wanted = self.cells if number is None else [self.cells[number]]
        self.prepare(wanted)
        with launch.open_job(self.root, self.settings, train.train, self.options.jobs) as job:
            train_trials = launch.train_cells if number is None else launch.train_with_others
            ready, reasons, stopped = self.tuned(wanted, job, train_trials)
            stopped = stopped or launch.train_cells(ready, job)
            if not stopped and (again := job.world.on_first(partial(outdated, ready))):
                stopped = launch.train_cells(again, job)
            states = job.world.on_first(lambda: {cell.folder.name: cell.state() for cell in ready})
        finished = [name for name, (status, _) in states.items() if status == "finished"]
        reasons |= {name: reason for name, (_, reason) in states.items() if reason}
        if self.first:
            print(f"{len(finished)} of {len(wanted)} cell(s) are finished.")
            for name, reason in reasons.items():
                print(f"  {name}: {reason}")
            if stopped:
                print("The same command continues the sweep.")
        return 128 + stopped if stopped else int(len(finished) < len(wanted))
