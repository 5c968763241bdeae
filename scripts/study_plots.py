"""The plots of the language-model studies, each from its report.json, for draw_results.py."""

from pathlib import Path
from typing import Any

from scripts.study_tables import RECIPES, Comparison, Report, along, axis_of, ranked, short_verdict
from xsagpt import plots
from xsagpt.study.figures import against_zero
from xsagpt.study.sentences import count

COLOURS = {"better": "C0", "can't tell": "grey", "worse": "C1"}


def differences(ax: Any, rows: list[tuple[str, Comparison]], baseline: str) -> None:
    """A labelled row for each comparison, from the top down, in the colour of its verdict."""
    for y, (_, c) in enumerate(rows):
        verdict = short_verdict(c)
        each_seed = [ours - theirs for ours, theirs in c["by_seed"].values()]
        ax.plot(each_seed, [y - 0.25] * len(each_seed), ".", color=COLOURS[verdict], ms=3)
        mean, width = c["overall"]["mean"], c["overall"]["half_width"]
        ax.errorbar(mean, y, xerr=width, color=COLOURS[verdict], fmt="o", capsize=3, label=verdict)
    ax.axvline(0, color="black", lw=0.8)
    ax.set_yticks(range(len(rows)), [label for label, _ in rows])
    ax.locator_params(axis="x", nbins=5)
    ax.set(ylim=(len(rows) - 0.5, -0.6))
    ax.set(xlabel=f"validation loss minus {baseline}'s\n(bar: 95% interval; dots: seeds)")


def leaderboards(reports: dict[str, Report], path: Path) -> None:
    with plots.panels(path, len(reports)) as axes:
        for ax, (name, report) in zip(axes, reports.items(), strict=True):
            differences(ax, [(c["arm"], c) for c in ranked(report)], report["baseline"])
            loss = report["comparisons"][0]["baseline_loss"]
            ax.set(title=f"Tuned, on {RECIPES[name]}\n({report['baseline']} ends at {loss:.2f})")


def ingredients(report: Report, path: Path) -> None:
    first, *later = report["comparisons"]
    rows = [(first["condition"]["recipe"], first)]
    rows += [(f"+ {c['condition']['recipe']}", c) for c in later]
    with plots.panels(path, 1) as (ax,):
        differences(ax, rows, report["baseline"])
        ax.set(title=f"{first['arm']}'s margin, as the recipe is built up")


def ablations(reports: dict[str, Report], path: Path) -> None:
    """Runs that several studies share keep the verdict of the first, where their figure stands."""
    first: dict[str, Comparison] = {}
    with plots.panels(path, len(reports), columns=2) as axes:
        for ax, (name, report) in zip(axes, reports.items(), strict=True):
            axis = axis_of(report)
            rows = [
                (c["condition"][axis], first.setdefault(str(c["by_seed"]), c))
                for c in report["comparisons"]
            ]
            differences(ax, rows, report["baseline"])
            ax.set(title=name, ylabel=axis)


def ladder(report: Report, path: Path) -> None:
    with plots.panels(path, 1) as (ax,):
        for i, series in enumerate(report["scaling"]):
            sizes = [size["parameters"] for size in series["sizes"]]
            found = [c["overall"] for c in along(report, series)]
            means, widths = ([each[key] for each in found] for key in ("mean", "half_width"))
            apart = [size * 1.04**i for size in sizes]  # so that one bar does not hide another
            ax.errorbar(apart, means, widths, marker="o", capsize=3, label=series["arm"])
        plots.doubling_axis(ax, sizes)
        ax.set_xticklabels([count(size) for size in sizes])
        against_zero(ax, report["baseline"], "non-embedding parameters")
