"""Sampling from a model."""

import pytest
import torch
from torch.testing import assert_close

from tests.models import lively, tokens
from tests.runs import train
from xsagpt import sample
from xsagpt.measure.generate import generate, threaded_linear
from xsagpt.model import ATTENTION

modes = pytest.mark.parametrize("mode", ATTENTION)


@modes
def test_sampling_past_block_size_matches_the_uncached_pass(mode):
    model, idx = lively(attn_mode=mode, block_size=8, n_sink=2), tokens(2, 5)
    with torch.no_grad():
        model.lm_head.weight[70:] = 1000 * torch.randn(58, 24)  # padding ids would win
    for new in generate(model, idx, 9, temperature=0):
        assert new.equal(model(idx[:, -8:])[0][:, -1:].argmax(-1))
        idx = torch.cat([idx, new], 1)
    assert torch.cat(list(generate(model, idx, 50, temperature=5))).max() < 70


def test_temperature_and_top_k():
    model, idx = lively(), tokens(1, 3)
    with torch.no_grad():
        best, ids = model(idx)[0][0, -1].topk(3)
    drawn = next(generate(model, idx.expand(4000, -1), 1, temperature=0.5, top_k=3))
    shares = (drawn == ids).double().mean(0)
    assert shares.sum() == pytest.approx(1)
    assert next(generate(model, idx, 1, temperature=1e-300)) == ids[0]
    assert_close(shares, (best / 0.5).softmax(0), atol=0.03, rtol=0)


@pytest.mark.parametrize("shape", [(1, 12), (1, 1, 12), (2, 3, 12)])
def test_the_threaded_product_is_the_layers_own(shape):
    layer, x = torch.nn.Linear(12, 40), torch.randn(shape)
    assert_close(threaded_linear(layer, x), layer(x))


def test_sample_is_seeded_and_survives_half_a_character(capsys):
    train(max_iters=1)

    def text(seed):
        capsys.readouterr()
        sample.main(["out", "--start=雪", "--max_new_tokens=60", f"--seed={seed}"])
        return capsys.readouterr().out

    assert text(1) == text(1) != text(2)
    assert text(1).startswith("雪")
    assert "\ufffd" in text(1)
