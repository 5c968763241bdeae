"""Whether a TSV file quotes its fields.

Spreadsheets and pandas write TSV as they write CSV. Most other programs join the fields with tabs,
and a quotation mark is then part of the text. Read as CSV, such a file loses the rows between a
mark that opens a field and the next one.
"""

import re
from collections import Counter
from collections.abc import Iterable


def is_quoted(field: str) -> bool:
    """As a CSV writer quotes: a mark at each end, and those inside doubled."""
    inside = field[1:-1]
    return field == f'"{inside}"' and '"' not in inside.replace('""', "")


def holds_rows(field: str) -> bool:
    """A later line of a quoted field has a tab that is no indent, as a row would."""
    return bool(re.search(r"\n[^\t\n]+\t", field))


def is_unquoted(lines: Iterable[str]) -> bool:
    """True if each line is a whole row, and its quotation marks are not those of a CSV writer."""
    width = 0
    as_text = as_quoting = 0  # fields that speak for each reading
    needless, bare = Counter[int](), set[int]()  # columns quoted for no reason, and not quoted
    for line in filter(str.strip, lines):
        fields = line.rstrip("\n").split("\t")
        if len(fields) != (width := width or len(fields)):
            return False
        for column, field in enumerate(field.strip("\ufeff ") for field in fields):
            if '"' not in field:
                if " " in field:
                    bare.add(column)
            elif is_quoted(field):
                as_quoting += '"' in field[1:-1]
                needless[column] += not re.search('[",;]', field[1:-1])  # Excel quotes those
            elif '"' in field.replace('""', "")[1:-1]:  # a writer would have doubled it
                as_text += 1
            elif line.startswith("\t"):  # the indented end of a field of several lines
                as_quoting += 1
            elif width > 1:  # with one column, any line of a longer field looks like a row
                as_text += 1
    if width > 1:
        as_text += sum(needless[column] for column in bare)
    return as_text > as_quoting
