"""How a run ended: finished.json once its last checkpoint is whole, or failure.json.
check.json says whether its network and its last weights passed the model check."""

import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from xsagpt.checks.check import Unchecked, check_trained
from xsagpt.configurator import Settings
from xsagpt.model import GPTConfig
from xsagpt.runs.checkpoint import list_checkpoints, load, step_of
from xsagpt.system.console import notice
from xsagpt.system.files import read_json, write_json


def note_finished(folder: Path, step: int) -> None:
    write_json(folder / "finished.json", {"step": step})


def check_weights(folder: Path, step: int, config: GPTConfig) -> str | None:
    """Why that step's weights cannot be trusted: empty if they pass, and None if they are gone."""
    for checkpoint in list_checkpoints(folder):
        if step_of(checkpoint) == step:
            return check_trained(config, partial(load, checkpoint))
    return None


def check_after_training(s: Settings, step: int, doubt: str) -> None:
    """`doubt` is what the check before training left. The result outlives the checkpoints."""
    folder = Path(s.out_dir)
    if not s.model_check or read_check(folder, step) is not None:
        return
    found = doubt or check_weights(folder, step, s.model_config())
    if found is not None:
        judged = not isinstance(found, Unchecked)
        write_json(folder / "check.json", {"step": step, "judged": judged, "doubt": found})
    if found and not doubt:
        notice(f"{found}, so this run gets no verdict")


def read_check(folder: Path, step: int) -> str | None:
    """As `check_weights`, but None if no check of that step is recorded."""
    stored = read_json(folder / "check.json")
    if stored.get("step") != step or not isinstance(doubt := stored.get("doubt"), str):
        return None
    return doubt if stored.get("judged") else Unchecked(doubt)


def note_failure(folder: Path, message: str, diverged: bool) -> None:
    write_json(folder / "failure.json", {"message": message, "diverged": diverged})


def read_failure(folder: Path) -> dict[str, Any]:
    return read_json(folder / "failure.json")


def last_row(folder: Path) -> dict[str, Any]:
    """Of metrics.jsonl. Empty if there is none, or if it is torn."""
    with suppress(OSError, ValueError, TypeError), (folder / "metrics.jsonl").open("rb") as file:
        file.seek(max(0, file.seek(0, 2) - 2**17))
        return dict(json.loads(file.read().rstrip().rpartition(b"\n")[2]))
    return {}


def last_evaluation(folder: Path) -> int | None:
    """The step of the last row, if that is a validation loss."""
    row = last_row(folder)
    return row.get("iter") if "val_loss" in row else None


def finished_at(folder: Path, record: dict[str, Any]) -> int | None:
    """The step at which the run last finished, even if its checkpoints have been deleted since."""
    step = last_evaluation(folder)
    if step is not None and step >= record["settings"]["max_iters"]:
        saved = step in map(step_of, list_checkpoints(folder))
        unmarked = record["code"].get("release") == 1  # version 0.1.0 wrote no finished.json
        if saved or (unmarked and not any(folder.glob("checkpoints/*.partial"))):
            return step
    return read_json(folder / "finished.json").get("step")
