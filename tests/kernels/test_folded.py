"""Score functions that fold into the keys, against the dense formula in float64."""

import pytest
import torch

from xsagpt.kernels.choose import choose_backends
from xsagpt.kernels.folded import can_fold, folded
from xsagpt.model import ATTENTION, Attention, GPTConfig
from xsagpt.net import ops
from xsagpt.net.rules import Mask, Rules

B, H, T, D = 2, 3, 21, 4
TABLE = torch.randn(B, T, H, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
SLOPES = TABLE[0, 0]
FOLD = {
    "forget": lambda t: lambda z, b, h, i, j: z + (t[b, i, h] - t[b, j, h]),
    "alibi": lambda t: lambda z, b, h, i, j: z - t[0, 0, h] * (i - j),
}
DO_NOT = {
    "cap": lambda z, b, h, i, j: z.clamp_max(1e6),
    "temperature": lambda z, b, h, i, j: z * SLOPES[h],
    "twice": lambda z, b, h, i, j: z + z,
    "no logit": lambda z, b, h, i, j: TABLE[b, j, h],
    "a query's own slope": lambda z, b, h, i, j: z - TABLE[b, i, h] * (i - j),
    "clipped distance": lambda z, b, h, i, j: z - (i - j).clamp_max(10**6),
    "in place": lambda z, b, h, i, j: z + (i - j).add_(i * j),
    "noise": lambda z, b, h, i, j: z + torch.rand(j.shape),
}


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("name", FOLD)
def test_outputs_and_gradients_are_the_dense_formulas(name, window):
    torch.manual_seed(0)
    q, k = torch.randn(2, B, H, T, D, dtype=torch.float64).requires_grad_()
    v, dy = torch.randn(2, B, H, T, 2 * D, dtype=torch.float64).requires_grad_()
    table = TABLE.clone().requires_grad_()
    rules = Rules(Mask(window), FOLD[name](table))
    assert can_fold(rules, q)
    b, h, i, j = torch.meshgrid(*map(torch.arange, (B, H, T, T)), indexing="ij")
    logits = rules.score(q @ k.mT / D**0.5, b, h, i, j)
    dense = logits.masked_fill((j > i) | (i - j >= (window or T)), -torch.inf).softmax(-1) @ v
    found, expected = (
        [y, *torch.autograd.grad(y, [q, k, v, table], dy)]
        for y in (folded(q, k, v, rules, 0.0), dense)
    )
    torch.testing.assert_close(found, expected, atol=1e-10, rtol=0)


@pytest.mark.parametrize("name", DO_NOT)
def test_no_other_score_function_is_folded(name):
    assert not can_fold(Rules(None, DO_NOT[name]), torch.zeros(B, H, T, D))


def test_a_score_function_that_changes_its_kind_stops_the_run():
    q = torch.ones(B, H, T, D)
    with pytest.raises(RuntimeError, match="no longer of the kind"):
        folded(q, q, q, Rules(None, DO_NOT["twice"]), 0.0)


@pytest.mark.parametrize(("mode", "backend"), [("forget", folded), ("shaw", ops.attention)])
def test_an_idea_gets_it_unasked(mode, backend):
    config = GPTConfig(attn_mode=mode, n_layer=2, n_embd=16, n_head=2, block_size=24, vocab_size=9)
    assert choose_backends(config, torch.device("cpu"), torch.float32, True) == [backend] * 2


def test_each_layer_answers_for_itself(monkeypatch):
    class Mine(Attention):
        def __init__(self, config, layer):
            super().__init__(config, layer)
            self.layer = layer

        def change_logits(self, inputs):
            return DO_NOT["cap"] if self.layer == 1 else FOLD["alibi"](TABLE)

    monkeypatch.setitem(ATTENTION, "mine", Mine)
    config = GPTConfig(attn_mode="mine", n_layer=3, n_embd=16, n_head=2, block_size=24)
    chosen = choose_backends(config, torch.device("cpu"), torch.float32, True)
    assert chosen == [folded, ops.attention, folded]
