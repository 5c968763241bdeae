"""From the finished runs to a verdict. Nothing here knows which idea it is judging."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean

from xsagpt.study import stats
from xsagpt.study.comparison import Comparison
from xsagpt.study.results import Run
from xsagpt.verdict.margin import OPPOSITE, Margin, on_new_tokens

# The smallest margins that get a verdict, in a model of this many non-embedding parameters.
AT_PARAMETERS = 262_144
ON_NEW_TOKENS = 0.01  # incidental choices in the recipe move a margin by about this much
ON_THE_WHOLE = 0.1  # less may show only which arm learns to copy sooner
SECOND_TEST = 0.01  # the level for the whole loss, so that two tests give few more false verdicts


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
    smallest: float = 0.0  # difference that gets a verdict

    @property
    def verdict(self) -> str:
        if abs(self.mean) <= max(self.half_width, self.smallest):
            return "can't tell"
        return "better" if self.mean < 0 else "worse"


@dataclass
class Finding:
    texts: list[Comparison]  # one for each text, at the largest size
    skills: list[SkillScore] = field(default_factory=list)
    costs: dict[str, Adjusted] = field(default_factory=dict)  # at equal seconds and parameters
    doubt: str = ""  # about a run on a skill
    parameters: float | None = None  # of the baseline. None: any margin in the whole loss decides

    @property
    def pairs(self) -> list[tuple[Run, Run]]:
        return [pair for c in self.texts for pair in c.pairs]

    @property
    def withheld(self) -> str:
        return next((c.withheld for c in self.texts if c.withheld), self.doubt)

    def scaled(self, margin: float) -> float:
        """Larger models are trusted more. That it goes as the root of the size is an assumption."""
        if self.parameters is None:
            return 0.0
        return margin * min(1.0, math.sqrt(AT_PARAMETERS / self.parameters))

    @cached_property
    def whole(self) -> Margin:
        return Margin(self.texts, smallest=self.scaled(ON_THE_WHOLE))

    @cached_property
    def new_tokens(self) -> Margin | None:
        if self.parameters is None:
            return None
        return on_new_tokens(self.texts, self.scaled(ON_NEW_TOKENS))

    @property
    def deciding(self) -> Margin:
        """A small model is still learning to copy when its training ends, and a large one has long
        been able to. So the loss on new tokens decides, unless the whole loss differs by much."""
        is_large = self.whole.verdict in OPPOSITE and self.whole.p < SECOND_TEST
        return self.whole if is_large or not self.new_tokens else self.new_tokens

    @property
    def copying(self) -> stats.Difference | None:
        if not self.new_tokens:
            return None
        sides = ([pair[i].last["copying_loss"] for pair in self.pairs] for i in (0, 1))
        return stats.difference(*sides)

    @property
    def parts_disagree(self) -> bool:
        """What one arm gains on new tokens, it more than loses in copying."""
        return bool(self.whole.sign) and OPPOSITE.get(self.deciding.verdict) == self.whole.sign

    @property
    def on_loss(self) -> str:
        return "depends" if self.parts_disagree else self.deciding.verdict

    @property
    def verdict(self) -> str:
        if self.withheld:
            return "can't tell"
        losers = {skill.lost_by for skill in self.skills} - {None}
        if len(losers) == 2:
            return "depends"
        return self.on_loss if not losers else "worse" if "arm" in losers else "better"

    def adjusted(
        self, ratio: stats.Difference, yardsticks: list[tuple[Run, Run, float]]
    ) -> Adjusted:
        """`ratio` is a logarithm. A yardstick is the baseline with more of the thing, the plain
        baseline, and how many times as much. The loss is taken to fall with the logarithm of it."""
        key, found = self.deciding.key, self.deciding.overall
        slope = fmean((more.last[key] - run.last[key]) / math.log(n) for more, run, n in yardsticks)
        stride = fmean(math.log(n) for *_, n in yardsticks)
        # A yardstick's difference is as noisy as that of one pair.
        noise = found.half_width * math.sqrt(len(self.pairs) / len(yardsticks))
        timing = ratio.half_width or 0.0
        width = math.hypot(found.half_width, slope * timing, noise * ratio.mean / stride)
        interval = math.exp(ratio.mean - timing), math.exp(ratio.mean + timing)
        mean = found.mean - min(slope, 0.0) * ratio.mean  # more need never be used
        # What is too small for a verdict at equal steps must not get one here.
        smallest = self.scaled(ON_NEW_TOKENS) if self.on_loss == "can't tell" else 0.0
        return Adjusted(math.exp(ratio.mean), interval, mean, width, smallest)
