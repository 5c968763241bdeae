"""How a run ended: finished.json once its last checkpoint is whole, or failure.json."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from xsagpt.files import read_json, write_json
from xsagpt.runs.checkpoint import list_checkpoints, step_of


def note_finished(folder: Path, step: int) -> None:
    write_json(folder / "finished.json", {"step": step})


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
        unmarked = "code" not in record  # version 0.1.0 wrote no finished.json
        if saved or (unmarked and not any(folder.glob("checkpoints/*.partial"))):
            return step
    return read_json(folder / "finished.json").get("step")
