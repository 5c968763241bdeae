"""A difference with its interval, the t-test, and the correction for several comparisons."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean, stdev
from typing import Any

import numpy as np
from scipy import special

ALPHA = 0.05


@dataclass
class Difference:
    """Arm minus baseline. One seed gives no interval: its half-width is infinite."""

    seeds: int
    mean: float
    half_width: float = math.inf  # of the 95% interval
    p: float = 1.0  # two-sided, for this difference alone
    variance: dict[str, float] = field(default_factory=dict)  # of the mean, by its source

    def __format__(self, spec: str) -> str:
        """f"{d:+.3f}" is "+0.012 ± 0.006". By default, the digits suit the interval."""
        digits = 3 if 5e-3 <= self.half_width < math.inf else 7 if 0 < self.half_width < 1e-4 else 4
        spec = spec or f"+.{digits}f"
        width = f" ± {self.half_width:{spec.lstrip('+')}}" if self.seeds > 1 else ""
        return f"{self.mean:{spec}}{width}"

    def summary(self) -> dict[str, Any]:
        """For JSON, which has no infinity."""
        return asdict(self) | ({} if self.seeds > 1 else {"half_width": None, "p": None})


def t_quantile(freedom: float, p: float = ALPHA) -> float:
    """How many standard errors from 0 a mean must lie to have this two-sided p-value."""
    return -float(special.stdtrit(freedom, p / 2))


def p_value(freedom: float, t: float) -> float:
    return 2 * float(special.stdtr(freedom, -abs(t)))


def difference(arm: Sequence[float], baseline: Sequence[float]) -> Difference:
    """By a paired t-test, which allows for the seeds alone."""
    each = [a - b for a, b in zip(arm, baseline, strict=True)]
    n, mean = len(each), fmean(each)
    if n < 2:
        return Difference(n, mean)
    error = stdev(each) / math.sqrt(n)
    p = p_value(n - 1, mean / error) if error else float(mean == 0)
    return Difference(n, mean, t_quantile(n - 1) * error, p, {"seeds": error**2})


def holm(ps: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false verdict among them is at most ALPHA."""
    adjusted, floor = [1.0] * len(ps), 0.0
    for rank, i in enumerate(np.argsort(ps)):
        adjusted[i] = floor = max(floor, min(1.0, (len(ps) - rank) * ps[i]))
    return adjusted
