"""Attention with any rules on any device, a block of queries at a time."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .numerics import eager, wide
from .rules import Mask, Rules


class Tile(NamedTuple):
    """A block of queries, and the keys that any of them may see."""

    rows: slice  # of the T queries
    keys: Any  # of the S keys: a slice, or their positions if there is a gap after the sinks
    indices: tuple[Tensor, Tensor, Tensor, Tensor]  # b, h, i, j, broadcasting to (B, H, rows, keys)


def block_rows(q: Tensor) -> int:
    return 256 if q.is_cuda else 64


def tiles(q: Tensor, S: int, mask: Mask, size: int) -> Iterator[Tile]:
    B, H, T, _ = q.shape
    b, h, positions = (torch.arange(n, device=q.device) for n in (B, H, S))
    starts = range(0, T, size)
    firsts = [0] * len(starts)
    if mask.window is not None or mask.document_starts is not None:
        leading = positions[S - T :: size]  # no later query of a block sees further back
        firsts = torch.atleast_2d(mask.first(slice(None), leading)).amin(0).tolist()
    for start, first in zip(starts, firsts, strict=True):
        rows = slice(start, min(start + size, T))
        end = S - T + rows.stop
        keys: Any = slice(first if first > mask.n_sink else 0, end)
        if first > mask.n_sink > 0:
            keys = torch.cat([positions[: mask.n_sink], positions[first:end]])
        i, j = positions[S - T + start : end, None], positions[keys]
        yield Tile(rows, keys, (b[:, None, None, None], h[:, None, None], i, j))


def tile_logits(q: Tensor, k: Tensor, tile: Tile) -> Tensor:
    return (q[:, :, tile.rows] * q.size(3) ** -0.5) @ k[:, :, tile.keys].mT


def tile_weights(logits: Tensor, tile: Tile, rules: Rules) -> tuple[Tensor, Tensor | None]:
    """The plain form of attention: a tile's weights and, if needed, each query's log-sum-exp."""
    if rules.score is not None:
        logits = rules.score(logits, *tile.indices).to(logits.dtype).expand_as(logits)
    seen = rules.mask.sees(*tile.indices)
    # Rules can hide every key. That query gets no weights, where -inf would give it NaN.
    may_be_blind = bool(rules.mask.rules) and rules.weigh is None
    logits = logits.where(seen, torch.finfo(logits.dtype).min if may_be_blind else -math.inf)
    if rules.weigh is None:
        weights = logits.softmax(-1)
        F.threshold(weights.data, 1e-20, 0, inplace=True)  # denormals are slow, backwards too
    else:
        weights = rules.weigh(logits)
    if may_be_blind or rules.weigh is not None:
        weights = weights.where(seen, 0)
    return weights, None if rules.kept_share is None else logits.logsumexp(-1)


def dropped(weights: Tensor, p: float, seed: int) -> Tensor:
    if not p:
        return weights
    generator = torch.Generator(weights.device).manual_seed(seed)
    return weights * torch.empty_like(weights).bernoulli_(1 - p, generator=generator).div_(1 - p)


class PortableCut(torch.autograd.Function):
    """A tile's part of q, k and v, and the whole three for the next tile. So the tiles add their
    gradients into one tensor, where plain slicing would make one of the full size for each."""

    @staticmethod
    def forward(ctx: Any, tile: Tile, *whole: Tensor) -> tuple[Tensor, ...]:
        ctx.places = tile.rows, tile.keys, tile.keys
        return *(t[:, :, place] for t, place in zip(whole, ctx.places, strict=True)), *whole

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        for place, part, whole in zip(ctx.places, grads[:3], grads[3:], strict=True):
            whole[:, :, place] += part
        return None, *grads[3:]


@eager
def portable(q: Tensor, k: Tensor, v: Tensor, rules: Rules, p: float) -> tuple[Tensor, Tensor]:
    """The output, and each query's log-sum-exp if the rules need it. No weights are kept: the
    backward pass makes each tile's again."""
    seed = int(torch.randint(2**30, ())) if p else 0

    def attend(tile: Tile, *whole: Tensor) -> tuple[Tensor, ...]:
        q, k, v, *rest = PortableCut.apply(tile, *whole)
        with torch.autocast(q.device.type, enabled=False):
            weights, log_sum = tile_weights((q * q.size(3) ** -0.5) @ k.mT, tile, rules)
            y = dropped(weights, p, seed + tile.rows.start) @ v
        return y, y.new_zeros(y.shape[:3]) if log_sum is None else log_sum, *rest

    run = partial(checkpoint, attend, use_reentrant=False) if torch.is_grad_enabled() else attend
    # With dropout the tiles' shapes ignore the documents, or a sequence would move others' draws.
    mask = rules.mask._replace(document_starts=None) if p else rules.mask
    whole, ys, log_sums = [wide(t).contiguous() for t in (q, k, v)], [], []
    for tile in tiles(q, k.size(2), mask, block_rows(q)):
        y, log_sum, *whole = run(tile, *whole)
        ys.append(y)
        log_sums.append(log_sum)
    return torch.cat(ys, dim=2), torch.cat(log_sums, dim=2)
