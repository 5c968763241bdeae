"""A network's FLOPs and decoding state, from running it on tensors that have only shapes.

So each mixer brings its own, with no formula to write. Where shapes depend on the data, as in a
mixture of experts, there is no telling, and none is claimed.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from xsagpt.model import GPT, GPTConfig
from xsagpt.training.activations import skeleton


class CountedSoftmax:
    """A back end that computes nothing, and counts only the keys that a query sees."""

    def __init__(self) -> None:
        self.flops = 0.0

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, rules: Any, *_: Any) -> Tensor:
        rules.followed, keys = True, k.size(2)
        seen: float = keys  # by the average query
        if hasattr(rules.mask, "window"):  # causal
            window = min(rules.mask.window or keys, keys)
            seen = window - window**2 / (2 * keys)
        self.flops += 2 * q.shape[:3].numel() * seen * (q.size(3) + v.size(3))
        return v.new_empty(*q.shape[:3], v.size(3))


@contextmanager
def hollow(config: GPTConfig, softmax: CountedSoftmax) -> Iterator[tuple[GPT, Tensor]]:
    """The network, and one sequence of the full length."""
    model = skeleton(config).eval()
    model.backends = [softmax] * len(model.backends)
    with FakeTensorMode(allow_non_fake_inputs=True):  # on "cpu", since autocast refuses "meta"
        model._apply(lambda t: torch.empty(t.shape, dtype=t.dtype))
        yield model, torch.zeros(1, config.block_size, dtype=torch.long)


@torch.no_grad()
def flops_per_token(config: GPTConfig) -> int | None:
    """Of the matmuls in training, where the backward pass costs twice the forward one."""
    softmax, counter = CountedSoftmax(), FlopCounterMode(display=False)
    try:
        with hollow(config, softmax) as (model, tokens), counter:
            model.hidden(tokens)
    except Exception:  # the user's code, which may raise anything
        return None
    blocks = (counter.get_total_flops() + softmax.flops) / config.block_size
    return round(3 * (blocks + 2 * config.n_embd * config.vocab_size))


@torch.no_grad()
def decoding_state_bytes(config: GPTConfig) -> int | None:
    """What the cache holds of one sequence of the full length, in float32."""
    try:
        with hollow(config, CountedSoftmax()) as (model, tokens):
            model.hidden(tokens, cache := model.new_cache())
    except Exception:
        return None
    kept = [tensor for layer in cache for tensor in layer.buffers.values()]
    return sum(tensor.nbytes for tensor in kept if isinstance(tensor, Tensor))
