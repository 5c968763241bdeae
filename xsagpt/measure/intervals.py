"""95% intervals over examples, as cells of a table. They say nothing of a run's seed."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from xsagpt.study.stats import difference

Z = 1.959964


def wilson(hits: Sequence[float]) -> tuple[float, float]:
    """For a mean of values in 0..1. It holds for few examples, and near 0 and 1."""
    n, p = len(hits), fmean(hits)
    centre, half = p + Z**2 / (2 * n), Z * math.sqrt(p * (1 - p) / n + (Z / (2 * n)) ** 2)
    return max(0, (centre - half) / (1 + Z**2 / n)), min(1, (centre + half) / (1 + Z**2 / n))


def paired(hits: Sequence[float], baseline: Sequence[float]) -> tuple[float, float]:
    """For the difference of two such means on the same examples. As Bonett and Price do, it adds
    one win and one loss, so that models which agree on a few examples are not called equal."""
    each = [*(a - b for a, b in zip(hits, baseline, strict=True)), 1, -1]
    half = Z * stdev(each) / math.sqrt(len(each))
    return max(-1, fmean(each) - half), min(1, fmean(each) + half)


def share(hits: Sequence[float]) -> str:
    low, high = wilson(hits)
    return f"{100 * fmean(hits):.1f} ({100 * low:.0f} to {100 * high:.0f})"


def share_gain(hits: Sequence[float], baseline: Sequence[float]) -> str:
    if hits is baseline:
        return ""
    low, high = paired(hits, baseline)
    return f"{100 * (fmean(hits) - fmean(baseline)):+.1f} ({100 * low:+.0f} to {100 * high:+.0f})"


def mean_gain(values: Sequence[float], baseline: Sequence[float]) -> str:
    return "" if values is baseline else f"{difference(values, baseline):+.4f}"
