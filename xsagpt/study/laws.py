"""Scaling laws, and the size at which one arm matches another. Nothing is read past the data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq

from xsagpt.study.error import Losses, estimate
from xsagpt.study.stats import Difference

EXPONENTS = np.geomspace(0.02, 1.5, 60)


class Law:
    """L = E + A exp(-alpha x), fitted to the mean losses at x, the logarithm of the compute."""

    def __init__(self, x: np.ndarray, losses: Sequence[Losses]) -> None:
        self.centre, self.means = x.mean(), np.array([each.final.mean() for each in losses])
        decays = np.exp(-EXPONENTS[:, None] * (x - self.centre))
        decays -= decays.mean(1, keepdims=True)
        explained = (decays @ self.means) ** 2 / (decays**2).sum(1)
        self.alpha = EXPONENTS[explained.argmax()]
        self.solve = np.linalg.pinv(self.basis(x))

    def basis(self, x: np.ndarray | float) -> np.ndarray:
        """The law's derivatives in E, A and alpha, so that the error allows for all three."""
        offset = np.asarray(x - self.centre)
        decay = np.exp(-self.alpha * offset)
        return np.stack([np.ones_like(offset), decay, offset * decay], -1)

    def weights(self, x: np.ndarray | float) -> np.ndarray:
        """The fitted loss at x is the sum of the measured ones with these weights."""
        return self.basis(x) @ self.solve

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.weights(x) @ self.means


@dataclass
class Bounded:
    """A value and its 95% interval. An end that lies beyond what was measured is None."""

    value: float
    low: float | None
    high: float | None


def crossing(gap: Callable[[float], Difference], reach: float) -> Bounded | None:
    """Where a falling gap is 0 within ±reach, and how far around that it is not significant."""

    def root(side: int, start: float, end: float) -> float | None:
        def edge(shift: float) -> float:
            found = gap(shift)
            return found.mean + side * found.half_width

        if edge(start) * edge(end) > 0:
            return None
        return float(brentq(edge, start, end, xtol=1e-6))

    if (value := root(0, -reach, reach)) is None:
        return None
    if gap(value).half_width <= abs(gap(value).mean):  # no noise at all
        return Bounded(value, value, value)
    return Bounded(value, root(-1, -reach, value), root(1, value, reach))


def places(x: np.ndarray, shift: float) -> tuple[float, float]:
    """(the arm's, the baseline's). The worse stays at the largest size; the better moves down."""
    return x[-1] + min(shift, 0), x[-1] - max(shift, 0)


def match(x: np.ndarray, arm: list[Losses], baseline: list[Losses]) -> Bounded | None:
    """The shift in x that gives the arm the baseline's loss. None if the sizes do not reach."""
    laws = Law(x, arm), Law(x, baseline)

    def gap(shift: float) -> Difference:
        ours, theirs = (law.weights(at) for law, at in zip(laws, places(x, shift), strict=True))
        return estimate([*ours, *-theirs], arm + baseline)

    return crossing(gap, x[-1] - x[0])


def share(shift: Bounded, x: np.ndarray, arm: np.ndarray, baseline: np.ndarray) -> Bounded:
    """The arm's use of something over the baseline's, where they match. Both are (sizes,)."""

    def ratio(shift: float) -> float:
        ours, theirs = places(x, shift)
        return float(
            np.exp(np.interp(ours, x, np.log(arm)) - np.interp(theirs, x, np.log(baseline)))
        )

    low, high = (None if end is None else ratio(end) for end in (shift.low, shift.high))
    return Bounded(ratio(shift.value), low, high)


def trend(sizes: np.ndarray, arm: list[Losses], baseline: list[Losses]) -> Difference:
    """The least-squares change in arm minus baseline for each doubling of the size."""
    doublings = np.log2(sizes) - np.log2(sizes).mean()
    weights = doublings / (doublings**2).sum()
    return estimate([*weights, *-weights], arm + baseline)
