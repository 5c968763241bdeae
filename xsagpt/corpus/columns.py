"""Which column of a table, or field of a JSON record, holds the text."""

from typing import Any

from xsagpt.system.console import UserError

USUAL = ("text", "content")
# What releases up to 0.3 also took for the text, before they took the only column of strings.
ONCE_GUESSED = {"contents", "body", "document", "article", "story", "code"}


def choose_column(
    name: str, columns: dict[str, bool], wanted: str | None, guess: bool = False
) -> str:
    """`columns` says of each column whether it holds strings. `guess` is for stored runs."""
    choices = [[c for c in columns if c == (wanted or "text")]]
    for usual in [wanted.lower()] if wanted else USUAL:
        choices.append([c for c in columns if c.strip().lower() == usual])
    if not wanted and len(columns) == 1:
        choices.append([c for c in columns if c.isidentifier() and c != "id"])  # and no title
    if not wanted and guess:
        choices += [[c for c in columns if c.lower() in ONCE_GUESSED], list(columns)]
        choices = [[c for c in choice if columns[c]] for choice in choices]
    chosen = next((choice[0] for choice in choices if len(choice) == 1), None)
    if chosen is not None and columns[chosen]:
        return chosen
    listing = ", ".join(c if is_text else f"{c} (not text)" for c, is_text in columns.items())
    raise UserError(
        f"{name} has no column of strings named {wanted or ' or '.join(USUAL)}. Its columns: "
        f"{listing[:500]}. Name the one that holds the text with --text_column."
    )


def text_of(
    name: str, row: Any, column: str | None, wanted: str | None, guess: bool = False
) -> tuple[str, str | None]:
    """The text of a JSON-like row, and the column to use from here on."""
    if isinstance(row, dict) and row:
        # Chosen again on every row: the first may just have lacked the real column.
        if column is None or (column in row and column != (wanted or "text")):
            columns = {key: isinstance(value, str | None) for key, value in row.items()}
            chosen = choose_column(name, columns, wanted, guess)
            if column not in (None, chosen):
                raise UserError(
                    f"{name} has the column {chosen!r}, but earlier rows only {column!r}. "
                    "Name the one that holds the text with --text_column."
                )
            column = chosen
        if column not in row and any(isinstance(value, str) for value in row.values()):
            raise UserError(f"{name} lacks the text column {column!r}. It has: {', '.join(row)}")
        row = row.get(column)
    if row and not isinstance(row, str):
        raise UserError(f"{name} holds a {type(row).__name__} where text should be")
    return row or "", column
