"""A causal softmax with wide values or with local's Gaussian, differentiated by hand."""

import math
import re
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .numerics import wide
from .portable import tile_rows

# Of custom operators, which torch.compile calls without unrolling their loops.
_LIBRARY = re.sub(r"\W", "_", __name__)


def causal_in_blocks(q: Tensor, k: Tensor, v: Tensor, p: float, *gaussian: Tensor) -> Tensor:
    return blocked_attention([wide(t).contiguous() for t in (q, k, v, *gaussian)], p)[0]


def causal_blocks(q: Tensor, k: Tensor, gaussian: list[Tensor]) -> Iterator[tuple[Any, ...]]:
    """For each block of queries: its rows, the keys it sees, its logits (B, H, rows, keys) and,
    given a Gaussian's centre and width, the (j - centre) / width that went into them."""
    T, S, size = q.size(2), k.size(2), tile_rows(q.device.type)
    j, distance = torch.arange(S, device=q.device, dtype=q.dtype), None
    future = torch.full((size, size), -math.inf, device=q.device).triu(1)
    for start in range(0, T, size):
        n = min(size, T - start)
        rows, keys = slice(start, start + n), slice(S - T + start + n)
        logits = (q[:, :, rows] * q.size(3) ** -0.5) @ k[:, :, keys].mT
        logits[..., -n:] += future[:n, :n]
        if gaussian:
            centre, width = (t[:, :, rows, None] for t in gaussian)
            distance = (j[keys] - centre).div_(width)
            logits.addcmul_(distance, distance, value=-2)
        yield rows, keys, logits, distance


def softmax_and_dropout(logits: Tensor, p: float, seed: Tensor) -> tuple[Tensor, Tensor]:
    """A block's attention weights, before dropout and after it."""
    weights = F.threshold(logits.softmax(-1), 1e-20, 0, inplace=True)  # denormals are slow
    if not p:
        return weights, weights
    generator = torch.Generator(logits.device).manual_seed(int(seed) + logits.size(3))
    return weights, logits.bernoulli_(1 - p, generator=generator).div_(1 - p).mul_(weights)


@torch.library.custom_op(f"{_LIBRARY}::blocked_attention", mutates_args=())
def blocked_attention(inputs: list[Tensor], p: float) -> tuple[Tensor, Tensor]:
    """[q, k, v], or [q, k, v, centre, width] -> causal attention, and the seed of its dropout."""
    q, k, v, *gaussian = inputs
    y = q.new_empty(*q.shape[:3], v.size(3))
    seed = torch.randint(2**30, ()) if p else torch.tensor(0)
    with torch.autocast(q.device.type, enabled=False):
        for rows, keys, logits, _ in causal_blocks(q, k, gaussian):
            y[:, :, rows] = softmax_and_dropout(logits, p, seed)[1] @ v[:, :, keys]
    return y, seed


@torch.library.custom_op(f"{_LIBRARY}::blocked_gradients", mutates_args=())
def blocked_gradients(dy: Tensor, saved: list[Tensor], p: float) -> list[Tensor]:
    """Recompute each block's weights, so that no T x T matrix is kept for the backward pass."""
    y, seed, q, k, v, *gaussian = saved
    dq, dk, dv, *dgaussian = grads = [t.new_zeros(t.shape) for t in saved[2:]]
    mean, scale = (dy * y).sum(-1, keepdim=True), q.size(3) ** -0.5
    with torch.autocast(q.device.type, enabled=False):
        for rows, keys, logits, distance in causal_blocks(q, k, gaussian):
            weights, kept = softmax_and_dropout(logits, p, seed)
            dv[:, :, keys] += kept.mT @ dy[:, :, rows]
            ds = (dy[:, :, rows] @ v[:, :, keys].mT).mul_(kept)
            ds.addcmul_(weights, mean[:, :, rows], value=-1)  # the gradient of the logits
            dq[:, :, rows] = ds @ k[:, :, keys] * scale
            dk[:, :, keys] += ds.mT @ (q[:, :, rows] * scale)
            for grad in dgaussian:  # 4 ds distance / width; for the width, times distance again
                grad[:, :, rows] = 4 * ds.mul_(distance).sum(-1) / gaussian[1][:, :, rows]
    return grads


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[0])
    ctx.p = inputs[1]


blocked_attention.register_fake(
    lambda t, p: (t[0].new_empty(*t[0].shape[:3], t[2].size(3)), torch.empty((), dtype=torch.long))
)
blocked_gradients.register_fake(lambda dy, saved, p: [t.new_empty(t.shape) for t in saved[2:]])
blocked_attention.register_autograd(
    lambda ctx, dy, _: (blocked_gradients(dy.contiguous(), list(ctx.saved_tensors), ctx.p), None),
    setup_context=_keep_for_backward,
)
