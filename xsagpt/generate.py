"""Sampling with the KV cache."""

from collections.abc import Iterator

import torch
from torch import Tensor

from xsagpt.model import GPT


def pick(
    logits: Tensor, temperature: float, top_k: int, generator: torch.Generator | None
) -> Tensor:
    """(B, V) -> (B, 1). Drawn on the CPU, so that a seed means the same on every device."""
    if temperature == 0:
        return logits.argmax(-1, keepdim=True)
    best, ids = logits.float().topk(min(top_k or logits.size(-1), logits.size(-1)))
    weights = ((best - best[:, :1]).cpu() / temperature).softmax(-1)
    return ids.gather(1, torch.multinomial(weights, 1, generator=generator).to(ids.device))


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
    block_size, cache, new = model.config.block_size, model.new_cache(), idx
    for _ in range(max_new_tokens):
        if idx.size(1) > block_size:  # the window slides, which changes every cached key
            hidden = model.hidden(idx[:, -block_size:])
        else:
            hidden = model.hidden(new, cache)
        new = pick(model.logits(hidden[:, -1]), temperature, top_k, generator)
        idx = torch.cat([idx, new], dim=1)
        yield new
