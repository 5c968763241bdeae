"""One measure of the loss, the arm's minus the baseline's, over all the texts of a verdict."""

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean, variance

from xsagpt.study import stats
from xsagpt.study.comparison import Comparison, decide
from xsagpt.study.error import Estimate, combine
from xsagpt.study.results import Run

OPPOSITE = {"better": "worse", "worse": "better"}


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
class Margin:
    texts: list[Comparison]  # one for each text
    key: str = "val_loss"  # in the last row of each run's metrics
    smallest: float = 0.0  # margin that gets a verdict

    @cached_property
    def overall(self) -> Estimate:
        return pooled(self.texts)

    @property
    def p(self) -> float:
        """With one text it is the report's, which is corrected for the sizes of a ladder."""
        only = self.texts[0].corrected_p if len(self.texts) == 1 else None
        return self.overall.p if only is None else only

    @property
    def sign(self) -> str | None:
        """Better or worse, however small the margin; None if it may be noise."""
        if self.p >= stats.ALPHA:
            return None
        return "better" if self.overall.mean < 0 else "worse"

    @property
    def too_small(self) -> bool:
        return bool(self.sign) and abs(self.overall.mean) < self.smallest

    @property
    def verdict(self) -> str:
        said = {c.verdict for c in self.texts} & OPPOSITE.keys()
        clear = {c.verdict for c in self.texts if abs(c.difference.mean) >= self.smallest} & said
        if len(said) == 2 and clear:
            return "depends"
        if not self.sign or self.too_small:
            return "can't tell"
        return "depends" if OPPOSITE[self.sign] in said else self.sign


def on_new_tokens(texts: list[Comparison], smallest: float) -> Margin | None:
    """The same comparisons, with that part of the loss in place of the whole. None if a run was
    scored without split_repeats."""
    key = "new_tokens_loss"
    if not all(key in run.last for c in texts for pair in c.pairs for run in pair):
        return None

    def rescored(run: Run) -> Run:
        other = copy(run)
        other.last = run.last | {"val_loss": run.last[key]}
        other.last["val_parts"] = run.last["new_tokens_parts"]
        return other

    again = [replace(c, pairs=[(rescored(a), rescored(b)) for a, b in c.pairs]) for c in texts]
    decide(again)
    return Margin(again, key, smallest)
