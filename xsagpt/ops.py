"""Memory savers. Each equals the dense formula; a new variant needs to touch neither."""

import math
import re
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def wide(x: Tensor) -> Tensor:
    """x in float32, or in float64 if it already is."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def head_rows(device: str, vocab: int) -> int:
    """Tokens whose logits exist at once: enough to keep the head's matmuls at full speed."""
    return max(256, (2**28 if device == "cuda" else 2**25) // vocab // 256 * 256)


def softmax_in_place(logits: Tensor, counted: Tensor) -> Tensor:
    """Overwrite logits (N, V) with softmax, or 0 where not counted. Returns log-sum-exp (N, 1)."""
    top = wide(logits).amax(-1, keepdim=True)
    exp = (logits - top).exp()
    total = exp.sum(-1, keepdim=True)
    logits.copy_(exp * (counted / total))
    return top + total.log()


class HeadLoss(torch.autograd.Function):
    """Head and cross-entropy, some rows at a time. Making the gradients in the forward pass means
    that the logits are neither kept nor computed twice."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        targets: Tensor,
        buffer: Tensor,
        vocab: int,
        softmax: Any,
    ) -> Tensor:
        w, rows, loss = weight.to(x.dtype), len(buffer), wide(x.new_zeros(()))
        if softmax:
            dx, dw = torch.empty_like(x), loss.new_zeros(w.shape)
        for i in range(0, len(x), rows):
            xs, ts = x[i : i + rows], targets[i : i + rows, None]
            logits = torch.mm(xs, w.T, out=buffer[: len(xs)])
            logits[:, vocab:] = -math.inf
            if not softmax:
                loss += F.cross_entropy(wide(logits), ts[:, 0], ignore_index=-1, reduction="sum")
                continue
            counted, ts = ts >= 0, ts.clamp_min(0)
            log_p = (logits.gather(1, ts) - softmax(logits, counted)) * counted
            loss -= log_p.sum()
            logits.scatter_(1, ts, log_p.expm1().to(x.dtype))  # now the gradient: p - one-hot
            torch.mm(logits, w, out=dx[i : i + rows])
            dw = dw.addmm_(logits.T, xs) if dw.dtype == x.dtype else dw.add_(logits.T @ xs)
        count = (targets >= 0).sum()
        if softmax:
            ctx.save_for_backward(dx, dw, count)
        return loss / count

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dx, dw, count = ctx.saved_tensors
        return wide(dx) * (grad / count), dw.mul_(grad / count), None, None, None, None


def attention_blocks(q: Tensor, k: Tensor, gaussian: list[Tensor]) -> Iterator[tuple[Any, ...]]:
    """For each block of queries: its rows, the keys it sees, its logits (B, H, rows, keys) and,
    given a Gaussian's centre and width, the (j - centre) / width that went into them."""
    T, S, size = q.size(2), k.size(2), 256 if q.is_cuda else 64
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


def weigh(logits: Tensor, p: float, seed: Tensor) -> tuple[Tensor, Tensor]:
    """A block's attention weights, before dropout and after it."""
    weights = F.threshold(logits.softmax(-1), 1e-20, 0, inplace=True)  # denormals are slow
    if not p:
        return weights, weights
    generator = torch.Generator(logits.device).manual_seed(int(seed) + logits.size(3))
    return weights, logits.bernoulli_(1 - p, generator=generator).div_(1 - p).mul_(weights)


# Custom operators, so that torch.compile calls these loops and does not unroll them.
_LIBRARY = re.sub(r"\W", "_", __name__)


@torch.library.custom_op(f"{_LIBRARY}::blocked_attention", mutates_args=())
def blocked_attention(inputs: list[Tensor], p: float) -> tuple[Tensor, Tensor]:
    """[q, k, v], or [q, k, v, centre, width] -> causal attention, and the seed of its dropout."""
    q, k, v, *gaussian = inputs
    y = q.new_empty(*q.shape[:3], v.size(3))
    seed = torch.randint(2**30, ()) if p else torch.tensor(0)
    with torch.autocast(q.device.type, enabled=False):
        for rows, keys, logits, _ in attention_blocks(q, k, gaussian):
            y[:, :, rows] = weigh(logits, p, seed)[1] @ v[:, :, keys]
    return y, seed


@torch.library.custom_op(f"{_LIBRARY}::blocked_gradients", mutates_args=())
def blocked_gradients(dy: Tensor, saved: list[Tensor], p: float) -> list[Tensor]:
    """Recompute each block's weights, so that no T x T matrix is kept for the backward pass."""
    y, seed, q, k, v, *gaussian = saved
    dq, dk, dv, *dgaussian = grads = [t.new_zeros(t.shape) for t in saved[2:]]
    mean, scale = (dy * y).sum(-1, keepdim=True), q.size(3) ** -0.5
    with torch.autocast(q.device.type, enabled=False):
        for rows, keys, logits, distance in attention_blocks(q, k, gaussian):
            weights, kept = weigh(logits, p, seed)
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
