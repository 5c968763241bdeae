"""The mean loss of a model's logits, some rows at a time, so that they never all exist.

The gradients are made in the forward pass, so the logits are neither kept nor computed twice.
"""

import math
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .numerics import eager, matmul_dtype, wide

Gradients = dict[Tensor, Tensor]  # by weight


def head_rows(device: str, vocab: int) -> int:
    """Tokens whose logits exist at once: enough to keep the head's matmuls at full speed."""
    return max(256, (2**28 if device == "cuda" else 2**25) // vocab // 256 * 256)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets, ignore_index=-1, reduction="sum")


def chunk_loss(model: Any, x: Tensor, targets: Tensor) -> Tensor:
    """The sum over x (N, C). Only training has the model's own `summed_loss`."""
    summed_loss = model.summed_loss if model.training else cross_entropy
    return summed_loss(wide(model.logits(x[None])[0]), targets)


@eager
def head_loss(model: Any, hidden: Tensor, targets: Tensor) -> Tensor:
    """hidden (B, T, C) and targets (B, T), of which a negative one is skipped -> the mean loss."""
    x, targets = hidden.flatten(0, 1), targets.flatten().clamp_min(-1)
    count, vocab = (targets >= 0).sum(), model.config.vocab_size
    rows = min(len(x), head_rows(x.device.type, 64 * math.ceil(vocab / 64)))
    if not torch.is_grad_enabled():
        chunks = zip(x.split(rows), targets.split(rows), strict=True)
        return sum(chunk_loss(model, *chunk) for chunk in chunks) / count
    head = HEADS.setdefault(model, Head())
    with torch.autocast(x.device.type, enabled=False):
        plain = is_plain(model)
    if plain:
        x = x.to(matmul_dtype(x))
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            total, dx, dweights = head.by_hand(model.lm_head.weight, vocab, x, targets, rows)
    else:
        total, dx, dweights = head.by_autograd(model, x, targets, rows)
    return Precomputed.apply(total, count, [dx, *dweights.values()], x, *dweights)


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


def softmax_in_place(logits: Tensor, counted: Tensor) -> Tensor:
    """Overwrite logits (N, V) with softmax, or 0 where not counted. Returns log-sum-exp (N, 1)."""
    top = wide(logits).amax(-1, keepdim=True)
    exp = (logits - top).exp()
    total = exp.sum(-1, keepdim=True)
    logits.copy_(exp * (counted / total))
    return top + total.log()


class Head:
    """Two ways to the summed loss, and to its gradients for x (N, C) and for the weights."""

    def __init__(self, compile_: Callable[[Any], Any] = lambda function: function) -> None:
        self.chunk_loss, self.softmax_in_place = compile_(chunk_loss), compile_(softmax_in_place)
        self.buffer = torch.empty(0)  # kept from step to step, or it would fragment the heap

    def by_autograd(
        self, model: Any, x: Tensor, targets: Tensor, rows: int
    ) -> tuple[Tensor, Tensor, Gradients]:
        """For any `logits` and any `summed_loss`."""
        weights = [p for p in model.parameters() if p.requires_grad]
        total, dx, dweights = wide(x.new_zeros(())), [], Gradients()
        for xs, ts in zip(x.detach().split(rows), targets.split(rows), strict=True):
            xs = xs.detach().requires_grad_()
            loss = self.chunk_loss(model, xs, ts)
            dxs, *parts = torch.autograd.grad(loss, [xs, *weights], allow_unused=True)
            for weight, part in zip(weights, parts, strict=True):
                if part is not None:
                    if weight not in dweights:
                        dweights[weight] = torch.zeros_like(weight)
                    dweights[weight] += part
            dx.append(dxs)
            total += loss.detach()
        return total, torch.cat(dx), dweights

    def by_hand(
        self, weight: Tensor, vocab: int, x: Tensor, targets: Tensor, rows: int
    ) -> tuple[Tensor, Tensor, Gradients]:
        """For a plain head, in three quarters of the time: one buffer holds first the logits, and
        then their gradient."""
        buffer = self.buffer
        if len(buffer) < rows or (buffer.dtype, buffer.device) != (x.dtype, x.device):
            buffer = self.buffer = x.new_empty(rows, len(weight))
        w, total = weight.to(x.dtype), wide(x.new_zeros(()))
        dx, dw = torch.empty_like(x), total.new_zeros(w.shape)
        all_counted, targets = targets[:, None] >= 0, targets[:, None].clamp_min(0)
        each_row = torch.arange(rows, device=x.device)[:, None]
        for i in range(0, len(x), rows):
            xs, ts, counted = (t[i : i + rows] for t in (x, targets, all_counted))
            logits = torch.mm(xs, w.T, out=buffer[: len(xs)])
            logits[:, vocab:] = -math.inf
            log_p = (logits.gather(1, ts) - self.softmax_in_place(logits, counted)) * counted
            total -= log_p.sum()
            # Now the gradient, p - one-hot. On a CPU, scatter_ would copy all of a bfloat16 buffer.
            logits[each_row[: len(xs)], ts] = log_p.expm1().to(x.dtype)
            torch.mm(logits, w, out=dx[i : i + rows])
            if dw.dtype == x.dtype:
                dw.addmm_(logits.T, xs)
            elif dw.is_cuda:  # the matmul itself adds in float32
                torch.addmm(dw, logits.T, xs, out_dtype=dw.dtype, out=dw)
            else:
                dw.add_(logits.T @ xs)
        return total, dx, {weight: dw}


HEADS: WeakKeyDictionary[Any, Head] = WeakKeyDictionary()  # by model. A trainer's is compiled


class NotPlain(Exception):
    pass


class Calls(TorchFunctionMode):
    """Lists the calls of torch's functions. It stops before any that is not in `allowed`."""

    def __init__(self, *given: Tensor, allowed: list[Any] | None = None) -> None:
        super().__init__()
        self.values, self.allowed, self.calls = list(given), allowed, list[Any]()

    def name(self, x: Any) -> Any:
        """A tensor is known by where it came from."""
        if not isinstance(x, Tensor):
            return x
        return [number for number, value in enumerate(self.values) if value is x]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.calls.append((func, *kwargs, *map(self.name, (*args, *kwargs.values()))))
        if self.allowed is not None and self.calls[-1] not in self.allowed:
            raise NotPlain
        self.values.append(func(*args, **kwargs))
        return self.values[-1]


@torch.no_grad()
def is_plain(model: Any) -> bool:
    """Does `chunk_loss` make just the calls that `by_hand` stands for? Both run on no rows, which
    costs nothing. So no edit to `logits` or `summed_loss` is missed, however slight."""
    weight = model.lm_head.weight
    x, targets = weight.new_empty(0, weight.size(1)), weight.new_empty(0, dtype=torch.long)
    with Calls(x, targets, weight) as plain:
        logits = F.linear(x[None], weight, None)[..., : model.config.vocab_size]
        cross_entropy(wide(logits[0]), targets)
    try:
        with Calls(x, targets, weight, allowed=plain.calls) as own:
            result = chunk_loss(model, x, targets)
    except NotPlain:
        return False
    return own.calls == plain.calls and result is own.values[-1]
