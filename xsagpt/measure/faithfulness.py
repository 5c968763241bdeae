"""Texts to summarise and questions to answer, and what can be said of an output without a judge."""

import re
import unicodedata
from collections import Counter
from typing import Any, NamedTuple

from xsagpt.corpus import formats
from xsagpt.measure.examples import Placed, read_split
from xsagpt.system.console import UserError

SUMMARY, ANSWER = ("document", "summary"), ("context", "question", "answer")
SENTENCE_END = re.compile(r"(?:(?<=[.!?])|(?<=[.!?][\"'”’)]))\s+(?=[^a-z\s])|\n+")  # noqa: RUF001


class Case(NamedTuple):
    source: str
    question: str  # empty if the source is to be summarised
    reference: str
    output: str = ""

    def prompt(self) -> str:
        if self.question:
            return f"Context: {self.source}\n\nQuestion: {self.question}\nAnswer:"
        return f"Article: {self.source}\n\nSummary:"

    def request(self) -> str:
        """The same task, for a chat model."""
        if self.question:
            return f"{self.source}\n\nAnswer briefly, from the text above: {self.question}"
        return f"{self.source}\n\nSummarise the text above in one or two sentences."

    def is_empty(self) -> bool:
        """A word or two of a summary claim nothing, so any judge would let them pass."""
        return len(words(self.output)) < (1 if self.question else 4)

    def is_copied(self) -> bool:
        """Eight words or more, and four in five of their runs of four are in the source."""
        own, theirs = runs_of_four(self.output), set(runs_of_four(self.source))
        return len(own) >= 5 and sum(run in theirs for run in own) >= 0.8 * len(own)

    def overlap(self) -> float:
        """The F1 of the words that the output shares with the reference."""
        own, theirs = Counter(words(self.output)), Counter(words(self.reference))
        return 2 * (own & theirs).total() / max(1, own.total() + theirs.total())


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def runs_of_four(text: str) -> list[tuple[str, ...]]:
    found = words(text)
    return [tuple(found[i : i + 4]) for i in range(len(found) - 3)]


def sentences(text: str) -> list[str]:
    return [part.strip() for part in SENTENCE_END.split(text) if words(part)]


def read_rows(name: str) -> list[Placed]:
    """With the columns' names in lower case."""
    rows = read_split(name, "test")
    return [(where, {k.strip().lower(): v for k, v in row.items()}) for where, row in rows]


def as_text(value: object) -> str:
    """In NFC, since `words` would cut a word at an accent that is stored apart from its letter."""
    return unicodedata.normalize("NFC", formats.clean(str(value))[0]).strip()


def case_in(row: dict[str, Any], where: str) -> Case:
    columns = ANSWER if "question" in row else SUMMARY
    for column in columns:
        value = row.get(column)
        if type(value) not in (str, int, float) or not str(value).strip():
            raise UserError(
                f"{where} has no text in {column!r}. A row needs {' and '.join(SUMMARY)}, or "
                f"{', '.join(ANSWER)}. It has: {', '.join(row)}"
            )
    texts = [as_text(row[column]) for column in columns]
    return Case(texts[0], texts[1] if columns is ANSWER else "", texts[-1])


def read_cases(name: str) -> list[Case]:
    return [case_in(row, where) for where, row in read_rows(name)]
