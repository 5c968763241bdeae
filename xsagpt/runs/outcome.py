"""How a run ended: finished.json once its last checkpoint is whole, or failure.json."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from xsagpt.files import read_json, write_json


def note_finished(folder: Path, step: int) -> None:
    write_json(folder / "finished.json", {"step": step})


def note_failure(folder: Path, message: str, diverged: bool) -> None:
    write_json(folder / "failure.json", {"message": message, "diverged": diverged})


def read_failure(folder: Path) -> dict[str, Any]:
    return read_json(folder / "failure.json")


def forget_outcome(folder: Path) -> None:
    """As training goes on."""
    for name in ("finished.json", "failure.json"):
        (folder / name).unlink(missing_ok=True)


def last_evaluation(folder: Path) -> int | None:
    """The step of the last row of metrics.jsonl, if that is a validation loss."""
    with suppress(OSError, ValueError, KeyError), (folder / "metrics.jsonl").open("rb") as file:
        file.seek(max(0, file.seek(0, 2) - 4096))
        row = json.loads(file.read().rstrip().rpartition(b"\n")[2])
        return row["iter"] if isinstance(row, dict) and "val_loss" in row else None
    return None
