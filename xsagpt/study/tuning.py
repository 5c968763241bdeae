"""Giving each arm its own best values, from trials on seeds that no verdict uses.

The trials are an ordinary sweep in out_dir/tune. What they chose is kept in tuned.json.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, get_args

from filelock import FileLock

from xsagpt.parallel.world import World
from xsagpt.runs import outcome
from xsagpt.settings.arguments import merge, nearest
from xsagpt.study.cell import Cell, check_unchanged, with_peers
from xsagpt.study.grid import (
    ARM_AXES,
    KINDS,
    MAX_CELLS,
    axis_values,
    folder_name,
    make_cell,
    read_sweep,
    register,
)
from xsagpt.study.search import Point, Search, TrialLosses
from xsagpt.system.console import SettingError, UserError
from xsagpt.system.files import read_json, write_json

FORMAT = 1
Choice = dict[str, Any]  # one arm's entry in tuned.json: best, tried, edges and seeds
CHOOSE_THE_TEST = ("block_size", "eval_tokens", "final_eval_tokens", "val_fraction", "shuffle_mb")


def arm_name(labels: dict[str, str]) -> str:
    """The same for all the seeds of one arm under one condition."""
    return folder_name({axis: label for axis, label in labels.items() if axis != "seed"})


def read_choices(root: Path) -> dict[str, Choice]:
    path = root / "tuned.json"
    stored = read_json(path)
    if path.exists() and "arms" not in stored:
        raise UserError(f"{path} is damaged. Delete it and run the sweep again.")
    if stored.get("format", FORMAT) > FORMAT:
        raise UserError(f"{path} has format {stored['format']}. Upgrade xsagpt.")
    return stored.get("arms", {})


def spelled(values: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())


def read_values(tune: dict[str, Any], taken: Collection[str]) -> dict[str, list[float]]:
    """`taken` are the axes of the grid, and the settings that flags have fixed."""
    values = {}
    for name, listed in tune.items():
        if name not in KINDS:
            raise SettingError(f"tune: {name} is not a setting.{nearest(str(name), KINDS)}")
        if not {int, float} & {KINDS[name], *get_args(KINDS[name])} or name == "seed":
            raise SettingError(
                f"tune: {name} is no number that can be tuned. Make each value an arm."
            )
        if name in taken:
            raise SettingError(f"{name} is tuned, so it cannot also be in the grid or a flag")
        if not isinstance(listed, list | tuple | range) or len(listed) < 2:
            raise SettingError(f"tune: {name} needs a list of two values or more, not {listed!r}")
        layers = axis_values(name, listed, "tune").values()
        values[name] = [merge(layer, KINDS)[name] for layer in layers]
        if None in values[name]:
            raise SettingError(f"tune: {name} lists None, which is not a number")
    return dict(sorted(values.items()))


def with_values(cell: Cell, values: dict[str, float]) -> Cell:
    tuned = make_cell(cell.labels, [("", cell.given), ("tune: ", values)], cell.folder)
    return replace(tuned, tuned=tuple(values), asked=cell.asked, peers=cell.peers)


def as_last_trained(cell: Cell, values: dict[str, list[float]]) -> Cell:
    """Until the trials have spoken: with the values that its folder has, or else the first."""
    old = record["settings"] if (record := cell.results()) else {}
    return with_values(cell, {name: old.get(name, listed[0]) for name, listed in values.items()})


def final_loss(trial: Cell) -> float | str:
    """Or why there is none. A trial that crashed has not lost, as one that diverged has."""
    status, reason = trial.state()
    if status == "finished":
        return outcome.last_row(trial.folder)["val_loss"]
    if status == "diverged":
        return math.inf
    return f"its trial tune/{trial.folder.name} is not finished" + f": {reason}" * bool(reason)


@dataclass
class Tuning:
    values: dict[str, list[float]]
    seeds: tuple[int, ...]
    extensions: int

    def named(self, point: Point) -> dict[str, float]:
        return dict(zip(self.values, point, strict=True))

    def trial(self, arm: Cell, values: dict[str, float], seed: int) -> Cell:
        given = values | {"seed": seed}
        labels = arm.labels | {name: str(value) for name, value in given.items()}
        folder = arm.folder.parent / "tune" / folder_name(labels)
        return make_cell(labels, [("", arm.given), ("tune: ", given)], folder)

    def trials(self, arms: list[Cell], search: Search) -> list[Cell]:
        cells = [
            self.trial(arm, self.named(point), seed)
            for seed in self.seeds
            for point in search.points()
            for arm in arms
        ]
        return with_peers(cells, differing_in=["seed", *self.values])

    def first_trials(self, cells: list[Cell]) -> list[Cell]:
        arms = list({arm_name(cell.labels): cell for cell in cells}.values())
        count = len(arms) * len(self.seeds) * math.prod(map(len, self.values.values()))
        if count > MAX_CELLS:
            raise SettingError(f"tuning would take more than {MAX_CELLS:,} trials")
        return self.trials(arms, Search(self.values, 0))

    def check(self, cells: list[Cell], processes: int) -> None:
        """Before anything is trained."""
        if not self.seeds or len(set(self.seeds)) < len(self.seeds):
            raise SettingError(f"tune_seeds={self.seeds} must list each seed once")
        earlier = read_sweep(cells[0].folder.parent)["cells"].values()
        used = {str(cell.settings.seed) for cell in cells} | {labels["seed"] for labels in earlier}
        if shared := used & set(map(str, self.seeds)):
            raise SettingError(
                f"seed {min(shared)} would both choose the best values and judge them. "
                "Give other tune_seeds."
            )
        tests = defaultdict(set)
        for trial in self.first_trials(cells):
            trial.settings.accumulation(processes)
            arm = arm_name({k: v for k, v in trial.labels.items() if k not in self.values})
            tests[arm].add(tuple(getattr(trial.settings, name) for name in CHOOSE_THE_TEST))
        if any(len(each) > 1 for each in tests.values()):
            raise SettingError(
                f"tune: the values of {', '.join(self.values)} would be scored on different "
                "validation tokens, so none could be called the best"
            )

    def table(self, arm: Cell, search: Search) -> TrialLosses | str:
        """Or why it is not complete."""
        table = {}
        for point in search.points():
            losses = [final_loss(self.trial(arm, self.named(point), seed)) for seed in self.seeds]
            if reasons := [loss for loss in losses if isinstance(loss, str)]:
                return reasons[0]
            table[point] = fmean(map(float, losses))
        return table

    def allows(self, arms: list[Cell], processes: int, name: str, value: float) -> bool:
        """Whether every arm can be trained with a value that the user did not list."""
        values = {other: listed[0] for other, listed in self.values.items()} | {name: value}
        with suppress(SettingError):
            for arm in arms:
                self.trial(arm, values, self.seeds[0]).settings.accumulation(processes)
            return True
        return False

    def choice(self, table: TrialLosses | str, search: Search) -> Choice:
        if isinstance(table, str):
            return {"failure": table, "diverged": False}
        if math.isinf(table[best := search.best(table)]):
            return {"failure": "it diverged at every value that tuning tried", "diverged": True}
        tried = [
            {"values": self.named(point), "loss": None if math.isinf(loss) else loss}
            for point, loss in table.items()
        ]
        edges, seeds = search.edges(table), list(self.seeds)
        return {"best": self.named(best), "tried": tried, "edges": edges, "seeds": seeds}

    def run(
        self, groups: list[list[Cell]], train: Callable[[list[Cell]], int], world: World
    ) -> tuple[dict[str, Choice], int]:
        """Each arm's choice, or else the signal that stopped it. A group is a condition's arms."""
        choices: dict[str, Choice] = {}
        active = [(arms, Search(self.values, self.extensions)) for arms in groups]
        while active:
            trials = [trial for arms, search in active for trial in self.trials(arms, search)]
            world.on_first(partial(check_unchanged, trials))
            world.on_first(partial(register, trials))
            if stopped := train(trials):
                return {}, stopped
            extended = []
            for arms, search in active:
                tables = [world.on_first(partial(self.table, arm, search)) for arm in arms]
                for arm, table in zip(arms, tables, strict=True):
                    choices[arm_name(arm.labels)] = self.choice(table, search)
                complete = [table for table in tables if not isinstance(table, str)]
                if search.extend(complete, partial(self.allows, arms, world.size)):
                    extended.append((arms, search))
            if (active := extended) and world.rank == 0:
                print("A best value lies at the edge, so the range is extended.", flush=True)
        return choices, 0


def by_condition(cells: list[Cell], wanted: list[Cell]) -> list[list[Cell]]:
    """One cell of each arm, for each condition that the `wanted` cells are under."""
    axes = [axis for axis in cells[0].labels if axis != "seed"]
    varied = [axis for axis in axes if len({cell.labels[axis] for cell in cells}) > 1]
    compared = next(axis for axis in (*ARM_AXES, *varied, "seed") if axis in (*varied, "seed"))

    def condition(cell: Cell) -> str:
        return arm_name(cell.labels | {compared: ""})

    groups: dict[str, dict[str, Cell]] = {condition(cell): {} for cell in wanted}
    for cell in cells:
        groups.get(condition(cell), {}).setdefault(arm_name(cell.labels), cell)
    return [list(arms.values()) for arms in groups.values()]


def announce(choices: dict[str, Choice], cells: list[Cell]) -> None:
    """Keep the choices for the report, and mark the cells that tuning has left without one."""
    root = cells[0].folder.parent
    chosen = {name: choice for name, choice in choices.items() if "best" in choice}
    with FileLock(root / ".lock"):
        write_json(root / "tuned.json", {"format": FORMAT, "arms": read_choices(root) | chosen})
    for name, choice in chosen.items():
        print(f"{name or 'this run'} is best at {spelled(choice['best'])}", flush=True)
    for cell in cells:
        choice = choices[arm_name(cell.labels)]
        if "failure" in choice and not cell.results():
            outcome.note_failure(cell.folder, choice["failure"], choice["diverged"])


def apply(choices: dict[str, Choice], cells: list[Cell]) -> tuple[list[Cell], dict[str, str]]:
    """The cells with their best values; and by folder, why the others have none."""
    ready, reasons = [], {}
    for cell in cells:
        choice = choices[arm_name(cell.labels)]
        if "best" in choice:
            ready.append(with_values(cell, choice["best"]))
        else:
            reasons[cell.folder.name] = choice["failure"]
    return ready, reasons
