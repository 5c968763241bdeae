"""Intervals, on simulated studies whose truth is known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ttest_rel

from xsagpt.configurator import Settings
from xsagpt.settings.arguments import find_config, merge, read_config
from xsagpt.study import ladder, laws
from xsagpt.study.error import Losses, estimate, regret, trial_noise
from xsagpt.study.grid import KINDS
from xsagpt.study.search import Search, beyond
from xsagpt.training import costs

NOISE, SEEDS = 0.007, 6  # of one run


def measured(rng, truth, shared, bowl=None):
    """An arm whose loss is `truth` at its best rate. `bowl` is (that rate, the curvature): then it
    is tuned on two seeds first, as a sweep does it, and trained at the rate chosen."""
    if not bowl:
        return Losses(truth + shared + rng.normal(0, NOISE, len(shared)))

    def loss(point):
        return truth + bowl[1] * np.log2(point[0] / bowl[0]) ** 2

    search, table = Search({"rate": [1.0, 2.0, 4.0]}, 3), {}
    while True:
        table |= {
            p: loss(p) + rng.normal(0, NOISE, 2).mean() for p in search.points() if p not in table
        }
        if not search.extend([table], lambda *_: True):
            break
    found = Losses(loss(search.best(table)) + shared + rng.normal(0, NOISE, len(shared)))
    found.tried = list(table.values())
    return found


def pair(rng, truths, bowls=(None, None), seeds=SEEDS):
    shared = rng.normal(0, 0.02, seeds)  # what a seed does to both arms
    sides = [measured(rng, t, shared, bowl) for t, bowl in zip(truths, bowls, strict=True)]
    noise = trial_noise((sides[0].final - sides[1].final).std(ddof=1), seeds, 2)
    for side in sides if bowls[0] else ():
        side.regret = regret(side.tried, noise, int(rng.integers(2**32)))
    return sides


def test_with_seeds_alone_it_is_the_paired_t_interval():
    arm, baseline = pair(np.random.default_rng(0), (3.0, 3.01))
    found, test = estimate([1, -1], [arm, baseline]), ttest_rel(arm.final, baseline.final)
    assert (found.mean - found.half_width, found.mean + found.half_width) == pytest.approx(
        tuple(test.confidence_interval())
    )
    assert found.p == pytest.approx(test.pvalue)


@pytest.mark.parametrize("text_sd", [0.0, 0.03, 0.1])
def test_the_interval_covers_the_choice_of_text(text_sd):
    rng, found = np.random.default_rng(1), []
    for _ in range(1500):
        parts = 0.01 + rng.normal(0, 0.01, (SEEDS, 1)) + rng.normal(0, text_sd, 32)
        parts = parts + rng.normal(0, 0.02, (SEEDS, 32))
        found.append(estimate([1], [Losses(parts.mean(1), parts)]))
    assert 0.935 <= np.mean([abs(e.mean - 0.01) <= e.half_width for e in found]) <= 0.98
    text = np.mean([e.variance["text"] for e in found])
    assert text == pytest.approx(text_sd**2 / 32, rel=0.05, abs=5e-7)


@pytest.mark.parametrize("curvature", [0.003, 0.01, 0.05])
def test_the_interval_covers_best_against_best(curvature):
    rng, covered, untold = np.random.default_rng(2), [], []
    for _ in range(1000):
        sides = pair(rng, (2.99, 3.0), [(2.0, curvature), (8.0, curvature)])
        found = estimate([1, -1], sides)
        covered.append(abs(found.mean + 0.01) <= found.half_width)
        plain = estimate([1, -1], [Losses(side.final) for side in sides])
        untold.append(abs(plain.mean + 0.01) <= plain.half_width)
    assert 0.95 <= np.mean(covered) <= 0.995
    assert curvature > 0.01 or np.mean(untold) < 0.9  # the seeds' interval alone would not do


def law(size, share=1.0):
    return 2 + 2.5 * (size / share) ** -0.25


@pytest.mark.parametrize(
    ("sizes", "share", "seeds", "tuned"),
    [
        ([1, 2.4, 7.4], 0.65, 6, False),
        ([1, 2.4, 7.4], 1.0, 3, False),
        ([1, 2, 4, 8, 16], 1.2, 4, False),
        ([1, 2.4, 7.4], 0.9, 6, True),
    ],
)
def test_the_share_and_the_trend_cover_a_simulated_law(sizes, share, seeds, tuned):
    """The arm reaches any loss of the baseline with `share` of the size."""
    rng, sizes, hits = np.random.default_rng(3), np.array(sizes), []
    x, used = np.log(sizes), sizes
    slope = np.polyfit(np.log2(sizes), law(sizes, share) - law(sizes), 1)[0]
    bowls = [(4.0, 0.01), (2.0, 0.01)] if tuned else [None, None]
    for _ in range(400):
        pairs = [pair(rng, (law(n, share), law(n)), bowls, seeds) for n in sizes]
        arm, baseline = map(list, zip(*pairs, strict=True))
        found = laws.share(laws.match(x, arm, baseline), x, used, used)
        trend = laws.trend(sizes, arm, baseline)
        hits.append([found.low <= share <= found.high, abs(trend.mean - slope) <= trend.half_width])
    assert np.mean(hits, 0) == pytest.approx([0.96 if tuned else 0.95] * 2, abs=0.033)


def test_nothing_is_read_beyond_the_sizes():
    rng, sizes = np.random.default_rng(4), np.array([1, 1.5, 2])

    def matched(share):
        pairs = [pair(rng, (law(n, share), law(n)), seeds=3) for n in sizes]
        return laws.match(np.log(sizes), *map(list, zip(*pairs, strict=True)))

    assert matched(0.4) is None and matched(2.5) is None
    near_the_end = matched(0.51)
    assert near_the_end.low is None and near_the_end.high > np.log(0.51)


def test_a_range_is_extended_for_all_arms_within_its_bound():
    search = Search({"a": [4.0, 1.0, 2.0], "b": [0.0, 0.1]}, 2)

    def tables():
        falling = {p: -p[0] + p[1] for p in search.points()}
        return [falling, {p: (p[0] - 2) ** 2 for p in search.points()}]

    while search.extend(tables(), lambda _, value: value >= 0):
        pass
    assert search.values == {"a": [1, 2, 4, 8, 16], "b": [0, 0.1]}
    assert [search.edges(table) for table in tables()] == [{"a": "highest", "b": "lowest"}, {}]
    assert search.best(dict.fromkeys(search.points(), 1.0))[0] == 2
    assert (beyond(20, 10), beyond(0.1, 0.0), beyond(1e-3, 3e-3)) == (40, 0.2, 0.0003333)


@pytest.mark.parametrize(("width", "preset"), [(64, "study/laptop"), (2048, "base/1p4b")])
def test_the_ladder_runs_from_the_laptop_to_1p4b(width, preset):
    s = Settings(**merge(read_config(find_config(preset)), KINDS))
    rung = ladder.sizes([width], s.block_size)[width]
    for name in ("n_layer", "n_head", "n_embd", "tokens_per_step"):
        assert rung[name] == getattr(s, name)
    assert rung["head_dim"] == s.head_size
    assert width != 64 or rung["max_iters"] == s.max_iters


@given(st.integers(2, 128), st.sampled_from([16, 256, 1000, 2048]))
def test_every_rung_can_be_trained_with_tokens_in_proportion(sixteenths, block_size):
    s = Settings(
        **ladder.rung(16 * sixteenths, block_size, 20), attn_mode="diff", tokenizer="bytes"
    )
    s.check(), s.accumulation(1)
    s.attn_mode = "sa"
    parameters = costs.size_of(costs.skeleton(s)).non_embedding
    assert abs(s.max_iters - 20 * parameters / s.step_tokens) <= 0.5
