"""What reaches the user: errors, notices, tables and progress bars."""

import io
import os
import re
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from functools import cache
from threading import Thread
from typing import Any, TypeVar
from weakref import WeakSet

from tqdm import tqdm

T = TypeVar("T")
CLOCK = "{desc} {elapsed}"  # the shape of a bar for work that cannot be counted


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


def on_terminal() -> bool:
    """Under torchrun the processes share it, and only the first draws on it."""
    return sys.stderr.isatty() and os.environ.get("RANK", "0") == "0"


def bar(shape: str, items: Iterable[T] | None = None, **options: Any) -> "tqdm[T]":
    """A line on a terminal, redrawn every second. Elsewhere it is disabled. `shape` is tqdm's
    bar_format, and `options` are tqdm's. While it is open, print only through tqdm.write."""
    columns, rows = shutil.get_terminal_size()  # tqdm alone shows nothing where the size is unset
    options = {"leave": False, "ncols": columns - 1, "nrows": rows} | options
    line: Any = tqdm(items, bar_format=shape, disable=not on_terminal(), **options)
    if not line.disable:
        with tqdm.get_lock():
            ticking().add(line)
    return line


@cache
def ticking() -> "WeakSet[tqdm[Any]]":
    """The bars that a thread redraws, so that their clocks run while one slow item is worked on."""
    bars: WeakSet[tqdm[Any]] = WeakSet()

    def redraw() -> None:
        with tqdm.get_lock():
            for line in bars:
                line.refresh()

    def tick() -> None:
        while True:
            time.sleep(1)
            redraw()

    Thread(target=tick, daemon=True).start()
    return bars


@contextmanager
def waiting(label: str) -> Iterator[None]:
    """For work that cannot be counted: a terminal shows what it is, and how long it has taken.
    It can also decorate a function."""
    with bar(CLOCK, desc=label):
        yield


class PlainLines(io.StringIO):
    """Takes what tqdm draws, and logs it without the carriage returns."""

    def write(self, text: str) -> int:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)
        return len(text)


def progress(items: Iterable[T], label: str, total: int | None = None) -> "tqdm[T]":
    """A bar with the time left on a terminal; in a log, a plain line each half minute."""
    if total is None and not isinstance(items, Sized):
        drawn = logged = "{desc}: {n_fmt} in {elapsed}"
    else:
        drawn = "{l_bar}{bar}| {n_fmt}/{total_fmt} in {elapsed}, {remaining} left"
        logged = "{desc}: {n_fmt}/{total_fmt} in {elapsed}, {remaining} left"
    if sys.stderr.isatty():
        return bar(drawn, items, desc=label, total=total)
    slowly: dict[str, Any] = {"delay": 30, "mininterval": 30, "miniters": 1, "position": 0}
    return tqdm(items, label, total, leave=False, file=PlainLines(), bar_format=logged, **slowly)
