"""The one rule that gives a verdict: in the demo, in a sweep's report and in `xsagpt verdict`.

Nothing here knows which idea it is judging. With no true effect about 5% of reports have a false
verdict, which tests/false_verdicts.py checks by simulation.
"""

import math

from xsagpt.study.comparison import Comparison
from xsagpt.study.results import NEW_TOKENS, WHOLE
from xsagpt.study.stats import ALPHA, Difference, holm, t_quantile

# The smallest differences that get a verdict, up to this many non-embedding parameters.
AT_PARAMETERS = 262_144
SMALLEST = 0.01  # incidental choices in the recipe move a difference by about this much
LARGE = 0.1  # in the whole loss. Less may show only which arm learns to copy sooner
SECOND_TEST = 0.01  # the level for that, so that two tests give few more false verdicts than one


def sign(found: Difference, p: float) -> str:
    """Better or worse, however small the difference; empty if it may be noise."""
    return "" if p >= ALPHA else "better" if found.mean < 0 else "worse"


def scaled(bar: float, c: Comparison) -> float:
    """Larger models are trusted more. That it goes as the root of the size is an assumption."""
    parameters = c.pairs[0][1].used.get("parameters", AT_PARAMETERS)
    return bar * min(1.0, math.sqrt(AT_PARAMETERS / parameters))


def rounded_up(bound: float) -> str:
    """To two digits, and upward, so that no more is ruled out than the interval does."""
    if bound <= 0:
        return "0"
    digits = max(0, 1 - math.floor(math.log10(bound)))
    return f"{math.ceil(round(bound * 10**digits, 6)) / 10**digits:.{digits}f}"


def on_loss(c: Comparison, key: str, p: float, bar: float) -> tuple[str, str]:
    """The verdict by one loss, whose corrected p-value is `p`; and its reason."""
    found, texts = c.losses[key], [text.losses[key] for text in c.texts]
    overall = sign(found, p)
    counts = overall and abs(found.mean) >= bar
    if len(texts) > 1:
        signs = list(map(sign, texts, holm([text.p for text in texts])))
        one_counts = any(said and abs(t.mean) >= bar for t, said in zip(texts, signs, strict=True))
        if {"better", "worse"} <= {*signs, *[overall] * bool(counts)} and (counts or one_counts):
            return "depends", "the two texts disagree"
    if counts:
        return overall, ""
    if overall:
        return "can't tell", f"that is not noise, but a model this small needs {bar:.2g}"
    if found.p < ALPHA:
        return "can't tell", f"p = {found.p:.2g}, but {p:.2g} with the other tests made"
    if not found.half_width:
        return "can't tell", "the two arms have the same loss in every seed"
    gain, harm = (rounded_up(found.half_width + side * found.mean) for side in (-1, 1))
    return "can't tell", f"a gain above {gain} and harm above {harm} are ruled out"


def on_losses(c: Comparison, ps: dict[str, float]) -> tuple[str, str, str]:
    """(the loss that decides, the verdict, its reason). A small model is still learning to copy
    when its training ends, and a large one has long been able to. So where the loss is split, that
    on new tokens decides, unless the whole differs by much."""
    if NEW_TOKENS not in c.losses:
        return WHOLE, *on_loss(c, WHOLE, ps[WHOLE], scaled(SMALLEST, c))
    verdict, reason = on_loss(c, WHOLE, ps[WHOLE], scaled(LARGE, c))
    if verdict in ("better", "worse") and ps[WHOLE] < SECOND_TEST:
        return WHOLE, verdict, reason
    verdict, reason = on_loss(c, NEW_TOKENS, ps[NEW_TOKENS], scaled(SMALLEST, c))
    if {verdict, sign(c.losses[WHOLE], c.losses[WHOLE].p)} == {"better", "worse"}:
        return NEW_TOKENS, "depends", "with copying, the whole loss goes the other way"
    return NEW_TOKENS, verdict, reason


def on_skills(c: Comparison) -> tuple[str, str] | None:
    """A skill that only one side has overrules the loss."""
    if not (lost := [skill for skill in c.skills or () if skill.lost_by]):
        return None
    who = {"arm": c.arm, "baseline": c.baseline}
    skills = {who[side]: [s.name for s in lost if s.lost_by == side] for side in who}
    reason = " and ".join(
        f"{name} does not learn to {' or '.join(own)}" for name, own in skills.items() if own
    )
    losers = {skill.lost_by for skill in lost}
    return "depends" if len(losers) == 2 else "worse" if "arm" in losers else "better", reason


def standard_error(found: Difference) -> float:
    """The part of the error that more seeds would shrink."""
    return math.sqrt(found.variance.get("seeds", math.inf))


def lean(c: Comparison) -> str:
    found = c.losses[c.deciding]
    points = abs(found.mean) >= max(standard_error(found), scaled(SMALLEST, c) / 4)
    return sign(found, 0.0) if points and c.verdict == "can't tell" else ""


def is_close(c: Comparison, most: int, tests: int) -> bool:
    """Would `most` seeds change the verdict, were a difference one standard error larger than it
    looks? This only saves time: stopping early can make no false verdict."""

    def within_reach(key: str, bar: float) -> bool:
        found = c.losses[key]
        error = standard_error(found)
        needed = t_quantile(most - 1, ALPHA / tests) * error * math.sqrt(found.seeds / most)
        return abs(found.mean) + error >= max(scaled(bar, c), needed)

    if c.withheld or on_skills(c):
        return False
    if c.verdict != sign(c.losses[WHOLE], 0.0) and within_reach(WHOLE, LARGE):
        return True
    return c.verdict == "can't tell" and within_reach(c.deciding, SMALLEST)


def decide(comparisons: list[Comparison], tests: int = 1) -> None:
    """Give each its verdict, with Holm's correction for how many there are. Each p-value is also
    multiplied by `tests`, to allow for others that are made of the same idea."""
    corrected = {
        key: holm(
            [1.0 if c.withheld or key not in c.losses else c.losses[key].p for c in comparisons]
        )
        for key in (WHOLE, NEW_TOKENS)
    }
    for i, c in enumerate(comparisons):
        if not c.withheld:
            ps = {key: min(1.0, tests * each[i]) for key, each in corrected.items()}
            c.deciding, verdict, reason = on_losses(c, ps)
            c.verdict, c.reason = on_skills(c) or (verdict, reason)
            c.p, c.lean = ps[c.deciding], lean(c)
