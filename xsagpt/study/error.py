"""The whole error of a difference: from the seeds, from the validation text, and from tuning.

Whatever a report estimates is a weighted sum of losses, so one function serves for all of it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.optimize import brentq

from xsagpt.study.stats import ALPHA, Difference, p_value, t_quantile

DRAWS = 1000
SMALLEST_P = 1e-12  # below this, a p-value is not solved for


@dataclass
class Losses:
    """Of one arm under one condition. Those that are summed share their seeds and their text."""

    final: np.ndarray  # (seeds,)
    parts: np.ndarray | None = None  # (seeds, stretches of the text)
    regret: np.ndarray = field(default_factory=lambda: np.zeros(DRAWS))


def trial_noise(paired_sd: float, seeds: int, tune_seeds: int) -> float:
    """How far off the mean loss of a tuning trial may be. Each of its runs is as noisy as one run
    of a pair. Few seeds often understate that noise, so it is widened as a t interval is."""
    widening = t_quantile(seeds - 1) / t_quantile(math.inf)
    return widening * paired_sd / math.sqrt(2 * tune_seeds)


def regret(tried: Sequence[float], noise: float, seed: int) -> np.ndarray:
    """Draws of how much better than the chosen value the truly best one is, when each trial's loss
    may be off by `noise`. It is 0 if the choice was clear."""
    # With the plain variance, intervals cover 91% where two values lie about two errors apart: a
    # wrong choice is then both likely and costly. Twice the variance mends that.
    truths = tried + math.sqrt(2) * noise * np.random.default_rng(seed).standard_normal(
        (DRAWS, len(tried))
    )
    return truths[:, np.argmin(tried)] - truths.min(1)


def text_variance(parts: np.ndarray) -> float:
    """What other text would change for all seeds alike. The rest of the stretches' spread is
    already in the seeds' own: this is the two-way analysis of variance."""
    seeds, stretches = parts.shape
    residual = parts - parts.mean(0) - parts.mean(1, keepdims=True) + parts.mean()
    interaction = (residual**2).sum() / ((seeds - 1) * (stretches - 1))
    return max(0.0, float(parts.mean(0).var(ddof=1) - interaction / seeds)) / stretches


def estimate(weights: Sequence[float], losses: Sequence[Losses]) -> Difference:
    """Of the weighted sum. Needs two seeds."""
    by_seed = np.dot(weights, [each.final for each in losses])
    seeds, mean = len(by_seed), float(by_seed.mean())
    variance = {"seeds": float(by_seed.var(ddof=1)) / seeds, "text": 0.0}
    variance["tuning"] = float((np.dot(weights, [each.regret for each in losses]) ** 2).mean())
    parts = [each.parts for each in losses if each.parts is not None]
    stretches = 2
    if len(parts) == len(losses) and len({p.shape for p in parts}) == 1 and parts[0].shape[1] > 1:
        stretches = parts[0].shape[1]
        variance["text"] = text_variance(np.tensordot(weights, parts, 1))
    return combine(mean, variance, seeds, stretches)


def combine(mean: float, variance: dict[str, float], seeds: int, stretches: int) -> Difference:
    """Banerjee's interval: each source of error gets the t quantile of its own degrees of freedom,
    and their half-widths add as squares. Satterthwaite's pooled degrees of freedom would trust two
    seeds that agree by chance, and give up to 9% false verdicts."""
    if not (total := sum(variance.values())):
        return Difference(seeds, mean, 0.0, float(mean == 0), variance)
    # Tuning's noise is read off the seeds, so it has their degrees of freedom.
    sources = [(seeds - 1, variance["seeds"] + variance["tuning"])]
    sources += [(stretches - 1, variance["text"])] if variance["text"] else []

    def half_width(p: float) -> float:
        return math.sqrt(sum(t_quantile(freedom, p) ** 2 * part for freedom, part in sources))

    # The p-value is the level at which the interval just reaches 0. It lies between the p-values
    # that the fewest and the most degrees of freedom would give to the whole error.
    each = [p_value(freedom, mean / math.sqrt(total)) for freedom, _ in sources]
    low, p = max(min(each), SMALLEST_P), max(each)
    if low < p and half_width(p) < abs(mean):
        if half_width(low) <= abs(mean):
            p = low
        else:
            p = brentq(lambda level: half_width(level) - abs(mean), low, p, xtol=SMALLEST_P)
    return Difference(seeds, mean, half_width(ALPHA), float(p), variance)
