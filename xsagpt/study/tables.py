"""A report's tables, and how they are spelled in CSV and LaTeX."""

import csv
import io
import re
from dataclasses import dataclass
from typing import Any

from xsagpt.study.comparison import Comparison
from xsagpt.study.tuning import spelled

Table = list[list[Any]]  # its header, then its rows
Summary = dict[str, Any]  # a comparison's entry in report.json
Row = tuple[Comparison, Summary]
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


@dataclass
class Section:
    title: str
    caption: str  # how to read the table
    rows: Table


def interval(d: dict[str, Any], digits: int) -> str:
    width = "" if d["half_width"] is None else f" ± {d['half_width']:.{digits}f}"
    return f"{d['mean']:+.{digits}f}{width}"


def loss_cells(r: Summary, digits: int) -> list[str]:
    """The baseline's loss, the arm's, and their difference."""
    means = [f"{r[key]:.{digits}f}" for key in ("baseline_loss", "loss")]
    return [*means, interval(r["overall"] or r["difference"], digits)]


def losses(c: Comparison, r: Summary) -> list[Any]:
    return [c.name, len(c.pairs), *(loss_cells(r, 4) if c.pairs else [""] * 3), c.verdict]


def errors(c: Comparison, r: Summary) -> list[Any]:
    d, shares = r["difference"], {k: f"{v:.0%}" for k, v in r["overall"]["shares"].items()}
    split = all(len(run.parts) > 1 for pair in c.pairs for run in pair)
    text, tuning = shares["text"] if split else "not known", shares["tuning"] if r["tuned"] else ""
    spreads = [f"{d['paired_sd']:.4f}", f"{d['unpaired_sd']:.4f}"]
    return [c.name, shares["seeds"], text, tuning, *spreads]


def speeds(c: Comparison, r: Summary) -> list[Any]:
    reach = ["not reached"] * 2
    if tokens := r["tokens_to_baseline"]:
        seconds = r["seconds_to_baseline"]
        reach[0] = f"{tokens / 1e6:,.2f}M ({tokens / r['baseline_tokens']:.0%})"
        reach[1] = f"{seconds / 60:,.1f} min ({seconds / r['baseline_seconds']:.0%})"
    return [c.name, f"{r['time_ratio']:.3f}x", *reach]


def against(ours: int | None, theirs: int | None) -> str:
    if ours is None:
        return "not known"
    return f"{ours:,} ({ours / theirs - 1:+.1%})" if theirs else f"{ours:,}"


def loss_section(base: str, every: list[Row]) -> Section:
    caption = (
        "The loss is the final validation loss in nats per token, averaged over the seeds. The "
        f"difference is the arm's loss minus that of {base}, so a negative one is a gain. An arm "
        "is called better or worse if its p-value is below 0.05"
    )
    if len(every) > 1:
        caption += (
            f" after Holm's correction for the {len(every)} comparisons. The intervals are not "
            "corrected, so one can exclude 0 without a verdict"
        )
    header = ["arm", "seeds", f"{base}'s loss", "loss", DIFFERENCE, "verdict"]
    return Section("Loss", f"{caption}.", [header, *(losses(c, r) for c, r in every)])


def tuning_section(base: str, paired: list[Row]) -> Section:
    caption = "Each arm has the values that gave it the lowest loss in trials on separate seeds."
    rows = [[c.name, *map(spelled, r["tuned"].values())] for c, r in paired if r["tuned"]]
    return Section("Tuning", caption, [["arm", "tuned to", f"{base} tuned to"], *rows])


def error_section(paired: list[Row]) -> Section:
    caption = (
        "The percentages are shares of the difference's variance. More seeds reduce the first, "
        "more validation text (final_eval_tokens) the second, and more tuning trials (tune_seeds) "
        "the third. sd is the standard deviation of the difference between two runs."
    )
    header = ["arm", "seeds", "validation text", "tuning", "sd, same seed", "sd, different seeds"]
    rows = [errors(c, r) for c, r in paired if c.overall]
    return Section("Where the uncertainty comes from", caption, [header, *rows])


def size_section(base: str, paired: list[Row]) -> Section:
    caption = (
        f"In brackets is the change from {base}. Non-embedding parameters leave out the embedding "
        "tables, the output head and the norms."
    )
    columns = {
        "parameters": "all parameters",
        "non_embedding_parameters": "non-embedding parameters",
    }
    if any(r["decoding_state_bytes"][0] is not None for _, r in paired):
        columns["decoding_state_bytes"] = "decoding state, bytes"
        caption += (
            " The decoding state is what generation keeps for one sequence at the full context, "
            "such as cached keys and values."
        )
    rows = [[c.name, *(against(*r[key]) for key in columns)] for c, r in paired]
    return Section("Size", caption, [["arm", *columns.values()], *rows])


def speed_section(base: str, paired: list[Row]) -> Section:
    caption = (
        f"The time of a step is a multiple of that of {base}, and holds only if the machine was "
        f"equally busy for both. The percentages are of what {base} took for its whole run."
    )
    header = ["arm", "time of a step", f"tokens to reach {base}'s final loss", "time to reach it"]
    return Section("Speed", caption, [header, *(speeds(c, r) for c, r in paired)])


def measurement_section(base: str, paired: list[Row]) -> Section:
    caption = (
        f"The difference is the arm's value minus that of {base}. These intervals allow for the "
        "seeds alone, and carry no verdict."
    )
    rows = [
        [c.name, name, m["seeds"], f"{m['baseline']:.4f}", interval(m, 4)]
        for c, r in paired
        for name, m in r["measured"].items()
    ]
    header = ["arm", "measurement", "seeds", base, DIFFERENCE]
    return Section("Other measurements", caption, [header, *rows])


def tables(comparisons: list[Comparison], summaries: list[Summary]) -> list[Section]:
    """Those that have a row."""
    if not comparisons:
        return []
    base, every = comparisons[0].baseline, list(zip(comparisons, summaries, strict=True))
    paired = [(c, r) for c, r in every if c.pairs]
    found = [
        loss_section(base, every),
        tuning_section(base, paired),
        error_section(paired),
        size_section(base, paired),
        speed_section(base, paired),
        measurement_section(base, paired),
    ]
    return [section for section in found if len(section.rows) > 1]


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
