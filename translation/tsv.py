"""Sentence pairs in a TSV or CSV file, which may or may not name its columns."""

import re
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path

from xsagpt.corpus.formats import Records, reading
from xsagpt.corpus.sources import kind_of
from xsagpt.system.console import UserError

TABLE_KINDS = ("tsv", "csv")
SIDES = [("source", "target"), ("src", "tgt"), ("src", "trg")]  # as good as the languages' names


def as_names(fields: list[str]) -> list[str]:
    return [field.strip("\ufeff ").lower() for field in fields]


class PairTable:
    """`earlier_tsv` is a dialect, and has the file read as releases up to 0.3 read it."""

    def __init__(self, path: Path, languages: tuple[str, ...], earlier_tsv: str | None) -> None:
        self.path, self.kind = path, earlier_tsv or kind_of(path.name)
        source, target = self.languages = as_names(list(languages))
        with closing(self.rows()) as rows:
            where, first = next(rows, (str(path), [source, target]))
        names = as_names(first)
        named = [sides for sides in [(source, target), *SIDES] if set(sides) <= set(names)]
        self.header = names if named else None
        if named:
            if twice := [side for side in named[0] if names.count(side) > 1]:
                raise UserError(f"{where} names the column {twice[0]!r} twice")
            self.columns = [names.index(side) for side in named[0]]
            return
        if len(names) < 2:
            raise UserError(f"{where} has no tab between a sentence and its translation")
        # Only two sentences leave no doubt. Two words may be the names of columns.
        is_pair = len(names) == 2 and all(names) and not all(map(str.isidentifier, names))
        if not (earlier_tsv or (is_pair and self.kind == "tsv")):
            raise UserError(
                f"{where} has the columns {', '.join(first)[:200]}. Name the columns in the first "
                f"line, with {source} and {target} among them."
            )
        backwards = rf"(?<![a-z]){re.escape(target)}[-_.2]{re.escape(source)}(?![a-z])"
        self.columns = [1, 0] if re.search(backwards, path.name.lower()) else [0, 1]

    def rows(self) -> Generator[tuple[str, list[str]], None, None]:
        """The first line too. All are as wide as that."""
        with reading(str(self.path)), self.path.open("rb") as raw:
            records = Records(raw, str(self.path), self.kind, has_header=self.kind == "csv")
            if first := records.header:
                yield f"the first line of {self.path}", first
            for where, fields in records.csv_fields():
                if "".join(fields).strip():
                    if len(fields) != len(first := first or fields):
                        raise records.uneven(where, fields, first)
                    yield where, fields

    def __iter__(self) -> Iterator[tuple[str, str]]:
        for where, fields in self.rows():
            names = as_names(fields)
            if not self.header and set(names) == set(self.languages):
                raise UserError(f"{where} names the columns, so it must be the first line")
            if names != self.header:  # which files joined with cat repeat
                yield fields[self.columns[0]], fields[self.columns[1]]
