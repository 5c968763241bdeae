"""Beam search from the cache, for a batch of sentences at once. K is the beam's size."""

import torch
from torch import Tensor

from xsagpt.net.cache import LayerCache
from xsagpt.net.numerics import wide

from .model import END, PAD, START, Translator


def reorder(cache: list[LayerCache], parents: Tensor) -> None:
    """Each beam takes over its parent's past. The beams of a sentence share their source."""
    for layer in cache:
        for name, buffer in layer.buffers.items():
            if name != "source_heads":
                buffer[:, :, : layer.length] = buffer[parents, :, : layer.length]


def beam_bytes(model: Translator, source_length: int) -> int:
    """Roughly what one beam holds in float32: each layer's keys and values, of the source and of
    the target's cache, and four arrays of scores over the vocabulary."""
    c = model.config
    keys = c.n_layer * (source_length + c.block_size) * c.n_head * c.head_size
    return 4 * (2 * keys + 4 * c.vocab_size)


@torch.no_grad()
def beam_search(model: Translator, source: Tensor, K: int, penalty: float) -> list[list[int]]:
    """source (B, S) -> the words of each translation. Beams are ranked by their log-probability
    over length ** penalty. One that has ended keeps its rank, until others pass it."""
    B, device = len(source), source.device
    encoded = {name: x.repeat_interleave(K, 0) for name, x in model.encode(source).items()}
    longest = (2 * encoded["lengths"] + 10).clamp_max(model.config.block_size)  # END included
    cache, tokens = model.new_cache(), torch.full((B * K, 1), START, device=device)
    totals = torch.full((B * K,), -torch.inf, device=device)
    totals[::K] = 0  # or all beams would make the same choices
    ended = torch.zeros(B * K, dtype=torch.bool, device=device)
    while not ended.all():
        hidden = model.decode(tokens[:, -1:], encoded, cache)[:, 0]
        log_p = wide(model.logits(hidden)).log_softmax(-1)  # (B K, V)
        if log_p.isnan().any():
            raise FloatingPointError("the model's logits are not finite")
        log_p[:, [PAD, START]] = -torch.inf
        log_p[tokens.size(1) >= longest, END + 1 :] = -torch.inf
        log_p[ended] = -torch.inf
        log_p[ended, PAD] = 0
        lengths = (tokens != PAD).sum(1) - ended.long()  # with the next token, and without START
        candidates = totals[:, None] + log_p
        best = (candidates / lengths[:, None] ** penalty).view(B, -1).topk(K).indices  # (B, K)
        parents = (best // log_p.size(1) + K * torch.arange(B, device=device)[:, None]).flatten()
        words = (best % log_p.size(1)).flatten()
        totals = candidates[parents, words]
        tokens = torch.cat([tokens[parents], words[:, None]], dim=1)
        ended = (words <= END) | totals.isinf()
        reorder(cache, parents)
    return [[word for word in row if word > END] for row in tokens[::K].tolist()]
