"""A network's FLOPs and decoding state, from running it on tensors that have only shapes.

So each mixer brings its own, with no formula to write. Where shapes depend on the data, as in a
mixture of experts, there is no telling, and none is claimed.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from xsagpt.model import GPTConfig
from xsagpt.training.activations import hollow


class CountedSoftmax:
    """A back end that computes nothing, and counts only the keys that a query sees."""

    def __init__(self) -> None:
        self.flops = 0.0

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, rules: Any, p: float) -> Tensor:
        keys = k.size(2)
        seen: float = keys  # by the average query
        if hasattr(rules.mask, "window"):  # causal
            window = min(rules.mask.window or keys, keys)
            seen = window - window**2 / (2 * keys)
        self.flops += 2 * q.shape[:3].numel() * seen * (q.size(3) + v.size(3))
        return v.new_empty(*q.shape[:3], v.size(3))


@torch.no_grad()
def flops_per_token(config: GPTConfig) -> int | None:
    """Of the matmuls in training, where the backward pass costs twice the forward one."""
    softmax, counter = CountedSoftmax(), FlopCounterMode(display=False)
    try:
        with hollow(config, softmax) as model, counter:
            tokens = torch.zeros(1, config.block_size, dtype=torch.long)
            model.training_loss(model.eval().hidden(tokens), tokens)
    except Exception:  # the user's code, which may raise anything
        return None
    padding = 2 * config.n_embd * (len(model.lm_head.weight) - config.vocab_size)
    return round(3 * ((counter.get_total_flops() + softmax.flops) / config.block_size - padding))


@torch.no_grad()
def decoding_state_bytes(config: GPTConfig) -> int | None:
    """What the cache holds of one sequence of the full length, in float32."""
    try:
        with hollow(config, CountedSoftmax()) as model:
            tokens = torch.zeros(1, config.block_size, dtype=torch.long)
            model.eval().hidden(tokens, cache := model.new_cache())
    except Exception:
        return None
    kept = [tensor for layer in cache for tensor in layer.buffers.values()]
    return sum(tensor.nbytes for tensor in kept if isinstance(tensor, Tensor))
