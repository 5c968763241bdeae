"""The cross-entropy of a model's logits, some rows at a time, so that they never all exist.

The gradients are made in the forward pass, so the logits are neither kept nor computed twice.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .captured import Captured
from .numerics import eager, matmul_dtype, wide

Logits = Callable[[Tensor], Tensor]  # GPT.logits


def head_rows(device: str, vocab: int) -> int:
    """Tokens whose logits exist at once: enough to keep the head's matmuls at full speed."""
    return max(256, (2**28 if device == "cuda" else 2**25) // vocab // 256 * 256)


class Head(Captured):
    """What `logits` does, found by watching it run on one row. So an edit to it is followed."""

    def __init__(self, logits: Logits, hidden: Tensor) -> None:
        super().__init__()
        self.calls: list[tuple[Any, tuple[Any, ...], Any]] = []  # function, arguments, result
        self.row = hidden.new_zeros(1, 1, hidden.size(-1))
        with torch.no_grad(), self:
            self.result = logits(self.row)
        self.vocab = self.result.size(-1)

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if function is F.linear and len(args) > 1:  # its shape is enough
            result = args[0].new_zeros(*args[0].shape[:-1], len(args[1]))
        else:
            result = function(*args, **kwargs)
        self.calls.append((function, (*args, *kwargs.values()), result))
        return result

    def is_plain(self) -> bool:
        """Is it one learned matrix, with the padding ids cut off, and nothing else?"""
        if [call[0] for call in self.calls] != [F.linear, Tensor.__getitem__]:
            return False
        (_, (x, _, *bias), padded), (_, (cut, index), result) = self.calls
        return (
            x is self.row
            and all(b is None for b in bias)
            and len(self.tensors) == 1
            and cut is padded
            and index == (..., slice(None, self.vocab))
            and result is self.result
        )


def summed_loss(logits: Logits, x: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(wide(logits(x[None])[0]), targets, ignore_index=-1, reduction="sum")


def softmax_in_place(logits: Tensor, counted: Tensor) -> Tensor:
    """Overwrite logits (N, V) with softmax, or 0 where not counted. Returns log-sum-exp (N, 1)."""
    top = wide(logits).amax(-1, keepdim=True)
    exp = (logits - top).exp()
    total = exp.sum(-1, keepdim=True)
    logits.copy_(exp * (counted / total))
    return top + total.log()


class Precomputed(torch.autograd.Function):
    """total / count, where the gradients of `total` are known already."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, count: Tensor, grads: list[Tensor], *_: Tensor) -> Tensor:
        ctx.save_for_backward(count, *grads)
        return total / count

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        count, dx, *dweights = ctx.saved_tensors
        scale = grad / count
        return None, None, None, wide(dx) * scale, *(dw.mul_(scale) for dw in dweights)


class HeadLoss:
    def __init__(self) -> None:
        self.buffer = torch.empty(0)  # kept from step to step, or it would fragment the heap
        self.summed_loss = summed_loss  # attributes, so that a trainer can compile them
        self.softmax_in_place = softmax_in_place

    @eager
    def __call__(self, logits: Logits, hidden: Tensor, targets: Tensor) -> Tensor:
        head, device = Head(logits, hidden), hidden.device.type
        x, targets = hidden.flatten(0, 1), targets.flatten().clamp_min(-1)
        count, weights = (targets >= 0).sum(), list(head.tensors.values())
        rows = min(len(x), head_rows(device, 64 * math.ceil(head.vocab / 64)))
        if not torch.is_grad_enabled():
            total = wide(x.new_zeros(()))
            for xs, ts in zip(x.split(rows), targets.split(rows), strict=True):
                total += summed_loss(logits, xs, ts)
            return total / count
        if head.is_plain():
            x = x.to(matmul_dtype(x))
            with torch.no_grad(), torch.autocast(device, enabled=False):
                total, grads = self.by_hand(x, weights[0], targets, rows, head.vocab)
        else:
            total, grads = self.by_autograd(logits, x, weights, targets, rows)
        return Precomputed.apply(total, count, grads, x, *weights)

    def by_autograd(
        self, logits: Logits, x: Tensor, weights: list[Tensor], targets: Tensor, rows: int
    ) -> tuple[Tensor, list[Tensor]]:
        """The summed loss, and its gradients for x and each of the weights, whatever the head."""
        total = wide(x.new_zeros(()))
        dx = []
        dweights = [torch.zeros_like(weight) for weight in weights]
        for xs, ts in zip(x.detach().split(rows), targets.split(rows), strict=True):
            xs = xs.detach().requires_grad_()
            loss = self.summed_loss(logits, xs, ts)
            dxs, *new = torch.autograd.grad(loss, [xs, *weights], materialize_grads=True)
            for dweight, part in zip(dweights, new, strict=True):
                dweight += part
            dx.append(dxs)
            total += loss.detach()
        return total, [torch.cat(dx), *dweights]

    def by_hand(
        self, x: Tensor, weight: Tensor, targets: Tensor, rows: int, vocab: int
    ) -> tuple[Tensor, list[Tensor]]:
        """The same for a plain head, in one buffer: first of the logits, then their gradient."""
        shape, buffer = (rows, len(weight)), self.buffer
        if (buffer.shape, buffer.dtype, buffer.device) != (shape, x.dtype, x.device):
            buffer = self.buffer = x.new_empty(shape)
        w, total = weight.to(x.dtype), wide(x.new_zeros(()))
        dx, dw = torch.empty_like(x), total.new_zeros(w.shape)
        for i in range(0, len(x), rows):
            xs, ts = x[i : i + rows], targets[i : i + rows, None]
            logits = torch.mm(xs, w.T, out=buffer[: len(xs)])
            logits[:, vocab:] = -math.inf
            counted, ts = ts >= 0, ts.clamp_min(0)
            log_p = (logits.gather(1, ts) - self.softmax_in_place(logits, counted)) * counted
            total -= log_p.sum()
            # Now the gradient, p - one-hot. On a CPU, scatter_ would copy all of a bfloat16 buffer.
            each_row = torch.arange(len(xs), device=x.device)[:, None]
            logits[each_row, ts] = log_p.expm1().to(x.dtype)
            torch.mm(logits, w, out=dx[i : i + rows])
            if dw.dtype == x.dtype:
                dw.addmm_(logits.T, xs)
            elif dw.is_cuda:  # the matmul itself adds in float32
                torch.addmm(dw, logits.T, xs, out_dtype=dw.dtype, out=dw)
            else:
                dw.add_(logits.T @ xs)
        return total, [dx, dw]


HEAD_LOSS = HeadLoss()


def head_loss(model: Any, hidden: Tensor, targets: Tensor) -> Tensor:
    return HEAD_LOSS(model.logits, hidden, targets)
