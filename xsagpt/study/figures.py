"""The plots of a report. A band or a bar is a 95% t interval, unless its title says otherwise."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from xsagpt import plots
from xsagpt.study import stats
from xsagpt.study.comparison import Comparison
from xsagpt.study.results import Run, mean_curve


def curves(ax: Any, arms: dict[str, list[Run]], colours: dict[str, str], timed: bool) -> None:
    for name, runs in arms.items():
        tokens, losses = mean_curve(runs)
        skip = int(len(tokens) > 2 and tokens[0] == 0)  # the untrained loss would flatten the rest
        x = tokens * fmean(run.token_seconds for run in runs) / 60 if timed else tokens / 1e6
        x, losses = x[skip:], losses[:, skip:]
        ax.plot(x, losses.mean(0), color=colours[name], label=name)
        ax.fill_between(x, losses.min(0), losses.max(0), color=colours[name], alpha=0.15, lw=0)
    ax.set(xlabel="minutes of training" if timed else "million tokens")
    ax.set(ylabel="validation loss (band: all seeds)")


def gap(ax: Any, c: Comparison, colour: str) -> None:
    tokens, losses = mean_curve([run for pair in c.pairs for run in pair])
    found = [stats.difference(at[0::2].tolist(), at[1::2].tolist()) for at in losses.T]
    ax.plot(tokens / 1e6, [d.mean for d in found], color=colour, label=c.arm)
    edges = [[d.mean + sign * (d.half_width or 0) for d in found] for sign in (-1, 1)]
    ax.fill_between(tokens / 1e6, *edges, color=colour, alpha=0.15, lw=0)


def margins(ax: Any, comparisons: list[Comparison], axis: str) -> None:
    values = list(dict.fromkeys(c.condition[axis] for c in comparisons))
    if all(value.replace(".", "").replace("e-", "").isdigit() for value in values):
        values.sort(key=float)
    lines = defaultdict(list)
    for c in sorted(comparisons, key=lambda c: values.index(c.condition[axis])):
        others = [f"{name}={value}" for name, value in c.condition.items() if name != axis]
        lines[", ".join([c.arm, *others])].append(c)
    for i, (name, line) in enumerate(lines.items()):
        x = [values.index(c.condition[axis]) + 0.04 * i for c in line]
        y, error = [c.difference.mean for c in line], [c.difference.half_width or 0 for c in line]
        ax.errorbar(x, y, error, marker="o", capsize=3, color=f"C{i + 1}", label=name)
    ax.set_xticks(range(len(values)), [plots.fitted(value, 16) for value in values])
    ax.set(xlabel=axis)


def draw(comparisons: list[Comparison], baseline: str, folder: Path) -> list[str]:
    """Returns the names of the files written."""
    comparisons = [c for c in comparisons if c.pairs]
    if not comparisons:
        return []
    arms = dict.fromkeys([baseline, *(c.arm for c in comparisons)])
    colours, groups = {name: f"C{i}" for i, name in enumerate(arms)}, defaultdict(list)
    for c in comparisons:
        groups[", ".join(f"{axis}={value}" for axis, value in c.condition.items())].append(c)
    label = f"loss minus {baseline}'s (95% interval)"
    with plots.panels(folder / "curves.png", 3 * len(groups)) as axes:
        for i, (title, group) in enumerate(groups.items()):
            runs = {baseline: list({b: None for c in group for _, b in c.pairs})}
            runs |= {c.arm: [a for a, _ in c.pairs] for c in group}
            for timed in (False, True):
                curves(axes[3 * i + timed], runs, colours, timed)
            for c in group:
                gap(axes[3 * i + 2], c, colours[c.arm])
            axes[3 * i + 1].set(title=title)
            axes[3 * i + 2].axhline(0, color="black", lw=0.8)
            axes[3 * i + 2].set(xlabel="million tokens", ylabel=label)
    if not (swept := list(comparisons[0].condition)):
        return ["curves.png"]
    with plots.panels(folder / "margins.png", len(swept)) as axes:
        for ax, axis in zip(axes, swept, strict=True):
            margins(ax, comparisons, axis)
            ax.axhline(0, color="black", lw=0.8)
            ax.set(ylabel=f"final {label}")
    return ["curves.png", "margins.png"]
