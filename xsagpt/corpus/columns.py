"""Which column of a table, or field of a JSON record, holds the text."""

import re
from collections import Counter
from typing import Any

from xsagpt.console import UserError

TEXT_COLUMNS = {"content", "contents", "body", "document", "article", "story", "code"}
CHAT_COLUMNS = {"messages", "conversation", "conversations", "dialog", "dialogue", "turns", "chat"}
NOT_TEXT = re.compile(
    r"(.*[\W_])?(id|idx|index|uid|uuid|guid|key|hash|sha\d*|md5|url|uri|link|path|filename|"
    r"date|time|timestamp|label|category|split|lang|language|license)",
    re.IGNORECASE,
)


def listing(columns: dict[str, bool]) -> str:
    return ", ".join(name if is_text else f"{name} (not text)" for name, is_text in columns.items())


def choose_column(name: str, columns: dict[str, bool], wanted: str | None) -> str:
    """`columns` says of each column whether it holds strings."""
    strings = [column for column, is_string in columns.items() if is_string]
    choices = [
        [c for c in strings if c == (wanted or "text")],
        [c for c in strings if c.strip().lower() == (wanted or "text").lower()],
    ]
    if wanted is None:
        choices += [[c for c in strings if c.lower() in TEXT_COLUMNS], strings]
    for choice in choices:
        if len(choice) == 1:
            return choice[0]
    problem = f"no text column named {wanted!r}" if wanted else "no one clear text column"
    raise UserError(f"{name} has {problem}. Its columns: {listing(columns)}. Set text_column.")


def columns_of(row: dict[str, Any]) -> dict[str, bool]:
    return {key: isinstance(value, str | None) for key, value in row.items()}


def text_of(name: str, row: Any, column: str | None, wanted: str | None) -> tuple[str, str | None]:
    """The text of a JSON-like row, and the column to use from here on."""
    if isinstance(row, dict) and row:
        # A guess is checked on every row: the first may just have lacked the real column.
        if column is None or (column in row and column != (wanted or "text")):
            chosen = choose_column(name, columns_of(row), wanted)
            if column not in (None, chosen):
                raise UserError(
                    f"{name} has the column {chosen!r}, but earlier rows only {column!r}. "
                    "Set text_column."
                )
            column = chosen
        if column not in row and any(isinstance(value, str) for value in row.values()):
            raise UserError(f"{name} lacks the text column {column!r}. It has: {', '.join(row)}")
        row = row.get(column)
    if row and not isinstance(row, str):
        raise UserError(f"{name} holds a {type(row).__name__} where text should be")
    return row or "", column


def is_guess(column: str | None, wanted: str | None) -> bool:
    return column is not None and wanted is None and column.strip().lower() != "text"


def amount(value: Any) -> int:
    """Roughly the characters of text that a value could stand for, at any depth."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        return sum(map(amount, value.values()))
    if isinstance(value, list | tuple):  # a list of integers may be tokens
        return sum(4 if isinstance(item, int) else amount(item) for item in value)
    return 0


def check_guess(name: str, column: str, rows: list[Any]) -> None:
    """Refuse a guessed column if a file's first rows suggest that the text is somewhere else."""
    columns, amounts = dict[str, bool](), Counter[str]()
    for row in (row for row in rows if isinstance(row, dict)):
        columns |= {
            key: is_text and columns.get(key, True) for key, is_text in columns_of(row).items()
        }
        amounts.update({key: amount(value) for key, value in row.items()})
    # Tokens and a mask beside a sentence hold about twice as much as it does.
    names_of_text = {"text", *TEXT_COLUMNS, *CHAT_COLUMNS}
    rivals = [
        key
        for key in columns
        if amounts[key] > amounts[column] * (10 if column.lower() in TEXT_COLUMNS else 2)
        or (not columns[key] and key.lower() in names_of_text and amounts[key])
    ]
    if rivals:
        reason = f"the text seems to be in {rivals[0]!r}, not in {column!r}"
    elif NOT_TEXT.fullmatch(column.strip()):
        reason = f"{column!r} is not a name for text"
    else:
        return
    raise UserError(
        f"{name} has no one clear text column: {reason}. Its columns: {listing(columns)}. "
        "Set text_column to a column of strings, or save each document as one string named text."
    )
