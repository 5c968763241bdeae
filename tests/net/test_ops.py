"""Attention's dropout."""

import pytest
import torch
from torch.testing import assert_close

from xsagpt.net import ops
from xsagpt.net.rules import Mask, Rules


@pytest.mark.parametrize("length", [40, 255, 256])
@pytest.mark.parametrize("window", [None, 30])
def test_dropout_gives_a_map_one_mask_for_all_of_a_wide_value(length, window):
    q, k, half = torch.randn(3, 1, 2, length, 8)
    rules = Rules(Mask(window))
    y, plain = (ops.attention(q, k, half.repeat(1, 1, 1, 2), rules, p) for p in (0.5, 0.0))
    assert_close(y[..., :8], y[..., 8:])
    assert (y - plain).abs().mean() > 0.05
