"""A report's tables, and how they are spelled in CSV and LaTeX."""

import csv
import io
import re
from typing import Any

from xsagpt.study.comparison import Comparison
from xsagpt.study.tuning import spelled

Table = list[list[Any]]  # its header, then its rows
Summary = dict[str, Any]  # a comparison's entry in report.json
DIFFERENCE = "difference, 95% interval"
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


def interval(d: dict[str, Any], digits: int) -> str:
    width = "" if d["half_width"] is None else f" ± {d['half_width']:.{digits}f}"
    return f"{d['mean']:+.{digits}f}{width}"


def losses(c: Comparison, r: Summary) -> list[Any]:
    if not c.pairs:
        return [c.name, 0, "", "", "", c.verdict]
    means = [f"{r['baseline_loss']:.4f}", f"{r['loss']:.4f}"]
    return [c.name, len(c.pairs), *means, interval(r["overall"] or r["difference"], 4), c.verdict]


def errors(c: Comparison, r: Summary) -> list[Any]:
    d, shares = r["difference"], {k: f"{v:.0%}" for k, v in r["overall"]["shares"].items()}
    split = all(len(run.parts) > 1 for pair in c.pairs for run in pair)
    text, tuning = shares["text"] if split else "not known", shares["tuning"] if r["tuned"] else ""
    return [c.name, f"{d['paired_sd']:.3f} / {d['unpaired_sd']:.3f}", shares["seeds"], text, tuning]


def costs(c: Comparison, r: Summary) -> list[Any]:
    (ours, theirs), tokens = r["parameters"], r["tokens_to_baseline"]
    reach = ["not reached"] * 2
    if tokens:
        seconds = r["seconds_to_baseline"]
        reach[0] = f"{tokens / 1e6:,.2f}M ({tokens / r['baseline_tokens']:.0%})"
        reach[1] = f"{seconds / 60:,.1f} min ({seconds / r['baseline_seconds']:.0%})"
    size = f"{ours:,} ({ours / theirs - 1:+.1%})" if ours and theirs else ""
    return [c.name, size, f"{r['time_ratio']:.3f}x", *reach]


def tables(comparisons: list[Comparison], summaries: list[Summary]) -> list[Table]:
    if not comparisons:
        return []
    base, every = comparisons[0].baseline, list(zip(comparisons, summaries, strict=True))
    paired = [(c, r) for c, r in every if c.pairs]
    found: list[Table] = [
        [
            ["arm", "seeds", f"{base}'s loss", "loss", DIFFERENCE, "verdict"],
            *(losses(c, r) for c, r in every),
        ],
        [
            ["arm", "tuned to", f"{base} tuned to"],
            *([c.name, *map(spelled, r["tuned"].values())] for c, r in paired if r["tuned"]),
        ],
        [
            ["arm", "sd paired / unpaired", "error from seeds", "from the text", "from tuning"],
            *(errors(c, r) for c, r in paired if c.overall),
        ],
        [
            ["arm", "parameters", "step time", f"tokens to {base}'s final loss", "time to it"],
            *(costs(c, r) for c, r in paired),
        ],
        [
            ["arm", "measurement", "seeds", base, DIFFERENCE],
            *(
                [c.name, name, m["seeds"], f"{m['baseline']:.4f}", interval(m, 4)]
                for c, r in paired
                for name, m in r["measured"].items()
            ),
        ],
    ]
    return [table for table in found if len(table) > 1]


def as_csv(comparisons: list[Comparison], summaries: list[Summary]) -> str:
    """A row for each comparison, with its numbers unrounded."""

    def inert(value: Any) -> Any:
        """A spreadsheet would run a label such as =1+1 or -bias as a formula."""
        formula = isinstance(value, str) and re.match(r"[=+\-@\t\r](?!\d*\.?\d+(e-?\d+)?$)", value)
        return f"'{value}" if formula else value

    rows = []
    for c, r in zip(comparisons, summaries, strict=True):
        d = r.get("overall") or r.get("difference", {})
        row = {"arm": c.arm, "baseline": c.baseline}
        row |= {f"at {axis}": value for axis, value in c.condition.items()}
        numbers = {name: r.get(name) for name in ("loss", "baseline_loss", "time_ratio")}
        numbers |= {"seeds": len(c.pairs), "difference": d.get("mean")}
        numbers |= {name: d.get(name) for name in ("half_width", "p")}
        for side, values in (r["tuned"] or {}).items():
            numbers |= {f"{side} {name}": value for name, value in values.items()}
        rows.append(row | numbers | {"verdict": c.verdict})
    names, text = list({name: None for row in rows for name in row}), io.StringIO()
    body = [[inert(row.get(name)) for name in names] for row in rows]
    csv.writer(text).writerows([names, *body])
    return text.getvalue()


def as_latex(found: list[Table]) -> str:
    def cell(value: Any) -> str:
        text = str(value).translate(str.maketrans(LATEX))
        return re.sub(r"^-(?=\d)", "$-$", text)

    parts = [r"% Needs \usepackage{booktabs}."]
    for table in found:
        header, *rows = [" & ".join(map(cell, row)) + r" \\" for row in table]
        numeric = [
            all(re.match(r"[-+]?\d|$", str(v)) for v in c[1:]) for c in zip(*table, strict=True)
        ]
        columns = "".join("r" if is_number else "l" for is_number in numeric)
        lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows]
        parts.append("\n".join([*lines, r"\bottomrule", r"\end{tabular}"]))
    return "\n\n".join(parts) + "\n"
