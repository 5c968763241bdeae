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

from scripts.known_answers import SAME, mark, score
from xsagpt.study import plots
from xsagpt.study.results import NEW_TOKENS, WHOLE
from xsagpt.study.stats import Difference
from xsagpt.system import cli
from xsagpt.system.console import UserError, table
from xsagpt.verdict.glance import NAMES
from xsagpt.verdict.options import RECIPES

DOCS = Path(__file__).resolve().parent.parent / "docs"
COLOURS = {"better": "C0", "can't tell": "grey", "depends": "C2", "worse": "C1"}
Row = dict[str, Any]  # one verdict, as known_answers.py keeps it


def kept(name: str) -> list[Row]:
    return list(json.loads((DOCS / f"results/{name}.json").read_bytes()))


def cell(row: Row, recipe: str) -> str:
    """The deciding difference on one recipe, in bold if it has a verdict."""
    if not (own := row["recipes"].get(recipe)):
        return "not asked"
    loss = own[WHOLE if own["decided_by"] == WHOLE else NEW_TOKENS]
    why = {WHOLE: ", whole loss", "skills": ", lost a skill"}.get(own["decided_by"], "")
    why += ", depends" * (own["verdict"] == "depends")
    said = f"{Difference(2, loss['margin'], loss['half_width']):+.3f}"
    said = said if own["verdict"] == "can't tell" else f"**{said}**"
    return f"{said} ({own['seeds']}{why})"


def word(row: Row) -> str:
    return f"leans {row['lean']}" if row["lean"] else row["verdict"]


def answers(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        scored = mark(row["known"], row["verdict"])
        return [row["change"], row["known"], word(row), scored, *(cell(row, r) for r in RECIPES)]

    return table(["change", "known", "verdict", "score", *RECIPES], map(cells, rows))


def scores(rows: list[Row]) -> str:
    def right(some: list[Row]) -> str:
        return f"{score(some)['right']} of {len(some)}"

    def cells(name: str, some: list[Row]) -> list[Any]:
        kinds = [right([r for r in some if r["known"] == k]) for k in ("better", "worse", SAME)]
        always = right([row | {"verdict": "better"} for row in some])
        return [name, right(some), *kinds, score(some)["opposite"], always]

    header = ["known answers", "right", "gains", "harms", SAME, "opposite", 'always "better"']
    groups = {"in view when the protocol was chosen": False, "run once, afterwards": True}
    body = [cells(name, [r for r in rows if r["unseen"] == groups[name]]) for name in groups]
    leans = score(rows)["leans"]
    said = f"Of the {leans['cases']} misses that leaned, {leans['right']} leaned the right way."
    return f"{table(header, body)}\n\n{said}"


def ranked(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: row["recipes"]["plain"][NEW_TOKENS]["margin"])


def leaderboard(rows: list[Row]) -> str:
    def cells(row: Row) -> list[str]:
        own = row["recipes"]["strong"]
        sizes = own["non_embedding_parameters"], own["decoding_state_bytes"]
        shares = [f"{ours / theirs:.0%}" for ours, theirs in sizes]
        return [row["mode"], word(row), *(cell(row, recipe) for recipe in RECIPES), *shares]

    header = ["idea", "verdict", *RECIPES, "parameters", "decoding state"]
    return table(header, map(cells, ranked(rows)))


def plot(rows: list[Row], path: Path) -> None:
    with plots.panels(path, 2, inches=(4.6, 1.2 + 0.22 * len(rows))) as axes:
        for ax, recipe in zip(axes, RECIPES, strict=True):
            for y, row in enumerate(ranked(rows)):
                own = row["recipes"][recipe]
                loss, style = own[NEW_TOKENS], {"color": COLOURS[own["verdict"]], "capsize": 3}
                style |= {"fmt": "o", "label": own["verdict"]}
                ax.errorbar(loss["margin"], y, xerr=loss["half_width"], **style)
            ax.axvline(0, color="black", lw=0.8)
            ax.locator_params(axis="x", nbins=5)
            ax.set_yticks(range(len(rows)), [row["mode"] for row in ranked(rows)])
            ax.set(ylim=(len(rows) - 0.5, -0.6), title=f"Against {NAMES[recipe]}")
            ax.set(xlabel="change in the loss on new tokens (95% interval)")


def pages() -> dict[Path, str]:
    """Each page's text, with what stands between <!-- name --> and <!-- end --> made anew."""
    blocks = {
        "in_view": answers([row for row in kept("answers") if not row["unseen"]]),
        "unseen": answers([row for row in kept("answers") if row["unseen"]]),
        "track_record": scores(kept("answers")),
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
