"""Whole rows, for data with several fields: sentence pairs, and the examples of a measurement."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from xsagpt.corpus import arrow
from xsagpt.corpus.formats import Records, reading
from xsagpt.corpus.sources import kind_of
from xsagpt.corpus.splits import without_format
from xsagpt.system.console import UserError

ROW_KINDS = ("json", "parquet", "arrow")


def read_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """(its place, a row)"""
    kind = kind_of(path.name)
    with reading(str(path)), path.open("rb") as raw:
        if kind not in ROW_KINDS:
            raise UserError(f"{path}: examples are read from JSON lines, parquet or Arrow")
        if kind == "json":
            placed = Records(raw, str(path), "json").rows()
        else:
            rows = enumerate(arrow.all_rows(raw, kind), 1)
            placed = ((f"{path} row {number}", row) for number, row in rows)
        for where, row in placed:
            if isinstance(row, dict):
                yield where, row
            elif row is not None:  # which is a blank line
                raise UserError(f"{where} is not a record with named fields")


def split_files(folder: Path, split: str) -> list[Path]:
    """test.jsonl, or all its parts: test.0.jsonl and test.1.jsonl, or test-00000-of-00002.parquet
    and the next. A part that is there in two forms, such as packed and unpacked, is read once."""
    parts: dict[str, Path] = {}
    for path in sorted(folder.glob(f"{split}*")):
        if re.match(rf"{split}(\.|[-_]?\d)", path.name) and kind_of(path.name) in ROW_KINDS:
            first = parts.setdefault(without_format(path.name), path)
            if first != path and [r for _, r in read_rows(first)] != [
                r for _, r in read_rows(path)
            ]:
                raise UserError(f"{first} and {path.name} are named alike, but differ. Keep one.")
    if not parts:
        raise UserError(f"{folder} holds no {split}.jsonl or the like. Name the file itself.")
    return list(parts.values())
