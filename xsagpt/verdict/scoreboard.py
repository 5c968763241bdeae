"""Every verdict so far, as a table and a plot.

python -m xsagpt ledger [OUT_DIR]      # by default out/verdict
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from xsagpt.study import plots
from xsagpt.study.results import WHOLE
from xsagpt.study.stats import Difference
from xsagpt.system.console import UserError, table
from xsagpt.verdict import ledger
from xsagpt.verdict.ledger import Line
from xsagpt.verdict.options import Options

# Of a line: which seeds, their name, their place in the row, and their marker.
STAGES = [("first", "first seeds", -0.12, "o"), ("confirming", "fresh seeds", 0.12, "s")]
COLOURS = {ledger.KEPT: "C2", "worse": "C3"}
MOST_DRAWN = 100


def which_loss(found: Line | None) -> str:
    """Said only if it is not the usual one, on new tokens."""
    return " (whole loss)" * bool(found and found["loss"] == WHOLE)


def margin(found: Line | None) -> str:
    if not found:
        return ""
    return f"{Difference(found['seeds'], found['margin'], found['half_width'])}{which_loss(found)}"


def label(number: int, lines: list[Line]) -> str:
    """A baseline that an earlier line tried is named by that line's number."""
    line, earlier = lines[number - 1], {e["arm"]: n for n, e in enumerate(lines[: number - 1], 1)}
    baseline = line["baseline"]
    against = "" if baseline == "sa" else f" against {earlier.get(baseline, baseline)}"
    return f"{number}. {line['tried']}{against}: {line['outcome']}{which_loss(line['first'])}"


def draw(lines: list[Line], path: Path) -> None:
    rows = list(enumerate(lines, 1))[-MOST_DRAWN:]
    with plots.panels(path, 1, inches=(6.5, 1.2 + 0.4 * len(rows))) as (ax,):
        ax.axvline(0, color="black", linewidth=0.8)
        for key, seeds, offset, marker in STAGES:
            ax.plot([], [], marker, color="grey", label=seeds)
            for number, line in rows:
                if found := line[key]:
                    style = {"fmt": marker, "color": COLOURS.get(line["outcome"], "grey")}
                    ax.errorbar(found["margin"], number + offset, xerr=found["half_width"], **style)
        names = [plots.fitted(label(number, lines), 44) for number, _ in rows]
        ax.set_yticks([number for number, _ in rows], names)
        ax.set_ylim(rows[-1][0] + 0.5, rows[0][0] - 0.5)
        ax.set_xlabel("change in the loss on new tokens (95% interval)")


def main(argv: Sequence[str]) -> None:
    if {"-h", "--help", "--help=all"} & set(argv):
        print(__doc__)
        sys.exit(0)
    if len(argv) > 1:
        raise UserError("ledger takes one folder: the out_dir of the verdicts")
    out_dir = argv[0].removeprefix("--out_dir=") if argv else Options.out_dir
    if not (lines := ledger.read(out_dir)):
        raise UserError(f"there is no verdict yet in {ledger.path_in(out_dir)}")
    draw(lines, ledger.path_in(out_dir).with_suffix(".png"))
    rows = []
    for number, line in enumerate(lines, 1):
        recipe = line["first"]["recipe"] if line["first"] else ""
        margins = recipe, margin(line["first"]), margin(line["confirming"])
        rows += [[number, line["date"], line["tried"], line["baseline"], *margins, line["outcome"]]]
    print(
        table(
            ["", "date", "tried", "against", "recipe", "margin", "on fresh seeds", "outcome"], rows
        )
    )
