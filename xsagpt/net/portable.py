"""Attention with any rules on any device, a block of queries at a time."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from .numerics import eager, wide
from .rules import Mask, Rules


class Tile(NamedTuple):
    """A block of queries, and the keys that any of them may see."""

    rows: slice  # of the T queries
    keys: Any  # of the S keys: a slice, or their positions if there is a gap after the sinks
    indices: tuple[Tensor, Tensor, Tensor, Tensor]  # b, h, i, j, broadcasting to (B, H, rows, keys)


def tile_rows(device: str) -> int:
    return 256 if device == "cuda" else 64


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


class Captured(TorchFunctionMode):
    """Notes the tensors that need gradients among those that a score function reads from its
    closure. Later it can run that function on stand-ins for them."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[int, Tensor] = {}
        self.stand_ins: dict[int, Tensor] | None = None

    def swap(self, x: Tensor) -> Tensor:
        if self.stand_ins is not None:
            return self.stand_ins.get(id(x), x)
        if x.requires_grad:
            self.tensors[id(x)] = x
            return x.detach()
        return x

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, self.swap, (args, kwargs or {}))
        return func(*args, **kwargs)


@eager
def portable(q: Tensor, k: Tensor, v: Tensor, rules: Rules, p: float) -> tuple[Tensor, Tensor]:
    """The output, and each query's log-sum-exp if the rules need it."""
    q, k, v = (wide(t).contiguous() for t in (q, k, v))
    captured = Captured()
    if torch.is_grad_enabled():
        with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
            tile = next(tiles(q[:, :, -1:], k.size(2), Mask(), 1))
            logits = tile_logits(q[:, :, -1:], k, tile)
            with captured:
                tile_weights(logits, tile, rules)
    seed = int(torch.randint(2**30, ())) if p else 0
    return Portable.apply(rules, p, seed, captured, q, k, v, *captured.tensors.values())


def portable_tiles(q: Tensor, S: int, mask: Mask, p: float) -> Iterator[Tile]:
    """With dropout their shapes ignore the documents, or a sequence would move others' draws."""
    return tiles(q, S, mask._replace(document_starts=None) if p else mask, tile_rows(q.device.type))


def dropped(weights: Tensor, p: float, seed: int) -> Tensor:
    if not p:
        return weights
    generator = torch.Generator(weights.device).manual_seed(seed)
    return weights * torch.empty_like(weights).bernoulli_(1 - p, generator=generator).div_(1 - p)


class Portable(torch.autograd.Function):
    """The backward pass makes each tile's weights again, and autograd differentiates only those.

    `checkpoint` around each tile is shorter, but makes shaw's step 7% slower at a length of 1,024.
    """

    @staticmethod
    def forward(
        ctx: Any, rules: Rules, p: float, seed: int, captured: Captured, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*tensors)
        ctx.arguments = rules, p, seed, captured
        q, k, v = tensors[:3]
        y, log_sum = q.new_empty(*q.shape[:3], v.size(3)), q.new_zeros(q.shape[:3])
        with torch.autocast(q.device.type, enabled=False):
            for tile in portable_tiles(q, k.size(2), rules.mask, p):
                weights, sums = tile_weights(tile_logits(q, k, tile), tile, rules)
                y[:, :, tile.rows] = (
                    dropped(weights, p, seed + tile.rows.start) @ v[:, :, tile.keys]
                )
                if sums is not None:
                    log_sum[:, :, tile.rows] = sums
        return y, log_sum

    @staticmethod
    @eager
    def backward(ctx: Any, dy: Tensor, dlog_sum: Tensor) -> tuple[Tensor | None, ...]:
        rules, p, seed, captured = ctx.arguments
        q, k, v, *others = (t.detach() for t in ctx.saved_tensors)
        dq, dk, dv, *dothers = (torch.zeros_like(t) for t in (q, k, v, *others))
        others = [t.requires_grad_() for t in others]
        captured.stand_ins = dict(zip(captured.tensors, others, strict=True))
        dy, scale = dy.contiguous(), q.size(3) ** -0.5
        with torch.autocast(q.device.type, enabled=False):
            for tile in portable_tiles(q, k.size(2), rules.mask, p):
                rows, keys = tile.rows, tile.keys
                logits = tile_logits(q, k, tile).requires_grad_()
                with torch.enable_grad(), captured if others else nullcontext():
                    weights, sums = tile_weights(logits, tile, rules)
                    weights = dropped(weights, p, seed + rows.start)
                dv[:, :, keys] += weights.mT @ dy[:, :, rows]
                if not weights.requires_grad:  # weights that are the same whatever the logits
                    continue
                outputs, grads = [weights], [dy[:, :, rows] @ v[:, :, keys].mT]
                if sums is not None:
                    outputs.append(sums)
                    grads.append(dlog_sum[:, :, rows])
                dlogits, *new = torch.autograd.grad(
                    outputs, [logits, *others], grads, materialize_grads=True
                )
                dq[:, :, rows] = dlogits @ k[:, :, keys] * scale
                dk[:, :, keys] += dlogits.mT @ (q[:, :, rows] * scale)
                for total, part in zip(dothers, new, strict=True):
                    total += part
        return None, None, None, None, dq, dk, dv, *dothers
