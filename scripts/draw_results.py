"""Redraw the docs' tables and plots of studies from the files in docs/results.

python scripts/draw_results.py
python scripts/draw_results.py out/leaderboard   # first keep this sweep's results in docs/results

A sweep needs eval/report.py before it is kept. modern_ablation also needs time_arms.py,
laptop_long needs eval/similarity.py, and multi30k_claims needs eval/bleu.py.
"""

import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

if not __package__:  # run by path: use this clone, not an installed copy
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from scripts import long_study, study_plots, study_tables, translation_claims
from scripts.study_tables import RECIPES, Comparison, Report
from xsagpt import cli
from xsagpt.console import UserError
from xsagpt.files import read_json, write_json
from xsagpt.study.comparison import compare
from xsagpt.study.results import read_runs

DOCS = Path(__file__).resolve().parent.parent / "docs"
TRANSLATION = "multi30k_claims"
ABLATIONS = ["laptop_lr", "laptop_muon_lr", "laptop_lengths", "laptop_sinks"]  # in one plot
TABLES: dict[str, dict[str, Callable[[Report], str]]] = {  # by the sweep's name, then the table's
    "leaderboard": {"leaderboard": study_tables.leaderboard, "stacks": study_tables.stacks},
    "leaderboard_paper": {"leaderboard_paper": study_tables.leaderboard},
    "ingredients": {"ingredients": study_tables.margins},
    "laptop_lr": {"rates": study_tables.margins},
    "laptop_muon_lr": {"muon": study_tables.margins},
    # The rows that are left out are runs of laptop_lr too.
    "laptop_lengths": {"lengths": partial(study_tables.margins_and_change, shown_elsewhere="256")},
    "laptop_sinks": {"sinks": partial(study_tables.margins_and_change, shown_elsewhere="0")},
    "laptop_long": {"long": long_study.margin, "long_similarity": long_study.similarity},
    "ladder_laptop": {"ladder": study_tables.ladder, "ladder_laws": study_tables.ladder_laws},
    "modern_ablation": {"modern_ablation": study_tables.ablation},
    "modern_ablation_adamw": {"modern_ablation_adamw": study_tables.ablation},
    "modern_widths": {"modern_widths": study_tables.widths},
}
PLOTS = {
    "ingredients": study_plots.ingredients,
    "ladder_laptop": study_plots.ladder,
    "laptop_long": long_study.plot,
}


def stacks(sweep: Path) -> list[Comparison]:
    """Each arm xsa+NAME against NAME. The report compares every arm with sa alone."""
    runs, found = read_runs(sweep), []
    for arm in dict.fromkeys(run.labels["attn_mode"] for run in runs):
        if (base := arm.removeprefix("xsa+")) != arm:
            both = [run for run in runs if run.labels["attn_mode"] in (arm, base)]
            (comparison,) = compare(both, "attn_mode", base)
            if comparison.withheld:
                raise UserError(f"{sweep}: {arm} against {base}: {comparison.withheld}")
            found.append(comparison.summary() | {"baseline": base})
    return found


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
    fitted = [series for series in report["scaling"] if series["trend"]]
    if sweep.name == "ladder_laptop" and (not fitted or fitted != report["scaling"]):
        raise UserError(f"{sweep}: some arm has no trend over three sizes. See its report.md.")
    if sweep.name == "leaderboard":
        report["stacks"] = stacks(sweep)
    if sweep.name == "laptop_long":
        report |= long_study.collect(sweep)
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


def plot() -> None:
    if reports := kept(list(RECIPES)):
        study_plots.leaderboards(reports, DOCS / "img/leaderboard.png")
    if reports := kept(ABLATIONS):
        study_plots.ablations(reports, DOCS / "img/ablations.png")
    for name, report in kept(list(PLOTS)).items():
        PLOTS[name](report, DOCS / f"img/{name}.png")


def pages() -> dict[Path, str]:
    """Each page's text, with what stands between <!-- name --> and <!-- end --> made anew."""
    tables = {
        name: draw(report)
        for sweep, report in kept(list(TABLES)).items()
        for name, draw in TABLES[sweep].items()
    }
    tables["headline"] = study_tables.headline(kept(list(RECIPES)))
    for results in kept([TRANSLATION]).values():
        tables |= translation_claims.tables(results["arms"])

    def fill(block: re.Match[str]) -> str:
        if block[1] not in tables:
            raise UserError(f"docs/results has nothing for the table {block[1]}")
        return f"<!-- {block[1]} -->\n{tables[block[1]]}\n<!-- end -->"

    marked = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)
    paths = sorted([*DOCS.glob("*.md"), *DOCS.parent.glob("README.md")])
    return {path: marked.sub(fill, path.read_text("utf-8")) for path in paths}


def main(argv: Sequence[str]) -> None:
    if {"-h", "--help"} & set(argv):
        print(__doc__)
        return
    for sweep in argv:
        keep(Path(sweep))
    for path, text in pages().items():
        path.write_text(text, "utf-8")
    plot()


if __name__ == "__main__":
    cli.run(main)
