"""The intervals, against SciPy and by simulation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from xsagpt.measure import intervals


@given(st.lists(st.booleans(), min_size=1, max_size=50))
def test_wilsons_interval_is_scipys(hits):
    expected = stats.binomtest(sum(hits), len(hits)).proportion_ci(method="wilson")
    assert intervals.wilson(hits) == pytest.approx(tuple(expected), abs=1e-6)


@pytest.mark.parametrize(("win", "loss"), [(0.3, 0.1), (0.05, 0.0)])
def test_the_paired_interval_covers_the_true_difference(win, loss):
    draws = np.random.default_rng(0).choice([1, -1, 0], (400, 30), p=[win, loss, 1 - win - loss])
    found = [intervals.paired((row > 0).tolist(), (row < 0).tolist()) for row in draws]
    assert np.mean([low <= win - loss <= high for low, high in found]) > 0.92
    assert np.mean([high - low for low, high in found]) < 0.5
