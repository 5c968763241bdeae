"""Redraw the docs' tables and plots of studies from the files in docs/results.

python scripts/draw_results.py
python scripts/draw_results.py out/leaderboard   # first keep this sweep's results in docs/results

A sweep needs eval/report.py before it is kept; multi30k_claims needs eval/bleu.py.
"""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

if not __package__:  # run by path: use this clone, not an installed copy
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from scripts import translation_claims
from xsagpt import cli, plots
from xsagpt.console import UserError, table
from xsagpt.files import read_json, write_json
from xsagpt.study.tables import interval

DOCS = Path(__file__).resolve().parent.parent / "docs"
LEADERBOARDS = {"leaderboard": "the modern recipe", "leaderboard_paper": "the XSA paper's recipe"}
TRANSLATION = "multi30k_claims"
Report = dict[str, Any]  # the content of a report.json


def keep(sweep: Path) -> None:
    if sweep.name == TRANSLATION:
        results: Report = {"format": 1, "arms": translation_claims.collect(sweep)}
    elif sweep.name in LEADERBOARDS:
        results = read_json(sweep / "report.json")
        if unfinished := [c["arm"] for c in results["comparisons"] if not c.get("overall")]:
            raise UserError(f"{sweep}: fewer than two seeds have finished of {unfinished[0]}")
    else:
        raise UserError(f"{sweep}: the docs draw on {', '.join([*LEADERBOARDS, TRANSLATION])}")
    write_json(DOCS / f"results/{sweep.name}.json", results)


def kept(names: Sequence[str]) -> dict[str, Report]:
    paths = [DOCS / f"results/{name}.json" for name in names]
    return {path.stem: read_json(path) for path in paths if path.exists()}


def ranked(report: Report) -> list[dict[str, Any]]:
    return sorted(report["comparisons"], key=lambda c: c["overall"]["mean"])


def leaderboard(report: Report) -> str:
    base, first = report["baseline"], report["comparisons"][0]
    rate = first["tuned"]["baseline"]["learning_rate"]
    rows = [[base, f"{rate:g}", f"{first['baseline_loss']:.3f}", "", "", ""]]
    for c in ranked(report):
        ours, theirs = c["parameters"]
        rate = c["tuned"]["arm"]["learning_rate"]
        found = [f"{c['loss']:.3f}", interval(c["overall"], 3), c["verdict"]]
        rows.append([c["arm"], f"{rate:g}", *found, f"{ours / theirs - 1:+.1%}"])
    header = ["arm", "best rate", "loss", f"minus {base}'s", "verdict", "parameters"]
    notes = [f"- {c['arm']}: {note}" for c in ranked(report) for note in c["notes"]]
    return "\n\n".join(filter(None, [table(header, rows), "\n".join(notes)]))


def plot(reports: dict[str, Report]) -> None:
    with plots.panels(DOCS / "img/leaderboard.png", len(reports)) as axes:
        for ax, (name, report) in zip(axes, reports.items(), strict=True):
            arms = ranked(report)[::-1]  # the best at the top
            for y, c in enumerate(arms):
                each_seed = [ours - theirs for ours, theirs in c["by_seed"].values()]
                ax.plot(each_seed, [y + 0.2] * len(each_seed), ".", color="grey")
                mean, half_width = c["overall"]["mean"], c["overall"]["half_width"]
                ax.errorbar(mean, y, xerr=half_width, color="C0", marker="o", capsize=3)
            ax.axvline(0, color="black", lw=0.8)
            ax.set_yticks(range(len(arms)), [c["arm"] for c in arms])
            ax.set(ylim=(-0.5, len(arms) - 0.4), title=f"Tuned, on {LEADERBOARDS[name]}")
            ax.set(xlabel=f"loss minus {report['baseline']}'s\n(bar: 95% interval; dots: seeds)")


def pages() -> dict[Path, str]:
    """Each page's text, with what stands between <!-- name --> and <!-- end --> made anew."""
    tables = {name: leaderboard(report) for name, report in kept(list(LEADERBOARDS)).items()}
    for results in kept([TRANSLATION]).values():
        tables |= translation_claims.tables(results["arms"])

    def fill(block: re.Match[str]) -> str:
        if block[1] not in tables:
            raise UserError(f"docs/results has nothing for the table {block[1]}")
        return f"<!-- {block[1]} -->\n{tables[block[1]]}\n<!-- end -->"

    marked = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)
    paths = [DOCS / "results.md", DOCS / "translation.md"]
    return {path: marked.sub(fill, path.read_text("utf-8")) for path in paths}


def main(argv: Sequence[str]) -> None:
    if {"-h", "--help"} & set(argv):
        print(__doc__)
        return
    for sweep in argv:
        keep(Path(sweep))
    for path, text in pages().items():
        path.write_text(text, "utf-8")
    if reports := kept(list(LEADERBOARDS)):
        plot(reports)


if __name__ == "__main__":
    cli.run(main)
