"""Examples in a folder of files that are named after their splits."""

from pathlib import Path
from typing import Any

from xsagpt.console import UserError
from xsagpt.corpus.rows import read_rows, split_files

Placed = tuple[str, dict[str, Any]]  # the file and line, and the example


def read_split(folder: Path, split: str) -> list[Placed]:
    rows = [placed for path in split_files(folder, split) for placed in read_rows(path)]
    if not rows:
        raise UserError(f"{folder} holds no {split}.jsonl or {split}.jsonl.gz with examples in it")
    return rows
