"""The interval, and the one rule that gives a verdict."""

import json
import math
import re

import numpy as np
import pytest
from scipy import stats
from scipy.stats import ttest_rel

from tests import false_verdicts, runs
from tests.sweeps import differing_by
from xsagpt.study import page
from xsagpt.study.comparison import SkillScore
from xsagpt.study.error import combine
from xsagpt.study.rule import decide
from xsagpt.study.stats import difference, holm
from xsagpt.verdict import glance
from xsagpt.verdict.options import TESTS


def finding(*texts, **options):
    decide([c := differing_by(*texts, **options)])
    return c


GAIN, HARM, NOISE = [-0.05, -0.051, -0.049, -0.052], [0.02, 0.021, 0.019, 0.02], [0.01, -0.01] * 2


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_the_interval_covers_95_percent(seeds):
    rng, covered = np.random.default_rng(seeds), 0
    for shared, a, b in rng.normal(size=(2000, 3, seeds)).tolist():
        arm, baseline = np.add(shared, a) * 0.1 + 0.03, np.add(shared, b) * 0.1
        d = difference(arm.tolist(), baseline.tolist())
        covered += abs(d.mean - 0.03) <= d.half_width
    assert covered / 2000 == pytest.approx(0.95, abs=0.015)
    assert d.p == pytest.approx(ttest_rel(arm, baseline).pvalue)


def test_verdicts_allow_for_the_number_of_comparisons():
    assert holm([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])
    ps = np.random.default_rng(0).uniform(size=(4000, 6))
    assert np.mean([min(holm(row)) < 0.05 for row in ps]) == pytest.approx(0.05, abs=0.012)


@pytest.mark.parametrize("seeds", [2, 3, 8, 100])
def test_the_p_value_and_the_interval_agree(seeds):
    variance = {"seeds": 2e-6, "text": 5e-6, "tuning": 1e-6}
    width = math.sqrt(
        stats.t.ppf(0.975, seeds - 1) ** 2 * 3e-6 + stats.t.ppf(0.975, 31) ** 2 * 5e-6
    )
    found = combine(-width, variance, seeds, 32)
    assert (found.half_width, found.p) == pytest.approx((width, 0.05))


def test_two_texts_are_pooled_by_a_t_test():
    found, test = finding(GAIN, NOISE).losses["val_loss"], stats.ttest_1samp(GAIN + NOISE, 0)
    low, high = test.confidence_interval()
    expected = (low + high) / 2, (high - low) / 2, test.pvalue
    assert (found.mean, found.half_width, found.p) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("texts", "lost_by", "verdict"),
    [
        ((GAIN, GAIN), [], "better"),
        ((HARM, HARM), [], "worse"),
        ((NOISE, NOISE), [], "can't tell"),
        ((GAIN, HARM), [], "depends"),
        ((GAIN, [0.0001] * 3 + [0.00011]), [], "depends"),
        ((GAIN, GAIN), ["arm"], "worse"),
        ((HARM, HARM), ["baseline"], "better"),
        ((GAIN, GAIN), ["arm", "baseline"], "depends"),
    ],
)
def test_the_verdict_follows_the_texts_and_the_skills(texts, lost_by, verdict):
    skills = [SkillScore("recall", 0.5, 0.5, 50, 50, side) for side in lost_by]
    assert finding(*texts, skills=skills).verdict == verdict


@pytest.mark.parametrize("copying", [None, [[0.0] * 4] * 2])
def test_a_small_models_small_margin_gets_no_verdict_however_precise(copying):
    slight = [each / 5 for each in HARM]
    f = finding(slight, slight, copying=copying, parameters=1000)
    assert f.verdict == "can't tell" and "not noise" in page.answer(f)
    assert finding(slight, slight, copying=copying, parameters=100 * 262_144).verdict == "worse"


@pytest.mark.parametrize(
    ("new", "copying", "verdict", "decided_by"),
    [
        (GAIN, [0.2, -0.2] * 2, "better", "new_tokens_loss"),  # noise in copying hides nothing
        (GAIN, [0.03] * 4, "better", "new_tokens_loss"),
        (GAIN, [0.08] * 4, "depends", "new_tokens_loss"),  # never better with a higher loss
        (HARM, [-0.08] * 4, "depends", "new_tokens_loss"),
        (GAIN, [0.3] * 4, "worse", "val_loss"),
        (NOISE, [0.05] * 4, "can't tell", "new_tokens_loss"),
        (NOISE, [-0.3] * 4, "better", "val_loss"),
    ],
)
def test_new_tokens_decide_unless_the_whole_loss_differs_by_much(new, copying, verdict, decided_by):
    f = finding(new, new, copying=[copying] * 2, parameters=1000)
    assert (f.verdict, f.deciding) == (verdict, decided_by)
    assert f.losses["new_tokens_loss"].mean == pytest.approx(np.mean(new))
    assert f.losses["val_loss"].mean == pytest.approx(np.mean(new) + np.mean(copying))
    assert ("the whole loss goes the other way" in page.answer(f)) == (verdict == "depends")


def test_a_loss_that_is_not_split_is_judged_whole():
    assert (finding(HARM).verdict, finding(HARM).deciding) == ("worse", "val_loss")


def test_cant_tell_says_what_is_ruled_out():
    gaps = [-0.012, 0.003, -0.004, -0.008, 0.002]
    decide([c := differing_by(gaps)])
    low, high = stats.ttest_1samp(gaps, 0).confidence_interval()
    said = re.search(r"gain above (\S+) and harm above (\S+) are ruled out", page.answer(c))
    gain, harm = map(float, said.groups())
    assert -low <= gain < -1.1 * low and high <= harm < 1.1 * high


def test_a_verdict_that_only_the_correction_withholds_says_so():
    gaps = [-0.001, -0.002, -0.005, -0.008, -0.009]
    p = stats.ttest_1samp(gaps, 0).pvalue
    decide([c := differing_by(gaps)])
    assert c.verdict == "better"
    decide([c, differing_by([1, -1]), differing_by([2, -1])])
    assert (c.verdict, c.p) == ("can't tell", pytest.approx(3 * p))
    assert f"p = {p:.2g}, but {3 * p:.2g} with the other tests made" in page.answer(c)


@pytest.mark.parametrize(("seeds", "noisier"), [(2, 1), (4, 1), (6, 1), (6, 5)])
def test_an_idea_that_does_nothing_gets_a_verdict_once_in_twenty(seeds, noisier):
    draws = np.random.default_rng(seeds).normal(0, 0.01, (1500, 4, seeds // 2))
    said = [finding(a, noisier * b, copying=c, parameters=1e12).verdict for a, b, *c in draws]
    assert 0.02 < np.mean([word != "can't tell" for word in said]) < 0.07


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [2, 3, 8])
def test_few_verdicts_are_false_and_a_real_effect_is_found(seeds):
    for name in ("not tuned; the text matters", "tuned on one seed; no error from the text"):
        study = false_verdicts.STUDIES[name]
        assert false_verdicts.share_with_a_verdict(study, seeds, 1500) <= 0.05
        effect = 1000 if seeds == 2 else 100  # two seeds say very little about the noise
        assert false_verdicts.share_with_a_verdict(study, seeds, 50, effect) > 0.9


def test_the_published_losses_get_their_published_verdicts():
    def gaps(loss):
        return [[a - b for a, b in text["by_seed"].values()] for text in loss["texts"]]

    for name in ("answers", "leaderboard"):
        for row in json.loads((runs.ROOT / f"docs/results/{name}.json").read_text()):
            lines = []
            for own in row["recipes"].values():
                new = gaps(own["new_tokens_loss"])
                copying = np.subtract(gaps(own["val_loss"]), new).tolist()
                c = differing_by(
                    *new, copying=copying, parameters=own["non_embedding_parameters"][1]
                )
                for key, found in c.losses.items():  # with the error from the text and from tuning
                    if key in own:
                        assert found.mean == pytest.approx(own[key]["margin"])
                        found.p, found.half_width = own[key]["p"], own[key]["half_width"]
                c.skills = [SkillScore(**skill) for skill in own["skills"] or ()]
                decide([c], TESTS)
                assert (c.verdict, c.lean or None) == (own["verdict"], own["lean"]), row["mode"]
                lines.append(c)
            assert glance.word(lines) == row["verdict"]
