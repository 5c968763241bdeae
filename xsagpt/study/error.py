"""The whole error of a difference: from the seeds, from the validation text, and from tuning.

Whatever a report estimates is a weighted sum of losses, so one function serves for all of it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy import special

from xsagpt.study.stats import ALPHA

DRAWS = 1000


@dataclass
class Losses:
    """Of one arm under one condition. Those that are summed share their seeds and their text."""

    final: np.ndarray  # (seeds,)
    parts: np.ndarray | None = None  # (seeds, stretches of the text)
    regret: np.ndarray = field(default_factory=lambda: np.zeros(DRAWS))


@dataclass
class Estimate:
    mean: float
    half_width: float  # of the 95% interval
    p: float  # two-sided
    variance: dict[str, float]  # of the mean, by its source: seeds, text and tuning

    @property
    def shares(self) -> dict[str, float]:
        total = sum(self.variance.values())
        return {source: part / total if total else 0.0 for source, part in self.variance.items()}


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


def estimate(weights: Sequence[float], losses: Sequence[Losses]) -> Estimate:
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
    if not (total := sum(variance.values())):
        return Estimate(mean, 0.0, float(mean == 0), variance)
    # Satterthwaite's degrees of freedom. Tuning's noise is read off the seeds, so it shares theirs.
    text_share = variance["text"] / total
    freedom = 1 / ((1 - text_share) ** 2 / (seeds - 1) + text_share**2 / (stretches - 1))
    error = math.sqrt(total)
    half_width = special.stdtrit(freedom, 1 - ALPHA / 2) * error
    p = 2 * special.stdtr(freedom, -abs(mean) / error)
    return Estimate(mean, float(half_width), float(p), variance)
