"""From the finished runs to a verdict. Nothing here knows which idea it is judging."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean, variance

from xsagpt.study import stats
from xsagpt.study.comparison import Comparison
from xsagpt.study.error import Estimate, combine
from xsagpt.study.results import Run

OPPOSITE = {"better": "worse", "worse": "better"}
# Incidental choices in a small model's recipe, such as a sink token or a table of bigrams, move an
# idea's margin by about this much. So a smaller margin says nothing of a large model.
SMALLEST_MARGIN, AT_PARAMETERS = 0.02, 262_144


def smallest_margin(parameters: float) -> float:
    """Larger models are trusted more. That it goes as the root of their size is an assumption."""
    return SMALLEST_MARGIN * min(1.0, math.sqrt(AT_PARAMETERS / parameters))


@dataclass
class SkillScore:
    name: str
    arm: float  # the share of the answers that are right
    baseline: float
    lost_by: str | None = None  # "arm" or "baseline", if only the other has it


@dataclass
class Adjusted:
    """The difference in loss, had the baseline been given as much of something as the arm."""

    ratio: float  # how much of it the arm takes, over the baseline
    ratio_interval: tuple[float, float]
    mean: float
    half_width: float

    @property
    def verdict(self) -> str:
        if abs(self.mean) <= self.half_width:
            return "can't tell"
        return "better" if self.mean < 0 else "worse"


def pooled(texts: list[Comparison]) -> Estimate:
    """A t-test on all the pairs. It stays valid where one text is noisier than the other
    (Ibragimov and Müller, 2010), and texts that disagree widen the interval."""
    if len(texts) == 1 and texts[0].overall:
        return texts[0].overall
    each = [a.final - b.final for c in texts for a, b in c.pairs]
    parts = {"seeds": variance(each) / len(each), "text": 0.0, "tuning": 0.0}
    for c in texts:
        if own := c.overall:
            for source in ("text", "tuning"):
                parts[source] += (len(c.pairs) / len(each)) ** 2 * own.variance[source]
    stretches = min(len(c.pairs[0][0].parts) for c in texts)
    return combine(fmean(each), parts, len(each), max(2, stretches))


@dataclass
class Finding:
    texts: list[Comparison]  # one for each text, at the largest size
    skills: list[SkillScore] = field(default_factory=list)
    costs: dict[str, Adjusted] = field(default_factory=dict)  # at equal seconds and parameters
    doubt: str = ""  # about a run on a skill
    smallest: float = 0.0  # margin that gets a verdict

    @property
    def pairs(self) -> list[tuple[Run, Run]]:
        return [pair for c in self.texts for pair in c.pairs]

    @property
    def withheld(self) -> str:
        return next((c.withheld for c in self.texts if c.withheld), self.doubt)

    @cached_property
    def overall(self) -> Estimate:
        return pooled(self.texts)

    @property
    def p(self) -> float:
        """With one text it is the report's, which is corrected for the sizes of a ladder."""
        only = self.texts[0].corrected_p if len(self.texts) == 1 else None
        return self.overall.p if only is None else only

    @property
    def too_small(self) -> bool:
        return self.p < stats.ALPHA and abs(self.overall.mean) < self.smallest

    @property
    def on_loss(self) -> str:
        said = {c.verdict for c in self.texts} & OPPOSITE.keys()
        clear = {c.verdict for c in self.texts if abs(c.difference.mean) >= self.smallest} & said
        if len(said) == 2 and clear:
            return "depends"
        if self.p >= stats.ALPHA or self.too_small:
            return "can't tell"
        together = "better" if self.overall.mean < 0 else "worse"
        return "depends" if OPPOSITE[together] in said else together

    @property
    def verdict(self) -> str:
        if self.withheld:
            return "can't tell"
        losers = {skill.lost_by for skill in self.skills} - {None}
        if len(losers) == 2:
            return "depends"
        return self.on_loss if not losers else "worse" if "arm" in losers else "better"

    def on_part(self, key: str) -> stats.Difference | None:
        """Of repeats_loss or others_loss."""
        if not all(key in run.last for pair in self.pairs for run in pair):
            return None
        return stats.difference(*([pair[i].last[key] for pair in self.pairs] for i in (0, 1)))

    def adjusted(
        self, ratio: stats.Difference, yardsticks: list[tuple[Run, Run, float]]
    ) -> Adjusted:
        """`ratio` is a logarithm. A yardstick is the baseline with more of the thing, the plain
        baseline, and how many times as much. The loss is taken to fall with the logarithm of it."""
        slope = fmean((more.final - run.final) / math.log(n) for more, run, n in yardsticks)
        stride = fmean(math.log(n) for *_, n in yardsticks)
        # A yardstick's difference is as noisy as that of one pair.
        noise = self.overall.half_width * math.sqrt(len(self.pairs) / len(yardsticks))
        timing = ratio.half_width or 0.0
        width = math.hypot(self.overall.half_width, slope * timing, noise * ratio.mean / stride)
        interval = math.exp(ratio.mean - timing), math.exp(ratio.mean + timing)
        mean = self.overall.mean - min(slope, 0.0) * ratio.mean  # more need never be used
        return Adjusted(math.exp(ratio.mean), interval, mean, width)
