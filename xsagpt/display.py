"""What every measuring command shares: a table, a progress bar, and --json."""

import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from xsagpt.disk import write_json
from xsagpt.messages import UserError

T = TypeVar("T")


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Markdown that is also aligned as plain text."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def progress(items: Iterable[T], label: str, total: int | None = None) -> "tqdm[T]":
    """A bar on a terminal; in a log, a line each half minute."""
    live = sys.stderr.isatty()
    return tqdm(
        items, label, total, leave=False, delay=0 if live else 30, mininterval=0.1 if live else 30
    )


def check_writable(*paths: str | Path | None) -> None:
    """Before the work, so that no result is lost to a mistyped path."""
    for path in (Path(p).expanduser() for p in paths if p):
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
            raise UserError(f"{path} cannot be written as a file")


def save_json(path: str | Path | None, value: Any) -> None:
    if path:
        write_json(Path(path).expanduser(), value)
