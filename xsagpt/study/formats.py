"""A report in CSV and in LaTeX."""

import csv
import io
import re
from typing import Any

from xsagpt.study.page import Table
from xsagpt.study.summary import Summary

LATEX = {c: f"\\{c}" for c in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",  # at the start of a row, these two would be read as part of the \\ before
    "*": "{*}",
    "±": r"$\pm$",
    "\n": " ",
}


def inert(value: Any) -> Any:
    """A spreadsheet would run a label such as =1+1 or -bias as a formula."""
    formula = isinstance(value, str) and re.match(r"[=+\-@\t\r](?!\d*\.?\d+(e-?\d+)?$)", value)
    return f"'{value}" if formula else value


def as_csv(summaries: list[Summary]) -> str:
    """A row for each comparison, with its numbers unrounded. The difference is what decides."""
    rows = []
    for r in summaries:
        row = {"arm": r["arm"], "baseline": r["baseline"]}
        row |= {f"at {axis}": value for axis, value in r["condition"].items()}
        row |= {name: r.get(name) for name in ("loss", "baseline_loss", "time_ratio", "seeds")}
        row["difference"] = r["margin"]
        row["half_width"] = r["interval"] and r["interval"][1] - r["margin"]
        for side, values in (r["tuned"] or {}).items():
            row |= {f"{side} {name}": value for name, value in values.items()}
        rows.append(row | {name: r[name] for name in ("p", "decided_by", "verdict")})
    names, text = list({name: None for row in rows for name in row}), io.StringIO()
    body = [[inert(row.get(name)) for name in names] for row in rows]
    csv.writer(text).writerows([names, *body])
    return text.getvalue()


def as_latex(table: Table) -> str:
    def cell(value: str) -> str:
        return re.sub(r"^-(?=\d)", "$-$", value.translate(str.maketrans(LATEX)))

    header, *rows = [" & ".join(map(cell, row)) + r" \\" for row in table]
    columns = "rrr".rjust(len(table[0]), "l")
    opening = [r"% Needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{{columns}}}", r"\toprule"]
    return "\n".join([*opening, header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])
