"""Paired differences: an interval, a verdict, and how many seeds a verdict would take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np
from scipy import stats

ALPHA, POWER, MAX_SEEDS = 0.05, 0.8, 1000


@dataclass
class Difference:
    """Arm minus baseline. With one seed, all but `seeds` and `mean` is None."""

    seeds: int
    mean: float
    half_width: float | None = None  # of the 95% t interval
    p: float | None = None  # two-sided, for this comparison alone
    paired_sd: float | None = None
    unpaired_sd: float | None = None  # of the difference between runs of different seeds


def difference(arm: Sequence[float], baseline: Sequence[float]) -> Difference:
    each = [a - b for a, b in zip(arm, baseline, strict=True)]
    n, mean = len(each), fmean(each)
    if n < 2:
        return Difference(n, mean)
    spread = stdev(each)
    error = spread / math.sqrt(n)
    p = 2 * stats.t.sf(abs(mean) / error, n - 1) if error else float(mean == 0)
    half_width = stats.t.ppf(1 - ALPHA / 2, n - 1) * error
    unpaired = math.hypot(stdev(arm), stdev(baseline))
    return Difference(n, mean, float(half_width), float(p), spread, unpaired)


def holm(ps: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false verdict among them is at most ALPHA."""
    adjusted, floor = [1.0] * len(ps), 0.0
    for rank, i in enumerate(np.argsort(ps)):
        adjusted[i] = floor = max(floor, min(1.0, (len(ps) - rank) * ps[i]))
    return adjusted


def seeds_needed(d: Difference, comparisons: int, floor: float = 0.0) -> int | None:
    """For 80% power, if the true mean and spread are those seen. None beyond MAX_SEEDS.
    `floor` is the variance that no number of seeds takes away."""
    if not d.paired_sd:
        return None
    n = np.arange(d.seeds + 1, MAX_SEEDS + 1)
    critical = stats.t.ppf(1 - ALPHA / comparisons / 2, n - 1)
    signal = abs(d.mean) / np.sqrt(d.paired_sd**2 / n + floor)
    enough = n[stats.nct.sf(critical, n - 1, signal) >= POWER]
    return int(enough[0]) if len(enough) else None


def verdict(d: Difference, adjusted_p: float, comparisons: int, floor: float = 0.0) -> str:
    if d.p is None:
        return "can't tell: one seed gives no interval"
    if adjusted_p < ALPHA:
        return "better" if d.mean < 0 else "worse"
    if needed := seeds_needed(d, comparisons, floor):
        return f"can't tell: about {needed} seeds would settle it"
    if floor and seeds_needed(d, comparisons):
        return "can't tell: more seeds alone would not settle it, given the rest of the error"
    return f"can't tell: even {MAX_SEEDS:,} seeds would not settle so small a difference"
