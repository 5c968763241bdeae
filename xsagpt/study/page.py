"""Comparisons for a person to read: a line each, and a table."""

import math
from collections.abc import Callable, Iterator
from statistics import fmean, geometric_mean
from typing import NamedTuple

from xsagpt.study.comparison import Comparison
from xsagpt.study.laws import Bounded
from xsagpt.study.results import COPYING, NEW_TOKENS, WHOLE, tokens_to_reach
from xsagpt.study.scaling import Series
from xsagpt.study.stats import Difference
from xsagpt.study.tuning import spelled
from xsagpt.system.console import table

Spell = Callable[[str], str]  # makes a user's text safe to show
Table = list[list[str]]  # its header, then its rows
LOSSES = {WHOLE: "validation loss", NEW_TOKENS: "loss on new tokens", COPYING: "loss from copying"}
EQUAL = {"seconds": "at equal time", "parameters": "at equal parameters"}
ANSWERS = {
    "better": "{} is better than {}",
    "worse": "{} is worse than {}",
    "depends": "Whether {} is better than {} depends",
    "can't tell": "These runs can't tell whether {} is better or worse than {}",
}


class Row(NamedTuple):
    measure: str
    baseline: str = ""
    arm: str = ""
    difference: Difference | str = ""


def count(number: float) -> str:
    """To three digits: 197K, 1.41B."""
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")):
        if number >= 0.9995 * size:
            return f"{number / size:.3g}{letter}"
    return f"{number:.0f}"


def under(condition: dict[str, str]) -> str:
    return f" at {spelled(condition)}" if condition else ""


def answer(c: Comparison) -> str:
    """One line."""
    against = c.baseline + under(c.condition)
    if c.withheld:
        return f"No verdict on {c.arm} against {against}: {c.withheld}."
    found, lean = c.losses[c.deciding], f" It leans {c.lean}." * bool(c.lean)
    return (
        f"{ANSWERS[c.verdict].format(c.arm, against)}: its {LOSSES[c.deciding]} differs by "
        f"{found} (95% interval, {found.seeds} seeds){f'; {c.reason}' * bool(c.reason)}.{lean}"
    )


def loss_row(c: Comparison, key: str, where: str = "") -> Row:
    ours, theirs = map(fmean, c.values(key))
    return Row(LOSSES[key] + where, f"{theirs:.4f}", f"{ours:.4f}", c.losses[key])


def loss_rows(c: Comparison, brief: bool) -> Iterator[Row]:
    """What decides comes first."""
    yield loss_row(c, c.deciding)
    for text in c.texts if c.texts[1:] and not brief else ():
        yield loss_row(text, c.deciding, f", on {text.dataset}")
    for name, (_, found) in c.costs.items():
        yield Row(f"{LOSSES[c.deciding]}, {EQUAL[name]}", difference=found)
    for key in c.losses:
        if key != c.deciding and not (brief and key == COPYING):
            yield loss_row(c, key)


def size_row(measure: str, ours: float | None, theirs: float | None) -> Iterator[Row]:
    if ours is not None and theirs:
        yield Row(measure, f"{theirs:,.0f}", f"{ours:,.0f}", f"{ours / theirs - 1:+.1%}")


def main_rows(c: Comparison, brief: bool) -> Iterator[Row]:
    yield from loss_rows(c, brief)
    for s in c.skills or ():
        sides = (s.baseline, s.baseline_steps), (s.arm, s.arm_steps)
        theirs, ours = (f"{right:.0%} after {steps:,} steps" for right, steps in sides)
        yield Row(f"skill: {s.name}", theirs, ours, f"lost by the {s.lost_by}" if s.lost_by else "")
    if c.skills == []:
        yield Row("skills", "not tested", "not tested")
    if c.step_times and (ratio := c.log_time_ratio):
        ours, theirs = (f"{1000 * geometric_mean(each):,.0f} ms" for each in c.step_times)
        # To first order, an error in the logarithm is a relative one.
        change = Difference(
            ratio.seeds, math.expm1(ratio.mean), ratio.half_width * math.exp(ratio.mean)
        )
        yield Row("time of a step", theirs, ours, f"{change:+.1%}")
    yield from size_row("non-embedding parameters", *(r.used.get("parameters") for r in c.pairs[0]))


def further_rows(c: Comparison) -> Iterator[Row]:
    ours, theirs = c.pairs[0]
    yield from size_row("all parameters", ours.parameters(), theirs.parameters())
    yield from size_row("decoding state, bytes", *(r.decoding_state_bytes for r in c.pairs[0]))
    yield from size_row("tokens to the baseline's loss", tokens_to_reach(c.pairs), theirs.tokens)
    variance = c.losses[c.deciding].variance
    if total := sum(variance.values()):
        shares = [f"{source} {part / total:.0%}" for source, part in variance.items() if part]
        yield Row("sources of the first row's variance", difference=", ".join(shares))
    for text in c.texts:
        where = f", on {text.dataset}" if c.texts[1:] else ""
        if tuned := text.tuned:
            yield Row(f"tuned to{where}", spelled(tuned["baseline"]), spelled(tuned["arm"]))
        for name, (mean, found) in text.measured.items():
            yield Row(name + where, f"{mean:.4f}", f"{mean + found.mean:.4f}", found)


def rows_of(comparisons: list[Comparison], brief: bool) -> Table:
    """With several comparisons, each one's first row has its name and its verdict."""
    first, several, lines = comparisons[0], len(comparisons) > 1, []
    for c in (c for c in comparisons if c.pairs):
        for i, row in enumerate([*main_rows(c, brief), *([] if brief else further_rows(c))]):
            named = ["", ""] if i else [c.name, c.verdict or "no verdict"]
            lines.append([*named * several, *map(format, row)])
    header = ["measure", first.baseline, "the arm" if several else first.arm, "difference"]
    return [["arm", "verdict"] * several + header, *lines]


def shown(rows: Table, spell: Spell) -> str:
    header, *body = [[spell(cell) for cell in row] for row in rows]
    return table(header, body) if body else ""


def short(comparisons: list[Comparison], spell: Spell = str) -> list[str]:
    """The paragraphs that a command prints."""
    answers = [spell(answer(c)) for c in comparisons]
    return [*answers, shown(rows_of(comparisons, brief=True), spell)]


def bounded(share: Bounded) -> str:
    low, high = ("?" if end is None else f"{end:.0%}" for end in (share.low, share.high))
    return f"{share.value:.0%} ({low} to {high})"


def scale(series: Series) -> str:
    c, grows = series.comparisons[0], series.grows
    sizes = [count(each.pairs[0][1].used[grows]) for each in series.comparisons]
    over = f"Over {len(sizes)} sizes{under(series.condition)}, {sizes[0]} to {sizes[-1]} {grows}"
    if series.withheld:
        return f"{over}, no law is fitted to {c.arm}, because {series.withheld}."
    said = f"{over}, {c.arm}'s loss minus {c.baseline}'s changes by {series.trend} a doubling."
    if series.unmatched:
        return f"{said} No speed-up is given, because {series.unmatched}."
    needs = [f"{bounded(share)} of the {name}" for name, share in series.shares.items()]
    return f"{said} At the lowest loss that both reach, {c.arm} takes {', '.join(needs)}."
