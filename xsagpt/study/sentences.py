"""A report's findings in words."""

from xsagpt.study.comparison import Comparison
from xsagpt.study.laws import Bounded
from xsagpt.study.scaling import Series
from xsagpt.study.stats import ALPHA
from xsagpt.study.tuning import spelled


def count(number: float) -> str:
    """To three digits: 197K, 1.41B."""
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")):
        if number >= 0.9995 * size:
            return f"{number / size:.3g}{letter}"
    return f"{number:.0f}"


def under(condition: dict[str, str]) -> str:
    return f" at {spelled(condition)}" if condition else ""


def is_slower(c: Comparison) -> bool:
    return bool(c.time_interval and c.time_interval[0] > 1)


def verdict(c: Comparison) -> str:
    """Better, worse or can't tell, and by how much."""
    where, reason = under(c.condition), c.verdict.removeprefix("can't tell: ")
    if c.withheld or not c.overall:
        return f"There is no verdict on {c.arm} against {c.baseline}{where}, because {reason}."
    mean, width = c.overall.mean, c.overall.half_width
    digits = 4 if width >= 1e-4 else 7
    how = f"± {width:.{digits}f} (a 95% interval, from {len(c.pairs)} seeds of each)"
    if c.verdict not in ("better", "worse"):
        why = f"It would be called {reason}" if c.overall.p < ALPHA else reason.capitalize()
        return (
            f"These runs can't tell whether {c.arm} is better or worse than {c.baseline}{where}: "
            f"its validation loss differs by {mean:+.{digits}f} {how}. {why}."
        )
    but = " per step, but slower" if c.verdict == "better" and is_slower(c) else ""
    return (
        f"The verdict{where} is that {c.arm} is {c.verdict} than {c.baseline}{but}: its validation "
        f"loss is {'lower' if mean < 0 else 'higher'} by {abs(mean):.{digits}f} {how}."
    )


def ran_apart(c: Comparison) -> bool:
    """A sweep alternates between the arms. A baseline that is reused had ended before."""
    ours, theirs = (
        [(run.folder / "metrics.jsonl").stat().st_mtime for run in side]
        for side in zip(*c.pairs, strict=True)
    )
    return min(ours) > max(theirs) or min(theirs) > max(ours)


def cost(c: Comparison) -> str:
    ours, theirs = (run.used["parameters"] for run in c.pairs[0])
    interval = " ({:.2f} to {:.2f})".format(*c.time_interval) if c.time_interval else ""
    size = f"{abs(ours / theirs - 1):.1%} {'more' if ours > theirs else 'fewer'}"
    said = (
        f"With {c.arm}, a training step takes {c.time_ratio:.2f} times as long{interval}, and the "
        f"network has {'the same number of' if ours == theirs else size} non-embedding parameters."
    )
    if ran_apart(c):
        said += (
            " The two were trained at different times, so their speeds compare only if the machine"
            " was equally busy."
        )
    return said


def tuned(c: Comparison) -> str:
    ours, theirs = (spelled((run.tuning or {})["best"]) for run in c.pairs[0])
    opening = "Each was tuned beforehand, on separate seeds"
    if ours == theirs:
        return f"{opening}, and both were best at {ours}."
    return f"{opening}: {c.arm} was best at {ours}, and {c.baseline} at {theirs}."


def trained_on(texts: list[Comparison], recipe: str) -> str:
    runs = [c.pairs[0][1] for c in texts]
    parameters, tokens = (count(runs[0].used[name]) for name in ("parameters", "tokens"))
    data = [
        run.settings["dataset"] + (f" ({run.passes} passes over it)" if run.passes > 1 else "")
        for run in runs
    ]
    return (
        f"The baseline has {parameters} non-embedding parameters, and was trained with {recipe} on "
        f"{tokens} tokens of {' or of '.join(data)}."
    )


def with_bounds(b: Bounded, shape: str) -> str:
    if b.low is not None and b.high is not None:
        return f"{b.value:{shape}} ({b.low:{shape}} to {b.high:{shape}})"
    if b.low is not None:
        return f"{b.value:{shape}} (at least {b.low:{shape}})"
    if b.high is not None:
        return f"{b.value:{shape}} (at most {b.high:{shape}})"
    return f"{b.value:{shape}} (unbounded by these sizes)"


def speed_up(share: Bounded) -> Bounded:
    return Bounded(1 / share.value, share.high and 1 / share.high, share.low and 1 / share.low)


def margin(series: Series) -> str:
    """The trend. An arm is called ahead or behind only at a size where its verdict says so."""
    assert series.trend
    first, last = (series.comparisons[i].verdict for i in (0, -1))
    arm = series.comparisons[0].arm
    slope, width = series.trend.mean, series.trend.half_width
    if abs(slope) <= width:
        finding = "these runs can't tell whether the margin grows or shrinks"
    elif {first, last} == {"better", "worse"}:
        finding = f"the margin changes sign, to a {'gain' if last == 'better' else 'loss'}"
    elif last == "better":
        finding = f"the margin {'grows' if slope < 0 else 'shrinks'}"
    elif last == "worse":
        finding = f"the deficit {'grows' if slope > 0 else 'shrinks'}"
    elif slope < 0:
        finding = f"the size works in {arm}'s favour"
    else:
        finding = f"the size works against {arm}"
    return f"{finding}: the difference changes by {slope:+.4f} ± {width:.4f} for each doubling"


def worth(series: Series) -> str:
    """By the clock, which is what a variant costs."""
    c, clock, work = series.comparisons[-1], series.shares["seconds"], series.shares.get("flops")
    if clock.high is not None and clock.high < 1:
        return f"So {c.arm} gets to that loss sooner than {c.baseline}."
    if clock.low is not None and clock.low > 1:
        gains = c.verdict == "better" or bool(work and work.high is not None and work.high < 1)
        return f"So {c.arm} is {'better per step, but ' * gains}slower by the clock."
    return "So these runs can't tell which arm gets to that loss sooner."


def scale(series: Series) -> str:
    c, grows = series.comparisons[0], series.grows
    sizes = [each.pairs[0][1].used[grows] for each in series.comparisons]
    unit = "non-embedding parameters" if grows == "parameters" else grows
    over = f"Over {len(sizes)} sizes{under(series.condition)}, {count(sizes[0])} to "
    over += f"{count(sizes[-1])} {unit}"
    if series.withheld:
        return f"{over}, no law is fitted to {c.arm}, because {series.withheld}."
    said = f"{over}, for {c.arm} against {c.baseline}, {margin(series)}."
    if series.unmatched:
        return f"{said} No speed-up is given, because {series.unmatched}."
    shares = [
        f"{with_bounds(series.shares[name], '.0%')} of the {name}"
        for name in ("parameters", "tokens")
        if name in series.shares
    ]
    together = series.varies("parameters") and series.varies("tokens")
    needs = " and ".join(shares) + " together" if together else " or ".join(shares)
    speed = f"{with_bounds(speed_up(series.shares['seconds']), '.2f')} by the clock"
    if "flops" in series.shares:
        speed = f"{with_bounds(speed_up(series.shares['flops']), '.2f')} in FLOPs, and {speed}"
    elif "flops" not in series.resources:
        speed += "; the FLOPs of one arm or both are not known"
    return (
        f"{said} At the lowest loss that both arms reach, {c.arm} matches {c.baseline} with "
        f"{needs}. Its speed-up is {speed}. {worth(series)}"
    )
