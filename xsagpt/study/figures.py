"""The plots of a report, each as a PNG and a PDF. A bar is a 95% interval."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from xsagpt.study import page, plots, stats
from xsagpt.study.comparison import Comparison, by_place
from xsagpt.study.results import Run, mean_curve
from xsagpt.study.scaling import Series
from xsagpt.study.tuning import spelled

Colours = dict[str, str]  # by arm
AXIS_LABELS = {
    "parameters": "non-embedding parameters",
    "tokens": "tokens",
    "flops": "training FLOPs",
    "seconds": "seconds of training",
}


def differences(path: Path, comparisons: list[Comparison], colours: Colours) -> None:
    """Each comparison's deciding row of the table; or all the losses of a single one."""
    first = comparisons[0]
    if len(comparisons) == 1:
        rows = [(row.measure, row.difference, first) for row in page.loss_rows(first, brief=False)]
        title = f"{first.name}: {first.verdict or 'no verdict'}"
    else:
        labels = [f"{c.name}: {c.verdict or 'no verdict'}" for c in comparisons]
        rows = [
            (name, c.losses[c.deciding], c) for name, c in zip(labels, comparisons, strict=True)
        ]
        title = " or ".join(dict.fromkeys(page.LOSSES[c.deciding] for c in comparisons))
    with plots.panels(path, 1, also_pdf=True, inches=(5.0, 1.2 + 0.4 * len(rows))) as (ax,):
        for y, (_, found, c) in enumerate(rows):
            assert isinstance(found, stats.Difference)
            width = found.half_width if found.seeds > 1 else 0
            ax.errorbar(found.mean, y, xerr=width, color=colours[c.arm], fmt="o", capsize=3)
            if y == 0 or len(comparisons) > 1:
                each = np.subtract(*c.values(c.deciding))
                ax.plot(each, [y - 0.25] * len(each), ".", color=colours[c.arm], ms=4)
        ax.axvline(0, color="black", lw=0.8)
        ax.locator_params(axis="x", nbins=5)
        ax.set_yticks(range(len(rows)), [plots.fitted(name, 36) for name, _, _ in rows])
        ax.set(ylim=(len(rows) - 0.5, -0.6), title=title)
        ax.set(xlabel=f"minus {first.baseline}'s (bar: 95% interval; dots: seeds)")


def trained_curve(runs: list[Run]) -> tuple[np.ndarray, np.ndarray]:
    """In millions of tokens, and without the untrained loss, which would flatten the rest."""
    tokens, losses = mean_curve(runs)
    skip = int(len(tokens) > 2 and tokens[0] == 0)
    return tokens[skip:] / 1e6, losses[:, skip:]


def curves(ax: Any, group: list[Comparison], colours: Colours) -> None:
    arms = {group[0].baseline: list({b: None for c in group for _, b in c.pairs})}
    for name, runs in (arms | {c.arm: [a for a, _ in c.pairs] for c in group}).items():
        x, losses = trained_curve(runs)
        ax.plot(x, losses.mean(0), color=colours[name], label=name)
        ax.fill_between(x, losses.min(0), losses.max(0), color=colours[name], alpha=0.15, lw=0)
    ax.set(xlabel="million tokens", ylabel="validation loss (band: all seeds)")


def gaps(ax: Any, group: list[Comparison], colours: Colours) -> None:
    """The curves are often scored on less text than the final loss, so they can end elsewhere."""
    for c in (c for c in group if all(a.steps == b.steps for a, b in c.pairs)):
        x, losses = trained_curve([run for pair in c.pairs for run in pair])
        each = losses[0::2] - losses[1::2]  # (seeds, evaluations)
        ax.plot(x, each.mean(0), color=colours[c.arm], label=c.arm)
        ax.fill_between(x, each.min(0), each.max(0), color=colours[c.arm], alpha=0.15, lw=0)
    ax.axhline(0, color="black", lw=0.8)
    ax.set(xlabel="million tokens", ylabel=f"minus {group[0].baseline}'s (band: all seeds)")


def trials(ax: Any, group: list[Comparison], name: str, colours: Colours) -> None:
    """Against one tuned setting, with any others at their best."""
    arms = {group[0].baseline: group[0].pairs[0][1]} | {c.arm: c.pairs[0][0] for c in group}
    ticks, losses = set[float](), list[float | None]()
    for i, (arm, run) in enumerate(arms.items()):
        best, tried = (run.tuning or {})["best"], (run.tuning or {})["tried"]
        line = {
            t["values"][name]: t["loss"] for t in tried if t["values"] | {name: best[name]} == best
        }
        ax.plot(
            list(line), np.array(list(line.values()), float), "o-", color=colours[arm], label=arm
        )
        ax.plot(
            best[name], line[best[name]], "o", color=colours[arm], ms=13, markerfacecolor="none"
        )
        for value in (value for value, loss in line.items() if loss is None):
            top = ax.get_xaxis_transform()
            ax.plot(value, 0.97 - 0.05 * i, "x", color=colours[arm], transform=top)
        ticks |= line.keys()
        losses += line.values()
    if min(ticks) > 0:
        plots.doubling_axis(ax, sorted(ticks))
    marks = "ring: chosen" + "; x: diverged" * (None in losses)
    ax.set(xlabel=name, ylabel=f"loss in tuning ({marks})")


def law(ax: Any, series: Series, resource: str, colours: Colours) -> None:
    c = series.comparisons[0]
    for side, name in ((1, c.baseline), (0, c.arm)):
        used = series.used(side)[resource]
        sizes = [series.pairs(size) for size in series.comparisons]
        losses = [fmean(pair[side].final for pair in pairs) for pairs in sizes]
        ax.plot(used, losses, "o", color=colours[name], label=name)
        if series.fits:
            x = np.linspace(series.x[0], series.x[-1], 50)
            along = np.exp(np.interp(x, series.x, np.log(used)))
            ax.plot(along, series.fits[side](x), color=colours[name], lw=1)
    ticks = series.used(1)[resource][:: -(-len(series.comparisons) // 6)]
    plots.doubling_axis(ax, ticks.tolist())
    ax.set_xticklabels([f"{n:.1e}" if resource == "flops" else page.count(n) for n in ticks])
    ax.set(xlabel=AXIS_LABELS[resource], ylabel="final validation loss")
    ax.set(title=spelled(series.condition))


def draw(comparisons: list[Comparison], series: list[Series], folder: Path) -> list[str]:
    """Returns the names of the PNG files."""
    if not (comparisons := [c for c in comparisons if c.pairs]):
        return []
    arms = dict.fromkeys([comparisons[0].baseline, *(c.arm for c in comparisons)])
    colours = {name: plots.colour(i) for i, name in enumerate(arms)}
    groups, names = by_place(comparisons), ["verdict.png"]
    differences(folder / names[0], comparisons, colours)

    @contextmanager
    def figure(name: str, count: int) -> Iterator[Iterator[Any]]:
        names.append(f"{name}.png")
        with plots.panels(folder / names[-1], count, columns=2, also_pdf=True) as axes:
            yield iter(axes)

    with figure("curves", 2 * len(groups)) as axes:
        for title, group in groups.items():
            curves(ax := next(axes), group, colours)
            ax.set(title=title)
            gaps(next(axes), group, colours)
    if tuned := comparisons[0].tuned:
        with figure("tuning", len(groups) * len(tuned["arm"])) as axes:
            for title, group in groups.items():
                for name in tuned["arm"]:
                    trials(ax := next(axes), group, name, colours)
                    ax.set(title=title)
    fitted = [
        (each, resource)
        for each in series
        for resource in (each.grows, "flops", "seconds")
        if not each.withheld and resource in each.used(0).keys() & each.used(1).keys()
    ]
    if fitted:
        with figure("scaling", len(fitted)) as axes:
            for each, resource in fitted:
                law(next(axes), each, resource, colours)
    return names
