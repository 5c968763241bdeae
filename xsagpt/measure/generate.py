"""Sampling with the KV cache."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from weakref import WeakSet

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xsagpt.checks.check import decoding_fault
from xsagpt.model import GPT, LayerCache
from xsagpt.system.console import UserError

can_decode: WeakSet[GPT] = WeakSet()  # the models that have been tried


def require_cache(model: GPT) -> None:
    """Refuse a variant that gives other logits from the cache than from the whole sequence."""
    if model not in can_decode:
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False), torch.no_grad():
            fault = decoding_fault(model.config)
        if fault:
            raise UserError(
                f"attn_mode={model.config.attn_mode} cannot decode from the cache: {fault}. "
                "docs/new-variant.md says how a variant remembers earlier positions."
            )
        can_decode.add(model)


def cache_for(model: GPT, tokens: int) -> list[LayerCache]:
    """An empty cache for so many tokens. A pretrained model's whole context can take gigabytes."""
    require_cache(model)
    cache = model.new_cache()
    for layer in cache:
        layer.capacity = min(layer.capacity, model.config.n_sink + tokens)
    return cache


def pick(
    logits: Tensor, temperature: float, top_k: int, generator: torch.Generator | None
) -> Tensor:
    """(B, V) -> (B, 1). Drawn on the CPU, so that a seed means the same on every device."""
    if temperature == 0:
        return logits.argmax(-1, keepdim=True)
    best, ids = logits.float().topk(min(top_k or logits.size(-1), logits.size(-1)))
    temperature = max(temperature, torch.finfo(best.dtype).tiny)  # or it would round to 0
    weights = ((best - best[:, :1]).cpu() / temperature).softmax(-1)
    return ids.gather(1, torch.multinomial(weights, 1, generator=generator).to(ids.device))


def threaded_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    """One row times a matrix, as a batch of slices of the matrix. Decoding is bound by reading the
    weights, and a BLAS may leave a matrix-vector product to one core."""
    weight = layer.weight
    if x.numel() != weight.size(1):
        return F.linear(x, weight, layer.bias)
    slices = weight.unflatten(0, (math.gcd(len(weight), 16), -1))
    y = torch.bmm(x.reshape(1, 1, -1).expand(len(slices), 1, -1), slices.mT).view(*x.shape[:-1], -1)
    return y if layer.bias is None else y + layer.bias.to(y.dtype)


@contextmanager
def threaded(layers: list[nn.Linear]) -> Iterator[None]:
    for layer in layers:
        vars(layer)["forward"] = partial(threaded_linear, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


@torch.inference_mode()
def generate(
    model: GPT,
    idx: Tensor,
    max_new_tokens: int,
    temperature: float = 1.0,
    top_k: int = 0,
    generator: torch.Generator | None = None,
) -> Iterator[Tensor]:
    """Continue idx (B, T), yielding (B, 1) at a time. Temperature 0 is greedy; top_k 0 is off."""
    if (last := int(idx.max())) >= model.config.vocab_size:  # a chat template can put one there
        raise UserError(f"the prompt holds id {last}, which the model does not have")
    block_size, new = model.config.block_size, idx
    cache = cache_for(model, idx.size(1) + max_new_tokens)
    linears = [m for m in model.modules() if type(m) is nn.Linear]
    large = [m for m in linears if idx.is_cpu and m.weight.numel() >= 2**18]
    for _ in range(max_new_tokens):
        with threaded(large):
            if idx.size(1) > block_size:  # the window slides, which changes every cached key
                hidden = model.hidden(idx[:, -block_size:])
            else:
                hidden = model.hidden(new, cache)
            new = pick(model.logits(hidden[:, -1]), temperature, top_k, generator)
        idx = torch.cat([idx, new], dim=1)
        yield new
