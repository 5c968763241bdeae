"""From a grid to its cells, and the record of a sweep's folder."""

import itertools
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_type_hints
from urllib.parse import quote

from filelock import FileLock

from xsagpt.arguments import Layer, build, find_config, merge, read_config
from xsagpt.configurator import Settings
from xsagpt.console import SettingError, UserError
from xsagpt.files import digest, read_json, write_json
from xsagpt.runs.checkpoint import list_checkpoints, step_of
from xsagpt.runs.record import EXPERIMENT, RECIPE
from xsagpt.runs.resolve import settle
from xsagpt.runs.resume import check_same_experiment, refuse_changes

FORMAT = 1
KINDS = get_type_hints(Settings)
MAX_CELLS = 10_000


@dataclass
class Cell:
    labels: dict[str, str]  # its value on each axis
    given: dict[str, Any]  # what train.py is given
    settings: Settings

    @property
    def folder(self) -> Path:
        return Path(self.settings.out_dir)

    @property
    def recipe(self) -> str:
        return digest([getattr(self.settings, name) for name in EXPERIMENT + RECIPE])

    def status(self) -> str:
        """finished, diverged, started or new."""
        saved = list_checkpoints(self.folder)
        if saved and step_of(saved[-1]) >= self.settings.max_iters and evaluated(self.folder):
            return "finished"
        failure = read_failure(self.folder)
        if failure.get("diverged") and failure["recipe"] == self.recipe:
            return "diverged"
        return "started" if saved else "new"

    def over(self) -> bool:
        return self.status() in ("finished", "diverged")

    def check_unchanged(self) -> None:
        """A run may change its recipe halfway, but a cell that did would spoil the comparison."""
        if not list_checkpoints(self.folder):
            return
        old, s = (check_same_experiment(self.settings) or {})["settings"], self.settings
        free = {"dtype"} | ({"lr_decay_iters"} if s.max_iters > old["max_iters"] else set())
        refuse_changes(s, old, [name for name in RECIPE if name not in free])

    def note_failure(self, message: str, diverged: bool) -> None:
        failure = {"message": message, "diverged": diverged, "recipe": self.recipe}
        write_json(self.folder / "failure.json", failure)


def evaluated(folder: Path) -> bool:
    with suppress(OSError), (folder / "metrics.jsonl").open("rb") as file:
        file.seek(max(0, file.seek(0, 2) - 200))
        return b'"val_loss"' in file.read().rstrip().rpartition(b"\n")[2]
    return False


def read_failure(folder: Path) -> dict[str, Any]:
    return read_json(folder / "failure.json")


def axis_values(name: str, values: Any) -> dict[str, list[Layer]]:
    """Label -> assignments. An axis lists one setting's values, or names groups of settings."""
    if isinstance(values, dict) and values:
        groups: dict[str, list[Layer]] = {}
        for label, group in values.items():
            if not isinstance(group, dict | str):
                raise SettingError(f"grid: {name}: {label} must be settings or a config file")
            groups[str(label)] = (
                [("grid: ", group)] if isinstance(group, dict) else read_config(find_config(group))
            )
        return groups
    if not isinstance(values, list | tuple | range) or not values:
        raise SettingError(f"grid: {name} needs a list of values, not {values!r}")
    converted = [merge([("grid: ", {name: value})], KINDS)[name] for value in values]
    if len(set(converted)) < len(converted):
        raise SettingError(f"grid: {name} lists a value twice")
    return {str(value).replace(" ", ""): [("grid: ", {name: value})] for value in converted}


def expand(grid: dict[str, Any], files: list[Layer], flags: dict[str, Any]) -> list[Cell]:
    """Seed by seed, so that a sweep stopped early has whole pairs. Flags win over groups."""
    if not grid:
        raise SettingError('a sweep needs a grid: --grid=\'{"attn_mode": ["sa", "xsa"]}\'')
    if twice := grid.keys() & {*flags, "out_dir"}:
        raise SettingError(f"{min(twice)} is both swept and fixed. Change the grid with --grid.")
    base = merge([*files, ("", flags)], KINDS)
    grid = {"seed": [base.get("seed", Settings.seed)]} | grid
    axes = {str(name): axis_values(name, values) for name, values in grid.items()}
    choices = list(itertools.islice(itertools.product(*axes.values()), MAX_CELLS + 1))
    if len(choices) > MAX_CELLS:
        raise SettingError(f"the grid has more than {MAX_CELLS:,} cells")
    cells, root = [], Path(base.get("out_dir", Settings.out_dir)).expanduser()
    for choice in choices:
        labels = dict(zip(axes, choice, strict=True))
        order = sorted(labels, key=lambda axis: (axis == "seed", axis))
        name = ",".join(f"{quote(axis, '')}={quote(labels[axis], '(),+')}" for axis in order)
        own = [layer for axis, label in labels.items() for layer in axes[axis][label]]
        try:
            given = merge([*files, *own, ("", flags)], KINDS) | {"out_dir": str(root / name)}
            build(Settings, given)
            cells.append(Cell(labels, given, settle(given)))
        except SettingError as error:
            raise SettingError(f"cell {name}: {error}") from None
    return cells


def read_sweep(root: Path) -> dict[str, dict[str, str]]:
    """Folder name -> labels, for every cell that any launch has asked for."""
    path = root / "sweep.json"
    if not path.exists():
        return {}
    try:
        record = json.loads(path.read_bytes())
        if record["format"] > FORMAT:
            raise UserError(f"{path} has format {record['format']}. Upgrade xsagpt.")
        return dict(record["cells"])
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. Delete it and run the sweep again.") from None


def register(cells: list[Cell]) -> None:
    root = cells[0].folder.parent
    if (root / "config.json").exists():
        raise UserError(f"{root} holds a single run. Choose another out_dir for the sweep.")
    with FileLock(root / ".lock"):
        known = read_sweep(root)
        before = next(iter(known.values()), cells[0].labels)
        if before.keys() != cells[0].labels.keys():
            raise UserError(
                f"{root} holds a sweep over {', '.join(before)}, not {', '.join(cells[0].labels)}. "
                "Choose another out_dir."
            )
        known |= {cell.folder.name: cell.labels for cell in cells}
        write_json(root / "sweep.json", {"format": FORMAT, "cells": known})
