"""Examples in a folder of JSON Lines files, which are named after their splits."""

from pathlib import Path
from typing import Any

from xsagpt.console import UserError, notice
from xsagpt.corpus.formats import Records, reading

Placed = tuple[str, dict[str, Any]]  # the file and line, and the example


def split_files(folder: Path, split: str) -> list[Path]:
    """Every part of the split, as in test.0.jsonl and test.1.jsonl.gz. Of test.jsonl and
    test.jsonl.gz, which are taken for copies, only the first."""
    parts: dict[str, Path] = {}
    for path in sorted(folder.glob("*.jsonl*")):
        if path.name.startswith(f"{split}."):
            first = parts.setdefault(path.name.partition(".jsonl")[0], path)
            if first != path:
                notice(f"{first} is read, and not {path.name}")
    return list(parts.values())


def read_split(folder: Path, split: str) -> list[Placed]:
    rows: list[Placed] = []
    for path in split_files(folder, split):
        with reading(str(path)), path.open("rb") as raw:
            found = Records(raw, str(path), "json").rows()
            rows += [(where, row) for where, row in found if row is not None]  # None: a blank line
    for where, row in rows:
        if not isinstance(row, dict):
            raise UserError(f"{where} is not a JSON object")
    if not rows:
        raise UserError(f"{folder} holds no {split}.jsonl or {split}.jsonl.gz with examples in it")
    return rows
