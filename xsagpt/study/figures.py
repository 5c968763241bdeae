"""The plots of a report, each as a PNG and a PDF. A bar is a 95% interval."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from xsagpt import plots
from xsagpt.study import stats
from xsagpt.study.comparison import Comparison
from xsagpt.study.results import Run, mean_curve
from xsagpt.study.scaling import Series
from xsagpt.study.sentences import count
from xsagpt.study.tuning import spelled

Colours = dict[str, str]  # by arm
AXIS_LABELS = {
    "parameters": "non-embedding parameters",
    "tokens": "tokens",
    "flops": "training FLOPs",
    "seconds": "seconds of training",
}


def curves(ax: Any, arms: dict[str, list[Run]], colours: Colours, timed: bool) -> None:
    for name, runs in arms.items():
        tokens, losses = mean_curve(runs)
        skip = int(len(tokens) > 2 and tokens[0] == 0)  # the untrained loss would flatten the rest
        x = tokens * fmean(run.token_seconds for run in runs) / 60 if timed else tokens / 1e6
        x, losses = x[skip:], losses[:, skip:]
        ax.plot(x, losses.mean(0), color=colours[name], label=name)
        ax.fill_between(x, losses.min(0), losses.max(0), color=colours[name], alpha=0.15, lw=0)
    ax.set(xlabel="minutes of training" if timed else "million tokens")
    ax.set(ylabel="validation loss (band: all seeds)")


def against_zero(ax: Any, baseline: str, xlabel: str) -> None:
    ax.axhline(0, color="black", lw=0.8)
    ax.set(xlabel=xlabel, ylabel=f"loss minus {baseline}'s (95% interval)")


def gaps(ax: Any, group: list[Comparison], colours: Colours) -> None:
    """The curves are often scored on less text than the final loss, and their band allows for the
    seeds alone. So it can end elsewhere than the verdict's interval, which is drawn beside it."""
    for i, c in enumerate(group):
        tokens, losses = mean_curve([run for pair in c.pairs for run in pair])
        skip = int(len(tokens) > 2 and tokens[0] == 0)
        x, losses = tokens[skip:] / 1e6, losses[:, skip:]
        found = [stats.difference(at[0::2].tolist(), at[1::2].tolist()) for at in losses.T]
        ax.plot(x, [d.mean for d in found], color=colours[c.arm], label=c.arm)
        edges = [[d.mean + sign * (d.half_width or 0) for d in found] for sign in (-1, 1)]
        ax.fill_between(x, *edges, color=colours[c.arm], alpha=0.15, lw=0)
        bars(ax, [x[-1] * (1.04 + 0.02 * i)], [c], color=colours[c.arm])
    run = group[0].pairs[0][1]
    legend = (
        f"band: {count(run.curve_tokens or run.settings['eval_tokens'])} tokens, seed noise\n"
        f"bar: {count(run.final_tokens)} tokens, all noise"
    )
    against_zero(ax, group[0].baseline, "million tokens of training")
    ax.set_title(legend, fontsize="small")


def bars(ax: Any, x: Any, line: list[Comparison], **style: Any) -> None:
    widths = [c.overall.half_width if c.overall else 0 for c in line]
    ax.errorbar(x, [c.difference.mean for c in line], widths, marker="o", capsize=3, **style)


def margins(ax: Any, comparisons: list[Comparison], axis: str, colours: Colours) -> None:
    values = list(dict.fromkeys(c.condition[axis] for c in comparisons))
    if all(value.replace(".", "").replace("e-", "").isdigit() for value in values):
        values.sort(key=float)
    lines = defaultdict(list)
    for c in sorted(comparisons, key=lambda c: values.index(c.condition[axis])):
        others = [f"{name}={value}" for name, value in c.condition.items() if name != axis]
        lines[", ".join([c.arm, *others])].append(c)
    for i, (name, line) in enumerate(lines.items()):
        x = [values.index(c.condition[axis]) + 0.04 * i for c in line]
        bars(ax, x, line, color=colours.setdefault(name, plots.colour(len(colours))), label=name)
    ax.set_xticks(range(len(values)), [plots.fitted(value, 16) for value in values])
    against_zero(ax, comparisons[0].baseline, axis)


def by_seed(ax: Any, c: Comparison, colours: Colours) -> None:
    each = [a.final - b.final for a, b in c.pairs]
    ax.plot(range(len(each)), each, "o", color=colours[c.arm], markerfacecolor="none")
    bars(ax, [len(each) + 0.5], [c], color=colours[c.arm], label=c.arm)
    ticks = [a.labels["seed"] for a, _ in c.pairs]
    ax.set_xticks([*range(len(each)), len(each) + 0.5], [*ticks, "mean"])
    against_zero(ax, c.baseline, "seed")
    scored = f"final loss, on {count(c.pairs[0][1].final_tokens)} tokens"
    ax.set_title(f"{scored}\nverdict: {c.short_verdict}", fontsize="small")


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
        used = np.exp(np.log(series.used(resource, side)).mean(0))
        losses = [fmean(run.final for run in size) for size in series.runs(side)]
        ax.plot(used, losses, "o", color=colours[name], label=name)
        if series.fits:
            x = np.linspace(series.x[0], series.x[-1], 50)
            along = np.exp(np.interp(x, series.x, np.log(used)))
            ax.plot(along, series.fits[side](x), color=colours[name], lw=1)
    size_axis(ax, series, resource)
    ax.set(xlabel=AXIS_LABELS[resource], ylabel="final validation loss")


def size_axis(ax: Any, series: Series, resource: str) -> None:
    sizes = np.exp(np.log(series.used(resource, 1)).mean(0))
    ticks = sizes[:: -(-len(sizes) // 6)]
    plots.doubling_axis(ax, ticks)
    ax.set_xticklabels([f"{n:.1e}" if resource == "flops" else count(n) for n in ticks])


def margin_by_size(ax: Any, series: Series, colours: Colours) -> None:
    c, sizes = series.comparisons[0], series.used(series.grows, 1)[0]
    bars(ax, sizes, series.comparisons, color=colours[c.arm], label=c.arm)
    size_axis(ax, series, series.grows)
    against_zero(ax, c.baseline, AXIS_LABELS[series.grows])
    ax.set_title("bars are not corrected for several comparisons; verdicts are", fontsize="small")


def colours_of(comparisons: list[Comparison]) -> Colours:
    arms = dict.fromkeys([comparisons[0].baseline, *(c.arm for c in comparisons)])
    return {name: plots.colour(i) for i, name in enumerate(arms)}


def draw(comparisons: list[Comparison], series: list[Series], folder: Path) -> list[str]:
    """Returns the names of the PNG files."""
    comparisons = [c for c in comparisons if c.pairs]
    if not comparisons:
        return []
    colours, groups, names = colours_of(comparisons), defaultdict(list), []
    for c in comparisons:
        groups[spelled(c.condition)].append(c)

    @contextmanager
    def figure(name: str, count: int, columns: int = 3) -> Iterator[Iterator[Any]]:
        names.append(f"{name}.png")
        with plots.panels(folder / names[-1], count, columns, also_pdf=True) as axes:
            yield iter(axes)

    with figure("curves", 3 * len(groups)) as axes:
        for title, group in groups.items():
            runs = {group[0].baseline: list({b: None for c in group for _, b in c.pairs})}
            runs |= {c.arm: [a for a, _ in c.pairs] for c in group}
            curves(next(axes), runs, colours, timed=False)
            curves(middle := next(axes), runs, colours, timed=True)
            gaps(next(axes), group, colours)
            middle.set(title=title)
    if swept := list(comparisons[0].condition):
        with figure("margins", len(swept)) as axes:
            for ax, axis in zip(axes, swept, strict=True):
                margins(ax, comparisons, axis, colours)
    if tuned := comparisons[0].tuned:
        with figure("tuning", len(groups) * len(tuned["arm"])) as axes:
            for title, group in groups.items():
                for name in tuned["arm"]:
                    trials(ax := next(axes), group, name, colours)
                    ax.set(title=title)
    if series := [each for each in series if not each.withheld]:
        against = [[each.grows, *each.resources[2:]] for each in series]  # FLOPs and seconds
        with figure("scaling", sum(map(len, against)) + len(series), columns=2) as axes:
            for each, resources in zip(series, against, strict=True):
                for resource in resources:
                    law(ax := next(axes), each, resource, colours)
                    ax.set(title=spelled(each.condition))
                margin_by_size(next(axes), each, colours)
    return names


def draw_verdict(c: Comparison, ladders: list[Series], path: Path) -> None:
    """The evidence for one verdict in one row: tuning, training or scale, and each seed."""
    colours, series = colours_of([c]), next(iter(ladders), None)
    with plots.panels(path, 3, also_pdf=True) as (left, middle, right):
        trials(left, [c], next(iter((c.tuned or {})["arm"])), colours)
        if series and not series.withheld:
            law(middle, series, "flops" if "flops" in series.resources else series.grows, colours)
            margin_by_size(right, series, colours)
        else:
            gaps(middle, [c], colours)
            by_seed(right, c, colours)
