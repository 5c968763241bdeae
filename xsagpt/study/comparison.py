"""An arm and its baseline: their paired runs, and the differences between them."""

import math
import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean, variance

import numpy as np

from xsagpt.study import stats
from xsagpt.study.error import Losses, combine, estimate, regret, trial_noise
from xsagpt.study.results import COPYING, NEW_TOKENS, WHOLE, Run
from xsagpt.study.stats import Difference
from xsagpt.study.tuning import spelled

Pair = tuple[Run, Run]  # the arm's run and the baseline's, of one seed


@dataclass
class SkillScore:
    name: str
    arm: float  # the share of the answers that are right
    baseline: float
    arm_steps: int  # of training on the skill, before that score
    baseline_steps: int
    lost_by: str | None = None  # "arm" or "baseline", if only the other has the skill


@dataclass
class Comparison:
    arm: str
    baseline: str
    condition: dict[str, str]  # its value on each other axis
    pairs: list[Pair]  # of each seed in which both finished
    notes: list[str] = field(default_factory=list)
    withheld: str = ""  # why no verdict can be given
    step_times: tuple[list[float], list[float]] | None = None  # seconds, taken in turns
    skills: list[SkillScore] | None = None  # None: the study has no such tests
    # By "seconds" or "parameters": the baseline with more of them and the plain one, on each text.
    yardsticks: dict[str, list[Pair]] = field(default_factory=dict)

    # rule.py decides these.
    verdict: str = ""  # better, worse, depends or can't tell; empty if it is withheld
    reason: str = ""  # what the deciding difference alone does not show
    lean: str = ""  # of a "can't tell": better or worse, if the difference points that way
    deciding: str = WHOLE  # which of the `losses`
    p: float = 1.0  # of that loss, corrected for the other tests that were made

    @property
    def name(self) -> str:
        return ", ".join([self.arm, *(f"{axis}={value}" for axis, value in self.condition.items())])

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def withhold(self, reason: str) -> None:
        """The first reason goes in the verdict, and the others in the notes."""
        if reason and self.withheld and reason != self.withheld:
            self.note(reason)
        self.withheld = self.withheld or reason

    @cached_property
    def texts(self) -> list["Comparison"]:
        """Its pairs on each text alone. A verdict has a sweep, and so a folder, for each."""
        by_folder: dict[Path, list[Pair]] = defaultdict(list)
        for pair in self.pairs:
            by_folder[pair[1].folder.parent].append(pair)
        if len(by_folder) == 1:
            return [self]
        return [replace(self, pairs=pairs) for pairs in by_folder.values()]

    @property
    def dataset(self) -> str:
        """Of its first text."""
        return str(self.pairs[0][1].settings["dataset"])

    @cached_property
    def losses(self) -> dict[str, Difference]:
        """In the whole loss, and in its two parts if every run was scored with split_repeats."""
        runs = [run for pair in self.pairs for run in pair]
        keys = [key for key in (WHOLE, NEW_TOKENS, COPYING) if all(key in run.last for run in runs)]
        return {key: self.pooled(key) for key in keys} if runs else {}

    def values(self, key: str = WHOLE) -> tuple[list[float], list[float]]:
        """The arm's loss in each seed, and the baseline's."""
        return [a.last[key] for a, _ in self.pairs], [b.last[key] for _, b in self.pairs]

    def sides(self, key: str, pairs: list[Pair]) -> list[Losses]:
        """The arm's losses and the baseline's, with all that their error is estimated from."""
        sides = []
        for runs in zip(*pairs, strict=True):
            side = Losses(np.array([run.last[key] for run in runs]))
            if len({(run.scored, len(run.parts(key))) for run in runs}) == 1:
                side.parts = np.array([run.parts(key) for run in runs])
            if tuning := runs[0].tuning:
                spread = float(np.subtract(*self.values(key)).std(ddof=1))
                noise = trial_noise(spread, len(self.pairs), len(tuning["seeds"]))
                tried = [trial["loss"] for trial in tuning["tried"] if trial["loss"] is not None]
                side.regret = regret(tried, noise, zlib.crc32(runs[0].folder.name.encode()))
            sides.append(side)
        return sides

    def pooled(self, key: str) -> Difference:
        """Over two texts it is a t-test on all the pairs. That stays valid where one text is
        noisier (Ibragimov and Müller, 2010), and texts that disagree widen the interval."""
        each = np.subtract(*self.values(key)).tolist()
        if len(each) == 1:
            return Difference(1, each[0])
        if len(self.texts) == 1:
            return estimate([1, -1], self.sides(key, self.pairs))
        error = {"seeds": variance(each) / len(each), "text": 0.0, "tuning": 0.0}
        for text in self.texts:
            own = text.losses[key]
            for source in ("text", "tuning"):
                error[source] += (own.seeds / len(each)) ** 2 * own.variance.get(source, 0.0)
        stretches = min(len(text.pairs[0][0].parts(key)) for text in self.texts)
        return combine(fmean(each), error, len(each), max(2, stretches))

    @property
    def tuned(self) -> dict[str, dict[str, float]] | None:
        """On its first text."""
        ours, theirs = (run.tuning for run in self.pairs[0]) if self.pairs else (None, None)
        return {"arm": ours["best"], "baseline": theirs["best"]} if ours and theirs else None

    @property
    def log_time_ratio(self) -> Difference | None:
        """Of a step. The runs' own times drift with the machine, so they are never used."""
        if not self.step_times:
            return None
        return stats.difference(*np.log(self.step_times).tolist())

    @property
    def costs(self) -> dict[str, tuple[float, Difference]]:
        """How many times the baseline's seconds or parameters the arm takes; and the deciding
        difference, had the baseline been given as many."""
        ratios = {}
        if "seconds" in self.yardsticks and (step := self.log_time_ratio):
            ours, theirs = self.pairs[0]
            ratios["seconds"] = step.mean + math.log(ours.steps / theirs.steps), step.half_width
        if "parameters" in self.yardsticks:
            own, other = (run.used["parameters"] for run in self.pairs[0])
            ratios["parameters"] = math.log(own / other), 0.0
        return {name: (math.exp(r[0]), self.at_equal(name, *r)) for name, r in ratios.items()}

    def at_equal(self, resource: str, log_ratio: float, its_error: float) -> Difference:
        """The loss is taken to fall with the logarithm of the resource, as in the yardsticks."""
        key, found = self.deciding, self.losses[self.deciding]
        unit = "tokens" if resource == "seconds" else resource
        strides, slopes = [], []
        for more, plain in self.yardsticks[resource]:
            strides.append(math.log(more.used[unit] / plain.used[unit]))
            slopes.append((more.last[key] - plain.last[key]) / strides[-1])
        # A yardstick's difference is as noisy as that of one pair.
        noise = found.half_width * math.sqrt(found.seeds / len(slopes)) / fmean(strides)
        width = math.hypot(found.half_width, fmean(slopes) * its_error, noise * log_ratio)
        mean = found.mean - min(fmean(slopes), 0.0) * log_ratio  # more need never be used
        return Difference(found.seeds, mean, width)

    @cached_property
    def measured(self) -> dict[str, tuple[float, Difference]]:
        """The baseline's mean and the difference, in each score that both runs of a pair have,
        taken in the same way. Those on different texts are kept apart."""
        both = defaultdict(list)
        for a, b in self.pairs:
            for key in (key for key in a.scores if key in b.scores):
                both[key].append((a.scores[key], b.scores[key]))
        found, count = {}, Counter[str]()
        for (label, _), values in both.items():
            count[label] += 1
            name = label if count[label] == 1 else f"{label} (sample {count[label]})"
            ours, theirs = zip(*values, strict=True)
            found[name] = fmean(theirs), stats.difference(ours, theirs)
        return found


def by_place(comparisons: list[Comparison]) -> dict[str, list[Comparison]]:
    """The arms that have pairs under each condition, on each text alone."""
    groups = defaultdict(list)
    for c in comparisons:
        for text in c.texts:
            on_text = {"text": text.dataset} if c.texts[1:] else {}
            groups[spelled(c.condition | on_text)].append(text)
    return groups
