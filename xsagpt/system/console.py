"""What reaches the user: errors, notices, tables and progress bars."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


class UserError(Exception):
    """Something the user can put right. Commands print the message without a traceback."""

    status = 1  # of the process


class SettingError(ValueError):
    """A setting that cannot be used. The message names it."""


class Diverged(UserError):
    """The loss, a gradient or a weight is not finite. Starting again would not help."""

    status = 3


def notice(message: str, every_rank: bool = False) -> None:
    if every_rank or os.environ.get("RANK", "0") == "0":
        tqdm.write(f"notice: {message}", file=sys.stderr)


def literal(text: str) -> str:
    """Markdown that shows `text` as it is: a word that would be markup goes in a code span."""

    def span(match: re.Match[str]) -> str:
        word = match[0]
        if not re.search(r"[$*`<\\~&]|\]\(|\b_|_\b|^[#>]", word):
            return word
        fence = "`" * (word.count("`") + 1)
        return f"{fence} {word} {fence}" if "`" in word else f"`{word}`"

    return re.sub(r"\S+", span, text)


def table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """Markdown that is also aligned as plain text."""
    escapes = str.maketrans({"|": r"\|", "\n": r"\n", "\r": r"\r"})  # which end a cell or a row
    cells = [[str(cell).translate(escapes) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def progress(items: Iterable[T], label: str, total: int | None = None) -> "tqdm[T]":
    """A bar on a terminal; in a log, a line each half minute."""
    live = sys.stderr.isatty()
    return tqdm(
        items, label, total, leave=False, delay=0 if live else 30, mininterval=0.1 if live else 30
    )
