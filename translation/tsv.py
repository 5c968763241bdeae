"""Sentence pairs in a TSV file, which may or may not name its columns."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from xsagpt.console import UserError
from xsagpt.corpus.formats import Records, reading, tsv_kind

SIDES = [("source", "target"), ("src", "tgt"), ("src", "trg")]  # as good as the languages' names
COLUMN_NAME = re.compile(r"[a-z]\w*([.-]\w+)*", re.ASCII | re.IGNORECASE)


def as_names(fields: list[str]) -> list[str]:
    return [field.strip("\ufeff ").lower() for field in fields]


def is_id(text: str) -> bool:
    return text.isascii() and len(text.split()) == 1 and any(map(str.isdigit, text))


class PairTable:
    def __init__(self, path: Path, languages: tuple[str, ...]) -> None:
        self.path, self.kind = path, tsv_kind(path)
        self.languages = as_names(list(languages))
        start = list(islice(self.rows(), 64))
        where, first = start[0] if start else (str(path), list(languages))
        names, self.width = as_names(first), len(first)
        if self.width < 2:
            raise UserError(f"{where} has no tab between a sentence and its translation")
        named = [sides for sides in [self.languages, *SIDES] if set(sides) <= set(names)]
        self.header = names if named else None
        if not named:
            self.columns = self.unnamed_columns([row for _, row in start if len(row) == self.width])
        elif twice := [side for side in named[0] if names.count(side) > 1]:
            raise UserError(f"{where} names the column {twice[0]!r} twice")
        else:
            self.columns = [names.index(side) for side in named[0]]

    def unnamed_columns(self, rows: list[list[str]]) -> list[int]:
        """The first two, unless the first rows show that those are not the pairs."""
        source, target = self.languages
        advice = f"Name the columns in the first line, with {source} and {target} among them."
        first, *rest = map(as_names, rows)
        if not all(first[:2]) or any({source, target} <= set(row) for row in rest):
            raise UserError(
                f"{self.path} seems to begin with a title, {rows[0][0]!r:.60}. {advice}"
            )
        names = [all(map(COLUMN_NAME.fullmatch, row[:2])) for row in (first, *rest)]
        if source in first or target in first or (rest and names[0] and not any(names[1:])):
            raise UserError(f"{self.path} has the columns {', '.join(rows[0])[:200]}. {advice}")
        for column in (0, 1):
            if 2 * len(ids := [row[column] for row in rows if is_id(row[column])]) > len(rows):
                raise UserError(
                    f"{self.path}: column {column + 1} holds numbers or ids, such as "
                    f"{ids[0][:40]!r}, and not sentences. {advice}"
                )
        backwards = rf"(?<![a-z]){re.escape(target)}[-_.2]{re.escape(source)}(?![a-z])"
        return [1, 0] if re.search(backwards, self.path.name.lower()) else [0, 1]

    def rows(self) -> Iterator[tuple[str, list[str]]]:
        with reading(str(self.path)), self.path.open("rb") as raw:
            records = Records(raw, str(self.path), self.kind, has_header=False)
            yield from (row for row in records.csv_fields() if "".join(row[1]).strip())

    def __iter__(self) -> Iterator[tuple[str, str]]:
        for where, fields in self.rows():
            if any("\t" in field and "\n" in field for field in fields):
                raise UserError(
                    f"{where} opens a quotation that takes in the rows after it. In a file with "
                    "no quoting, every line needs as many tabs as the first."
                )
            if len(fields) != self.width:
                raise UserError(
                    f"{where} has {len(fields)} field(s), but the first line has {self.width}. "
                    "Each line needs the same number of tabs, and a sentence can hold none."
                )
            if as_names(fields) != self.header:  # which files joined with cat repeat
                yield fields[self.columns[0]], fields[self.columns[1]]
