"""The small copy of a network, and the check that is run on it before training."""

from dataclasses import dataclass

import pytest
import torch

from xsagpt.model import ATTENTION, Attention, GPTConfig
from xsagpt.training.miniature import NoMiniature, miniature, random_tokens


def test_a_miniature_is_small_seeded_and_leaves_the_random_state_alone():
    config = GPTConfig(attn_mode="xsa", xsa_gate=True, attn_layers=(7,), n_sink=2, dropout=0.1)
    state = torch.get_rng_state()
    first = miniature(config)
    assert torch.get_rng_state().equal(state)
    torch.manual_seed(1)
    torch.testing.assert_close(miniature(config).state_dict(), first.state_dict(), rtol=0, atol=0)
    assert sum(p.numel() for p in first.parameters()) < 2e6
    (name,) = (name for name in first.state_dict() if "xsa_alpha" in name)
    assert name.startswith("transformer.h.7.")
    assert first.state_dict()[name].all()
    assert (random_tokens(first.config, 3) == first.config.vocab_size - 1).sum() == 6


def test_a_miniature_keeps_the_sizes_that_a_new_setting_needs(monkeypatch):
    @dataclass(kw_only=True)
    class Config(GPTConfig):
        top_keys: int = 40

    class TopKeys(Attention):
        def attend(self, q, k, v, inputs):
            k.topk(self.config.top_keys, dim=2)
            return super().attend(q, k, v, inputs)

    monkeypatch.setitem(ATTENTION, "top", TopKeys)
    small = miniature(Config(attn_mode="top", block_size=48)).config
    assert (small.top_keys, small.block_size, small.head_size) == (40, 48, 8)
    with pytest.raises(NoMiniature, match="out of range"):
        miniature(Config(attn_mode="top", block_size=36, n_embd=24))
