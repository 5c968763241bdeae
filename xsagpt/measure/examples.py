"""The examples of a measurement: a file, or a folder of files named after their splits."""

from pathlib import Path
from typing import Any

from xsagpt.corpus.rows import read_rows, split_files
from xsagpt.system.console import UserError

Placed = tuple[str, dict[str, Any]]  # the file and line, and the example


def read_split(name: str | Path, split: str) -> list[Placed]:
    path = Path(name).expanduser()
    files = split_files(path, split) if path.is_dir() else [path]
    if not (rows := [placed for file in files for placed in read_rows(file)]):
        raise UserError(f"{name} holds no {split} example")
    return rows
