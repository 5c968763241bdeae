"""Which back end a layer is given."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import BlockMask

from tests.models import lively
from xsagpt import model as network
from xsagpt.kernels import choose, flex
from xsagpt.kernels.trial import trials
from xsagpt.model import ATTENTION, GPTConfig
from xsagpt.net import ops
from xsagpt.net.rules import Mask

CPU = torch.device("cpu")
SMALL = {"n_layer": 2, "n_head": 2, "n_embd": 16, "vocab_size": 70}


@given(
    length=st.integers(1, 700),
    window=st.sampled_from([None, 1, 100, 128, 300]),
    n_sink=st.sampled_from([0, 1, 130]),
    ends=st.sets(st.integers(0, 699), max_size=4),
)
def test_flex_attentions_blocks_cover_the_mask(length, window, n_sink, ends):
    i = torch.arange(length)
    starts = torch.stack([(i * torch.isin(i, torch.tensor([*ends]))).cummax(0).values, 0 * i])
    mask = Mask(window, n_sink, starts)
    seen = mask.sees(torch.arange(2)[:, None, None], None, i[:, None], i)
    blocks = flex.block_mask(mask, length, torch.device("cpu"))
    whole = BlockMask.from_kv_blocks(blocks.full_kv_num_blocks, blocks.full_kv_indices)
    needed, whole = (
        b.to_dense()[:, 0][:, i[:, None] // 128, i // 128] > 0 for b in (blocks, whole)
    )
    assert not (seen & ~needed).any() and not (whole & ~seen).any()
    grid = F.max_pool2d(seen.float(), 128, ceil_mode=True) > 0
    assert grid.equal(blocks.to_dense()[:, 0] > 0)


@pytest.mark.parametrize(
    ("mode", "refused"), [("forget", True), ("shaw", True), ("local", True), ("xsa", False)]
)
def test_deterministic_runs_keep_learned_logits_out_of_flex_attention(mode, refused):
    """FlexAttention adds up the gradients of what a score function reads with atomics."""
    model = lively(torch.float32, attn_mode=mode, window=4)
    (trial,), _ = trials(model.config, CPU)
    ((*_, rules),) = trial.calls()
    assert bool(choose.flex_refusal(rules, trial.x, 0.0, deterministic=True)) == refused
    assert not choose.flex_refusal(rules, trial.x, 0.0, deterministic=False)


@pytest.mark.parametrize("too_large", [0, 2, len(flex.BY_TILE_SIZE)])
def test_flex_attention_takes_the_first_tiles_that_fit(too_large):
    """`make rehearse` compiles them, for shaw and for diff with document_mask."""
    config = lively(attn_mode="shaw").config
    (trial,), _ = trials(config, CPU)

    def compile_(backend, *_, **__):
        if backend in flex.BY_TILE_SIZE[:too_large]:
            raise RuntimeError("out of resource: shared memory, Required: 262144")
        return backend

    trial.agreeing = compile_
    if too_large < len(flex.BY_TILE_SIZE):
        assert choose.try_flex(trial, config, torch.bfloat16) is flex.BY_TILE_SIZE[too_large]
    else:
        with pytest.raises(RuntimeError, match="smallest tiles"):
            choose.try_flex(trial, config, torch.bfloat16)


@pytest.mark.parametrize("test", [choose.try_flex, choose.try_triton])
def test_a_t4_is_not_given_tritons_kernels(test, monkeypatch):
    config = lively(attn_mode="local", head_dim=16).config
    (trial,), _ = trials(config, CPU)
    trial.agreeing = lambda backend, *_, **__: backend
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    assert test(trial, config, torch.float16) in (flex.attention, choose.in_triton)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
    with pytest.raises(choose.Unsuited, match="no tensor cores"):
        test(trial, config, torch.float16)


def test_an_idea_that_rules_out_a_narrow_copy_is_tried_at_its_own_size(monkeypatch):
    class Mine(ATTENTION["local"]):
        def change_output(self, y, own, inputs):
            assert self.config.vocab_size == 100
            return y + inputs.x.view(2, 400, 2, 80).transpose(1, 2)

    monkeypatch.setitem(ATTENTION, "mine", Mine)
    config = GPTConfig(
        attn_mode="mine", n_layer=2, n_head=2, n_embd=160, block_size=400, vocab_size=100
    )
    state = torch.get_rng_state()
    chosen = choose.choose_backends(config, CPU, torch.float32, compiled=False)
    assert chosen == [choose.by_hand, ops.attention] and torch.get_rng_state().equal(state)


def test_an_edited_gaussian_turns_the_hand_written_gradient_off(monkeypatch, capsys):
    def backend(**given):
        config = GPTConfig(**SMALL | {"attn_mode": "local", "block_size": 80} | given)
        return choose.choose_backends(config, torch.device("cpu"), torch.float32, False)[0]

    assert backend() is backend(attn_mode="diff+local+xsa", value_residual=True) is choose.by_hand
    assert backend(window=5) is backend(attn_mode="local+forget") is ops.attention
    assert not capsys.readouterr().err
    plain = network.Gaussian.__call__
    monkeypatch.setattr(network.Gaussian, "__call__", lambda *a: 1.0001 * plain(*a))
    assert backend() is ops.attention
    assert "differs from model.py" in capsys.readouterr().err
