"""Redraw the docs' tables and plots of studies from the files in docs/results.

python scripts/draw_results.py
python scripts/draw_results.py out/leaderboard   # first keep this sweep's results in docs/results

A sweep needs eval/report.py before it is kept. modern_ablation also needs time_arms.py, and
multi30k_claims needs eval/bleu.py.
"""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # run by path: use this clone, not an installed copy
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from scripts import study_tables, translation_claims
from scripts.study_tables import Report, ranked
from xsagpt import cli, plots
from xsagpt.console import UserError
from xsagpt.files import read_json, write_json

DOCS = Path(__file__).resolve().parent.parent / "docs"
LEADERBOARDS = {"leaderboard": "the modern recipe", "leaderboard_paper": "the XSA paper's recipe"}
TRANSLATION = "multi30k_claims"
TABLES = {  # by the sweep's name
    "leaderboard": study_tables.leaderboard,
    "leaderboard_paper": study_tables.leaderboard,
    "ingredients": study_tables.ingredients,
    "modern_ablation": study_tables.ablation,
    "modern_ablation_adamw": study_tables.ablation,
    "modern_widths": study_tables.widths,
}


def checked_report(sweep: Path) -> Report:
    report = read_json(sweep / "report.json")
    if not report:
        raise UserError(f"{sweep} has no report.json. Run eval/report.py on it.")
    seeds = [set(c.get("by_seed", ())) for c in report["comparisons"]]
    for c, finished in zip(report["comparisons"], seeds, strict=True):
        if not finished or finished != set.union(*seeds):
            raise UserError(f"{sweep}: some seeds of {c['arm']} have not finished")
        if not c["overall"] and sweep.name != "modern_widths":
            raise UserError(f"{sweep}: one seed gives no interval")
    if sweep.name == "modern_ablation":
        if not (times := read_json(sweep / "step_times.json")):
            raise UserError(f"{sweep} has no step_times.json. Run scripts/time_arms.py on it.")
        report["step_seconds"] = times["seconds"]
    return report


def keep(sweep: Path) -> None:
    if sweep.name == TRANSLATION:
        results: Report = {"format": 1, "arms": translation_claims.collect(sweep)}
    elif sweep.name in TABLES:
        results = checked_report(sweep)
    else:
        raise UserError(f"{sweep}: the docs draw on {', '.join([*TABLES, TRANSLATION])}")
    write_json(DOCS / f"results/{sweep.name}.json", results)


def kept(names: Sequence[str]) -> dict[str, Report]:
    paths = [DOCS / f"results/{name}.json" for name in names]
    return {path.stem: read_json(path) for path in paths if path.exists()}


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
    tables = {name: TABLES[name](report) for name, report in kept(list(TABLES)).items()}
    for results in kept([TRANSLATION]).values():
        tables |= translation_claims.tables(results["arms"])

    def fill(block: re.Match[str]) -> str:
        if block[1] not in tables:
            raise UserError(f"docs/results has nothing for the table {block[1]}")
        return f"<!-- {block[1]} -->\n{tables[block[1]]}\n<!-- end -->"

    marked = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)
    paths = sorted(DOCS.glob("*.md"))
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
