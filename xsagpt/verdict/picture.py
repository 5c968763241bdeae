"""A finding as one plot: loss, skills and cost."""

from pathlib import Path
from typing import Any

from xsagpt import plots
from xsagpt.verdict.finding import Finding
from xsagpt.verdict.words import EQUAL, parts, text_of

BASELINE, ARM = plots.colour(0), plots.colour(1)


def rows(ax: Any, labels: list[str]) -> None:
    ax.set_yticks(range(len(labels)), [plots.fitted(label, 20) for label in labels])
    ax.set(ylim=(len(labels) - 0.5, -0.5))
    ax.locator_params(axis="x", nbins=4)


def loss(ax: Any, f: Finding) -> None:
    """What decides, then its figure for each text and cost, and last the other measures."""
    first, *others = parts(f)
    found = [first]
    for c in f.deciding.texts:
        each = [a.final - b.final for a, b in c.pairs]
        ax.plot(each, [len(found) - 0.25] * len(each), ".", color=ARM, ms=4)
        found.append((f"on {text_of(c)}", c.overall or c.difference))
    found += [(f"at {EQUAL[name]}", cost) for name, cost in f.costs.items()]
    if others:
        ax.axhline(len(found) - 0.5, color="grey", lw=0.8, ls=":")
    found += others
    for y, (_, each) in enumerate(found):
        colour = ARM if y else "black"
        ax.errorbar(each.mean, y, xerr=each.half_width or 0, color=colour, fmt="o", capsize=3)
    ax.axvline(0, color="black", lw=0.8)
    rows(ax, [name for name, _ in found])
    ax.set(xlabel="loss minus the baseline's\n(bar: 95% interval; dots: seeds)")
    ax.set(title=f"Verdict: {f.verdict}")


def paired_bars(ax: Any, f: Finding, values: dict[str, tuple[float, float]]) -> None:
    """By name, the baseline's value and the arm's."""
    sides = (f.texts[0].baseline, BASELINE, -0.2), (f.texts[0].arm, ARM, 0.2)
    for side, (name, colour, offset) in enumerate(sides):
        places = [y + offset for y in range(len(values))]
        lengths = [pair[side] for pair in values.values()]
        bars = ax.barh(places, lengths, 0.38, color=colour, label=name)
        ax.bar_label(bars, fmt="%.0f", padding=2, fontsize="small")
    ax.margins(x=0.18)
    rows(ax, list(values) or [""])


def draw(f: Finding, path: Path) -> None:
    ours, theirs = f.pairs[0]
    ratios = {"time of a step": f.costs["seconds"].ratio} if f.costs else {}
    ratios["parameters"] = ours.used["parameters"] / theirs.used["parameters"]
    if ours.decoding_state_bytes is not None and theirs.decoding_state_bytes:
        ratios["decoding state"] = ours.decoding_state_bytes / theirs.decoding_state_bytes
    with plots.panels(path, 3, also_pdf=True) as (left, middle, right):
        loss(left, f)
        paired_bars(middle, f, {s.name: (100 * s.baseline, 100 * s.arm) for s in f.skills})
        middle.set(title="Skills", xlabel="% of answers right")
        paired_bars(right, f, {name: (100, 100 * ratio) for name, ratio in ratios.items()})
        right.set(title="Cost", xlabel="% of the baseline's")
