"""One cell of a sweep: what its folder holds, and whether that still answers the question."""

import itertools
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from xsagpt.configurator import Settings
from xsagpt.parallel.world import World
from xsagpt.runs import identity, outcome
from xsagpt.runs.checkpoint import list_checkpoints
from xsagpt.runs.record import Record, Unreadable, read_config
from xsagpt.runs.resume import refuse_changes, refuse_other_start
from xsagpt.source import comparable
from xsagpt.study import watch
from xsagpt.system.console import UserError
from xsagpt.tasks.choose import open_data

UNSCORED = "started", "it has yet to be scored on val_datasets"


@dataclass
class Cell:
    labels: dict[str, str]  # its value on each axis
    given: dict[str, Any]  # what train.py is given
    settings: Settings
    tuned: tuple[str, ...] = ()  # the settings whose values tuning chooses
    asked: dict[str, list[str]] = field(default_factory=dict)  # the settings that each axis gives
    needs_weights: bool = False  # another run is to start from them
    watched: bool = False  # all its steps must have been taken under watch.py's count
    outdated: str | None = (
        None  # the id of a run in its folder that saw an earlier loader's batches
    )
    peers: list["Cell"] = field(default_factory=list, repr=False, compare=False)  # compared with it

    @property
    def folder(self) -> Path:
        return Path(self.settings.out_dir)

    def state(self) -> tuple[str, str]:
        """new, started, finished, diverged, stale or damaged; and why, where that needs saying."""
        status, reason = self.state_alone()
        if status in ("started", "finished", "diverged") and not identity.reusing():
            edit = comparable.shared_edit(read_config(self.folder) or {})
            if edit and not self.finished_by_an_older_release():
                return "stale", edit
        return status, reason

    def finished_by_an_older_release(self) -> bool:
        """It and all its peers, so that they can still be compared among themselves."""
        releases = set()
        for cell in (self, *self.peers):
            state = cell.state_alone()
            if state != UNSCORED and state[0] not in ("finished", "diverged"):
                return False
            releases.add(comparable.older_release(read_config(cell.folder) or {}))
        return len(releases) == 1 and None not in releases

    def state_alone(self) -> tuple[str, str]:
        """As `state`, whatever has happened to the code that it shares with other cells."""
        folder, s = self.folder, self.settings
        try:
            record = read_config(folder)
        except Unreadable:
            return "damaged", "its config.json cannot be read. Restore it, or move the folder away"
        failure = outcome.read_failure(folder)
        if not record:
            return "new", failure.get("message", "")
        saved, finished = list_checkpoints(folder), outcome.finished_at(folder, record)
        old = record["settings"]
        for name in self.tuned:
            if old[name] != getattr(s, name):
                return "stale", f"tuning now prefers {name}={getattr(s, name)} to {old[name]}"
        diverged = failure.get("diverged") and all(
            getattr(s, name) in (old.get(name), "auto")
            for name in s.with_role("experiment", "recipe")
        )
        if not (saved or finished or diverged):
            return "new", failure.get("message", "")
        if not (code := identity.examine_result(record, folder, s)).usable:
            return "stale", code.reason
        if self.watched and not (folder / watch.MARK).exists():
            return "stale", "the tokens that its edited loop read were not counted"
        if diverged:
            return "diverged", failure["message"]
        if finished is None or finished < max(s.max_iters, old["max_iters"] * bool(saved)):
            return "started", failure.get("message", "")
        if outcome.last_evaluation(folder) != finished:
            return "started" if saved else "damaged", "its metrics.jsonl is cut short"
        if saved and any(f"val_loss/{n}" not in outcome.last_row(folder) for n in s.val_datasets):
            return UNSCORED
        if self.outdated == record["run_id"]:
            return "stale", "a newer run with the same data settings saw other batches"
        if self.needs_weights and not saved:
            return "stale", "its checkpoint is gone, and another run starts from it"
        return "finished", ""

    def status(self) -> str:
        return self.state()[0]

    def over(self) -> bool:
        """Whether there is nothing to train in this folder."""
        return self.status() not in ("new", "started")

    def results(self) -> Record | None:
        """Its record, if it has results that another launch would build on."""
        record = None if self.status() == "damaged" else read_config(self.folder)
        if record and (list_checkpoints(self.folder) or outcome.finished_at(self.folder, record)):
            return record
        return None

    def set_aside(self) -> Path | None:
        """Move a stale cell out of the way, whole. None if another job has it, or has moved it."""
        root = self.folder.parent
        try:
            with FileLock(root / ".lock"), FileLock(self.folder / ".lock", timeout=0):
                if self.status() != "stale":
                    return None
                places = (root / "stale" / str(n) / self.folder.name for n in itertools.count(1))
                place = next(place for place in places if not place.exists())
                place.parent.mkdir(parents=True, exist_ok=True)
                return self.folder.rename(place)
        except Timeout:
            return None


def with_peers(cells: list[Cell], differing_in: Collection[str]) -> list[Cell]:
    """Tell each cell which others have its labels on all axes but these."""
    groups: dict[str, list[Cell]] = defaultdict(list)
    for cell in cells:
        cell.peers = groups[str([v for axis, v in cell.labels.items() if axis not in differing_in])]
        cell.peers.append(cell)
    return cells


def check_unchanged(cells: list[Cell]) -> None:
    """A run may change its recipe halfway, but a cell that did would spoil the comparison."""
    alone, same_data = World(torch.device("cpu"), torch.float32), set()
    about_data = [*Settings.with_role("indirect"), "tokenizer", "shuffle_mb", "languages"]
    for cell in cells:
        if not (record := cell.results()):
            continue
        s, old = cell.settings, record["settings"]
        if s.init_from == "scratch" and not cell.over():
            raise UserError(f"init_from=scratch cannot continue {cell.folder}. Use init_from=auto.")
        free = {"dtype"}
        if s.max_iters > old["max_iters"]:  # what follows from it may move with it
            free |= {"lr_decay_iters"} | ({"warmup_iters"} - cell.given.keys())
        refuse_changes(s, record, [n for n in s.with_role("experiment", "recipe") if n not in free])
        refuse_other_start(s, record)
        data = str([record["data"], *(getattr(s, name, None) for name in about_data)])
        if data not in same_data:
            open_data(s, record, alone)  # which refuses other content
            same_data.add(data)
