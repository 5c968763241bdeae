"""An arm and its baseline at three sizes or more: does the margin last, and what is it worth?"""

from collections import defaultdict
from dataclasses import asdict, dataclass, field, replace
from statistics import geometric_mean
from typing import Any

import numpy as np

from xsagpt.study import laws
from xsagpt.study.comparison import Comparison, Pair
from xsagpt.study.error import Losses, estimate
from xsagpt.study.pairing import other_test
from xsagpt.study.results import WHOLE, mean_curve
from xsagpt.study.stats import Difference

SPAN = 2  # an axis is one of size if the parameters or the tokens change by this factor along it


def compute(line: list[Comparison]) -> np.ndarray:
    """The baseline's FLOPs at each size. If it claims none: 6 for each parameter and token."""
    used = [c.pairs[0][1].used for c in line]
    if all("flops" in each for each in used):
        return np.array([each["flops"] for each in used])
    return np.array([6.0 * each["parameters"] * each["tokens"] for each in used])


@dataclass
class Series:
    axis: str
    comparisons: list[Comparison]  # smallest first
    withheld: str = ""  # why nothing is fitted
    trend: Difference | None = None  # of arm minus baseline, for each doubling of what `grows`
    shares: dict[str, laws.Bounded] = field(default_factory=dict)  # of each resource
    unmatched: str = ""  # why there are no shares
    fits: list[laws.Law] = field(default_factory=list)  # the arm's, then the baseline's

    @property
    def condition(self) -> dict[str, str]:
        return {k: v for k, v in self.comparisons[0].condition.items() if k != self.axis}

    @property
    def seeds(self) -> list[str]:
        """Those that every size has."""
        each = [{a.labels["seed"] for a, _ in c.pairs} for c in self.comparisons]
        return sorted(set.intersection(*each))

    def pairs(self, c: Comparison) -> list[Pair]:
        """Of one size, in the order of `seeds`."""
        by_seed = {a.labels["seed"]: (a, b) for a, b in c.pairs}
        return [by_seed[seed] for seed in self.seeds]

    def used(self, side: int) -> dict[str, np.ndarray]:
        """(sizes,) of each resource that is known at every size. Side 0 is the arm, and 1 the
        baseline. Seconds are known only if the steps were timed in turns."""
        each = []
        for c in self.comparisons:
            run = c.pairs[0][side]
            timed = (
                {"seconds": run.steps * geometric_mean(c.step_times[side])} if c.step_times else {}
            )
            each.append(run.used | timed)
        known = [name for name in each[0] if all(name in size for size in each)]
        return {name: np.array([size[name] for size in each]) for name in known}

    def varies(self, resource: str) -> bool:
        return len(set(self.used(1)[resource])) > 1

    @property
    def grows(self) -> str:
        return "parameters" if self.varies("parameters") else "tokens"

    @property
    def x(self) -> np.ndarray:
        return np.log(compute(self.comparisons))

    def obstacle(self) -> str:
        first = self.comparisons[0].pairs[0][1]
        for c in self.comparisons:
            if c.withheld:
                return f"there is no verdict at {self.axis}={c.condition[self.axis]}"
            if other_test(first, c.pairs[0][1]):
                return "the sizes were scored on different validation tokens"
        return "" if len(self.seeds) > 1 else "the sizes have fewer than two seeds in common"

    def fit(self) -> None:
        self.withheld = self.obstacle()
        if self.withheld:
            return
        sides = [c.sides(WHOLE, self.pairs(c)) for c in self.comparisons]
        arm, baseline = map(list, zip(*sides, strict=True))
        ours, theirs = self.used(0), self.used(1)
        self.trend = laws.trend(theirs[self.grows], arm, baseline)
        if any(
            np.diff([size.final.mean() for size in side]).max() >= 0 for side in (arm, baseline)
        ):
            self.unmatched = "the loss does not fall from each size to the next"
            return
        self.fits = [laws.Law(self.x, arm), laws.Law(self.x, baseline)]
        if not (shift := laws.match(self.x, arm, baseline)):
            self.unmatched = "the smallest size of one arm beats the largest of the other"
            return
        for name in (name for name in theirs if name in ours and self.varies(name)):
            self.shares[name] = laws.share(shift, self.x, ours[name], theirs[name])
        if not self.varies("tokens") and (share := self.along_curves(arm[-1], baseline[-1])):
            self.shares["tokens"] = share

    def along_curves(self, arm: Losses, baseline: Losses) -> laws.Bounded | None:
        """If all sizes train on the same tokens: the share of them, from the largest's curves."""
        pairs = self.pairs(self.comparisons[-1])
        runs = [pair[side] for side in (0, 1) for pair in pairs]
        tokens, curves = mean_curve(runs)
        x, curves = np.log(tokens[tokens > 0]), curves[:, tokens > 0]
        if len(x) < 3 or len({run.steps for run in runs}) > 1:
            return None

        def gap(shift: float) -> Difference:
            sides = zip((arm, baseline), np.split(curves, 2), laws.places(x, shift), strict=True)
            read = [
                replace(side, final=np.array([np.interp(at, x, row) for row in rows]), parts=None)
                for side, rows, at in sides
            ]
            return estimate([1, -1], read)

        shift = laws.crossing(gap, x[-1] - x[0])
        return shift and laws.share(shift, x, np.exp(x), np.exp(x))

    def summary(self) -> dict[str, Any]:
        trend = self.trend and self.trend.summary() | {"for_each_doubling_of": self.grows}
        return {
            "arm": self.comparisons[0].arm,
            "axis": self.axis,
            "condition": self.condition,
            "sizes": [
                {"label": c.condition[self.axis]} | c.pairs[0][1].used for c in self.comparisons
            ],
            "trend": trend,
            "shares": {name: asdict(share) for name, share in self.shares.items()},
        }


def find_series(comparisons: list[Comparison]) -> list[Series]:
    """Along each axis that makes the baseline larger, or trains it for longer."""
    lines = defaultdict(list)
    for c in comparisons:
        for axis in c.condition if c.pairs else ():
            lines[c.arm, axis, str(c.condition | {axis: None})].append(c)
    found = []
    for (_, axis, _), line in lines.items():
        if len(line) < 3 or not all(run.used for c in line for pair in c.pairs for run in pair):
            continue
        line = [line[i] for i in np.argsort(compute(line))]
        sizes = np.array(
            [[c.pairs[0][1].used[name] for name in ("parameters", "tokens")] for c in line]
        )
        rising = (np.diff(sizes, axis=0) >= 0).all() and (np.diff(compute(line)) > 0).all()
        if rising and (sizes[-1] >= SPAN * sizes[0]).any():
            found.append(Series(axis, line))
            found[-1].fit()
    return found
