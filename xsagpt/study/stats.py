"""Paired differences, their t interval, and the correction for several comparisons."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np
from scipy import special

ALPHA = 0.05


@dataclass
class Difference:
    """Arm minus baseline. With one seed, all but `seeds` and `mean` is None."""

    seeds: int
    mean: float
    half_width: float | None = None  # of the 95% t interval
    p: float | None = None  # two-sided, for this comparison alone
    paired_sd: float | None = None
    unpaired_sd: float | None = None  # of the difference between runs of different seeds

    def __format__(self, spec: str) -> str:
        """f"{d:+.3f}" is "+0.012 ± 0.006"."""
        width = f" ± {self.half_width:{spec.lstrip('+')}}" if self.seeds > 1 else ""
        return f"{self.mean:{spec}}{width}"


def t_quantile(freedom: float, p: float = ALPHA) -> float:
    """How many standard errors from 0 a mean must lie to have this two-sided p-value."""
    return -float(special.stdtrit(freedom, p / 2))


def p_value(freedom: float, t: float) -> float:
    return 2 * float(special.stdtr(freedom, -abs(t)))


def difference(arm: Sequence[float], baseline: Sequence[float]) -> Difference:
    each = [a - b for a, b in zip(arm, baseline, strict=True)]
    n, mean = len(each), fmean(each)
    if n < 2:
        return Difference(n, mean)
    spread = stdev(each)
    error = spread / math.sqrt(n)
    p = p_value(n - 1, mean / error) if error else float(mean == 0)
    unpaired = math.hypot(stdev(arm), stdev(baseline))
    return Difference(n, mean, t_quantile(n - 1) * error, p, spread, unpaired)


def holm(ps: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false verdict among them is at most ALPHA."""
    adjusted, floor = [1.0] * len(ps), 0.0
    for rank, i in enumerate(np.argsort(ps)):
        adjusted[i] = floor = max(floor, min(1.0, (len(ps) - rank) * ps[i]))
    return adjusted
