"""Redraw the docs' tables and the leaderboard's plot from the files in docs/results.

python scripts/draw_results.py
"""

import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

if not __package__:  # run by path: use this clone, not an installed copy
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from scripts.known_answers import mark, score
from xsagpt.study import plots
from xsagpt.study.stats import Difference
from xsagpt.system import cli
from xsagpt.system.console import UserError, table

DOCS = Path(__file__).resolve().parent.parent / "docs"
COLOURS = {"better": "C0", "can't tell": "grey", "depends": "C2", "worse": "C1"}
Row = dict[str, Any]  # one verdict, as known_answers.py keeps it


def kept(name: str) -> list[Row]:
    return list(json.loads((DOCS / f"results/{name}.json").read_bytes()))


def margin(row: Row) -> str:
    """Every published row is of several seeds."""
    return f"{Difference(2, row['margin'], row['half_width']):+.3f}"


def answers(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        skills = ", ".join(f"{skill['arm']:.0%}" for skill in row["skills"])
        scored = mark(row["known"], row["verdict"])
        losses = [margin(row["new_tokens_loss"]), margin(row)]
        return [row["change"], row["known"], row["verdict"], scored, *losses, skills]

    header = ["change", "known", "verdict", "score", "new tokens", "whole loss", "recall, copy"]
    return table(header, map(cells, rows))


def track_record(rows: list[Row]) -> str:
    found = score(rows)
    return (
        f"**Track record: {found['right']} right and {found['opposite']} the wrong way round, of "
        f"{found['cases']} changes whose effect on large models is known** ({found['seeds']} seeds "
        'each). Always answering "better" gets 8 right. The protocol was chosen with these same '
        "cases in view."
    )


def ranked(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: row["new_tokens_loss"]["margin"])


def leaderboard(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        ours, theirs = row["parameters"]
        losses = [margin(row["new_tokens_loss"]), margin(row["copying_loss"]), margin(row)]
        state = row["decoding_state_bytes"]
        sizes = [f"{ours / theirs:.0%}", f"{state['arm'] / state['baseline']:.0%}"]
        return [row["mode"], row["verdict"], *losses, *sizes]

    header = ["idea", "verdict", "new tokens", "copying", "whole loss"]
    return table([*header, "parameters", "decoding state"], map(cells, ranked(rows)))


def plot(rows: list[Row], path: Path) -> None:
    with plots.panels(path, 2) as (left, right):
        for y, row in enumerate(ranked(rows)):
            for ax, loss in ((left, row["new_tokens_loss"]), (right, row)):
                pairs = [pair for text in loss["texts"] for pair in text["by_seed"].values()]
                style = {"color": COLOURS[row["verdict"]]}
                ax.plot([a - b for a, b in pairs], [y - 0.25] * len(pairs), ".", ms=3, **style)
                style |= {"fmt": "o", "label": row["verdict"]}
                ax.errorbar(loss["margin"], y, xerr=loss["half_width"], capsize=3, **style)
        for ax, title in ((left, "Loss on new tokens"), (right, "Whole validation loss")):
            ax.axvline(0, color="black", lw=0.8)
            ax.locator_params(axis="x", nbins=5)
            ax.set_yticks(range(len(rows)), [row["mode"] for row in ranked(rows)])
            ax.set(ylim=(len(rows) - 0.5, -0.6), title=title)
            ax.set(xlabel="minus sa's (bar: 95% interval; dots: seeds)")


def pages() -> dict[Path, str]:
    """Each page's text, with what stands between <!-- name --> and <!-- end --> made anew."""
    blocks = {
        "answers": answers(kept("answers")),
        "track_record": track_record(kept("answers")),
        "leaderboard": leaderboard(kept("leaderboard")),
    }

    def fill(block: re.Match[str]) -> str:
        if block[1] not in blocks:
            raise UserError(f"docs/results has nothing for the table {block[1]}")
        return f"<!-- {block[1]} -->\n{blocks[block[1]]}\n<!-- end -->"

    marked = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)
    paths = sorted([*DOCS.glob("*.md"), *DOCS.parent.glob("README.md")])
    return {path: marked.sub(fill, path.read_text("utf-8")) for path in paths}


def main(argv: Sequence[str]) -> None:
    if argv:
        print(__doc__)
        return
    for path, text in pages().items():
        path.write_text(text, "utf-8")
    plot(kept("leaderboard"), DOCS / "img/leaderboard.png")


if __name__ == "__main__":
    cli.run(main)
