"""A network's FLOPs."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tests import runs
from tests.models import BACKBONE, tokens
from xsagpt.configurator import Settings
from xsagpt.model import GPT, GPTConfig
from xsagpt.net.loss import head_loss
from xsagpt.training import costs, work


def test_a_second_target_is_counted(monkeypatch):
    def twice(self, hidden, targets):
        return head_loss(self, hidden, targets) + head_loss(self, hidden, targets.roll(-1, 1))

    config = GPTConfig(n_layer=1, n_head=2, n_embd=16, block_size=8, vocab_size=128)
    once = work.flops_per_token(config)
    monkeypatch.setattr(GPT, "training_loss", twice)
    assert work.flops_per_token(config) == once + 6 * 16 * 128


def test_the_flops_are_those_that_torch_counts():
    s = Settings(**runs.TINY | BACKBONE | {"window": None, "document_mask": False})
    model, idx = GPT(s.model_config(256)), tokens(1, 16)
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        model(idx)[0].sum().backward()
    counts = counter.get_flop_counts()["Global"]
    dense = counts[torch.ops.aten.mm] + counts[torch.ops.aten.bmm] / 2  # the causal half
    assert 16 * costs.size_of(model).flops_per_token == dense
