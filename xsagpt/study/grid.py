"""From a grid to its cells, and the record of a sweep's folder."""

import itertools
import json
from pathlib import Path
from typing import Any, get_type_hints
from urllib.parse import quote

from filelock import FileLock

from xsagpt.configurator import Settings
from xsagpt.runs.record import Unreadable
from xsagpt.settings.arguments import Layer, declared_options, find_config, merge, read_config
from xsagpt.settings.plugins import build_settings
from xsagpt.study.cell import Cell, with_peers
from xsagpt.system.console import SettingError, UserError
from xsagpt.system.files import digest, read_json, write_json
from xsagpt.training.resolve import settle
from xsagpt.translation.settings import TranslationSettings

FORMAT = 1
KINDS = get_type_hints(TranslationSettings)  # train.py's, and the three that it adds
ARM_AXES = ("attn_mode", "idea")  # a grid's arms are the values of the first that it varies
MAX_CELLS = 10_000
MAX_NAME = 255  # bytes, on the common file systems


def label_of(value: Any) -> str:
    return str(value).replace(" ", "") if isinstance(value, tuple) else str(value)


def axis_values(name: str, values: Any, origin: str = "grid") -> dict[str, list[Layer]]:
    """Label -> assignments. An axis lists one setting's values, or names groups of settings."""
    if isinstance(values, dict) and values:
        groups: dict[str, list[Layer]] = {}
        for label, group in values.items():
            if not isinstance(group, dict | str):
                raise SettingError(f"grid: {name}: {label} must be settings or a config file")
            groups[str(label)] = (
                [("grid: ", group)] if isinstance(group, dict) else read_config(find_config(group))
            )
        if len(groups) < len(values):
            raise SettingError(f"grid: {name} lists a label twice")
        return groups
    if not isinstance(values, list | tuple | range) or not values:
        raise SettingError(f"grid: {name} needs a list of values, not {values!r}")
    converted = [merge([(f"{origin}: ", {name: value})], KINDS)[name] for value in values]
    if len(set(map(label_of, converted))) < len(converted):
        raise SettingError(f"{origin}: {name} lists a value twice")
    return {label_of(value): [("grid: ", {name: value})] for value in converted}


def folder_name(labels: dict[str, str]) -> str:
    order = sorted(labels, key=lambda axis: (axis == "seed", axis))
    parts = [f"{quote(axis, '')}={quote(labels[axis], '(),+')}" for axis in order]
    if len(name := ",".join(parts)) <= MAX_NAME:
        return name
    shortened = ",".join(part[:50] for part in parts)
    return f"{shortened[:200]}~{digest(name)[:12]}"


def folder_of(root: Path, labels: dict[str, str]) -> Path:
    """Version 0.1.0 dropped the spaces from a setting's value. Its cells stay where they are."""
    spaced = {axis: label for axis, label in labels.items() if " " in label and axis in KINDS}
    old = root / folder_name(labels | {axis: v.replace(" ", "") for axis, v in spaced.items()})
    settings = read_json(old / "config.json").get("settings", {}) if spaced else {}
    if spaced and all(settings.get(axis) == label for axis, label in spaced.items()):
        return old
    return root / folder_name(labels)


def make_cell(labels: dict[str, str], layers: list[Layer], folder: Path) -> Cell:
    try:
        given = merge(layers, KINDS) | {"out_dir": str(folder)}
        build_settings(given)
        return Cell(labels, given, settle(given))
    except Unreadable:  # the sweep names this cell, and goes on with the others
        return Cell(labels, given, settle(given, look=False))
    except SettingError as error:
        raise SettingError(f"cell {folder.name}: {error}") from None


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
    root, wanted = Path(base.get("out_dir", Settings.out_dir)).expanduser(), []
    for choice in choices:
        labels = dict(zip(axes, choice, strict=True))
        own = [layer for axis, label in labels.items() for layer in axes[axis][label]]
        wanted.append((labels, [*files, *own, ("", flags)]))
    offered = {name for _, layers in wanted for name in options_in(layers)}
    cells = []
    for labels, layers in wanted:
        layers = without(offered - options_in(layers), layers, for_all=[*files, ("", flags)])
        cells.append(cell := make_cell(labels, layers, folder_of(root, labels)))
        for axis, label in labels.items():
            cell.asked[axis] = sorted({name for _, layer in axes[axis][label] for name in layer})
    return with_peers(cells, differing_in=axes.keys() - {"seed"})


def options_in(layers: list[Layer]) -> set[str]:
    """Those that the idea of a cell with these layers declares."""
    given = merge(layers, KINDS)
    return set(declared_options(given.get("attn_mode", "sa"), given.get("idea")))


def without(options: set[str], layers: list[Layer], for_all: list[Layer]) -> list[Layer]:
    """An option that is set for all arms goes to those that have it. One in an arm's own group
    stays there, and is refused if that arm has no such option."""
    kept = []
    for origin, layer in layers:
        if not layer.keys() & ARM_AXES or (origin, layer) in for_all:
            layer = {name: value for name, value in layer.items() if name not in options}
        kept.append((origin, layer))
    return kept


def read_sweep(root: Path) -> dict[str, dict[str, Any]]:
    """The labels ("cells") and "plans", by folder name, of every cell that was ever asked for.
    A plan names the settings that each axis gave the cell, and those that were tuned."""
    path = root / "sweep.json"
    if not path.exists():
        return {"cells": {}, "plans": {}}
    try:
        record = json.loads(path.read_bytes())
        if record["format"] > FORMAT:
            raise UserError(f"{path} has format {record['format']}. Upgrade xsagpt.")
        return {"cells": dict(record["cells"]), "plans": dict(record.get("plans", {}))}
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. Delete it and run the sweep again.") from None


def register(cells: list[Cell]) -> None:
    root = cells[0].folder.parent
    if (root / "config.json").exists():
        raise UserError(f"{root} holds a single run. Choose another out_dir for the sweep.")
    with FileLock(root / ".lock"):
        known = read_sweep(root)
        before = next(iter(known["cells"].values()), cells[0].labels)
        if before.keys() != cells[0].labels.keys():
            raise UserError(
                f"{root} holds a sweep over {', '.join(before)}, not {', '.join(cells[0].labels)}. "
                "Choose another out_dir."
            )
        for name in known["cells"]:
            tuned = known["plans"].get(name, {}).get("tuned", [])
            if tuned != list(cells[0].tuned):
                then, now = (", ".join(names) or "nothing" for names in (tuned, cells[0].tuned))
                raise UserError(
                    f"{root} holds a sweep that tunes {then}, and this one tunes {now}. "
                    "Choose another out_dir."
                )
        known["cells"] |= {cell.folder.name: cell.labels for cell in cells}
        known["plans"] |= {c.folder.name: {"asked": c.asked, "tuned": c.tuned} for c in cells}
        write_json(root / "sweep.json", {"format": FORMAT, **known})
