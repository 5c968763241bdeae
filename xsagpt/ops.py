"""Attention's back ends. Each equals the dense formula, in memory that is linear in the length.

`attention` chooses among them. A new variant needs to touch nothing here.
"""

import math
import re
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from .rules import Mask, Rules

eager = torch._disable_dynamo  # torch.compiler.disable, without importing the compiler
# Of custom operators, which torch.compile calls without unrolling their loops.
_LIBRARY = re.sub(r"\W", "_", __name__)


def wide(x: Tensor) -> Tensor:
    """x in float32, or in float64 if it already is."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def matmul_dtype(x: Tensor) -> torch.dtype:
    mixed = torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if mixed else x.dtype


class LayerCache:
    """What one layer remembers of earlier positions, in named buffers that are allocated once."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self.buffers: dict[str, Tensor] = {}

    def extend(self, name: str, new: Tensor) -> Tensor:
        """(B, H, T, D) in, (B, H, S, D) out. GPT.hidden advances `length`."""
        B, H, T, D = new.shape
        if name not in self.buffers:
            self.buffers[name] = new.new_empty(B, H, self.capacity, D)
        self.buffers[name][:, :, self.length : self.length + T] = new
        return self.buffers[name][:, :, : self.length + T]

    def history(self, name: str, new: Tensor) -> Tensor:
        """(B, T, ...) in, (B, S, ...) out."""
        B, T, *rest = new.shape
        return self.extend(f"history of {name}", new.reshape(B, 1, T, -1)).reshape(B, -1, *rest)


def attention(q: Tensor, k: Tensor, v: Tensor, rules: Rules, p: float, *gaussian: Tensor) -> Tensor:
    """q (B, H, T, D) is at the last T positions of k and v (B, H, S, D). p is the dropout."""
    if gaussian:  # which knows no rules, and so does not mark them as followed
        return causal_in_blocks(q, k, v, p, *gaussian)
    rules.followed = True
    if rules.are_plain():
        return causal(q, k, v, p)
    mask, D = rules.mask, q.size(3)
    only_ranges = rules.score is None and rules.weigh is None and not mask.rules
    if only_ranges and q.is_cpu and not p and v.size(3) % D == 0:
        q, k, v = (t.to(matmul_dtype(v)) for t in (q, k, v))
        results = [
            fused_ranges(q, k, part, mask.window, mask.n_sink, mask.document_starts)
            for part in v.split(D, dim=3)
        ]
    else:
        results = [portable(q, k, v, rules, p)]
    ys = [keep_share(y, log_sum, rules) for y, log_sum in results]
    return torch.cat(ys, dim=3) if len(ys) > 1 else ys[0]


def keep_share(y: Tensor, log_sum: Tensor, rules: Rules) -> Tensor:
    return y if rules.kept_share is None else y * rules.kept_share(log_sum)[..., None]


def causal(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
    """PyTorch's fused kernels, which take no v that is wider than q."""
    T, S, D = q.size(2), k.size(2), q.size(3)
    if v.size(3) > D and q.is_cpu and T >= 256:  # there, cheaper than two fused calls
        return causal_in_blocks(q, k, v, p)
    if v.size(3) > D:
        return torch.cat([causal(q, k, part, p) for part in v.split(D, dim=3)], dim=3)
    mask = None  # is_causal aligns the queries with the first keys, so it needs T == S
    if 1 < T < S:
        mask = torch.ones(T, S, dtype=torch.bool, device=q.device).tril(S - T)
    return F.scaled_dot_product_attention(q, k, v, mask, dropout_p=p, is_causal=T == S)


# The portable path: any rules on any device, a block of queries at a time.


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


class Captured(TorchFunctionMode):
    """Notes the tensors that need gradients, among those that some code reads without being given
    them: a closure's, or a module's. Later it can run that code on stand-ins for them."""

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

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, *tree_map_only(Tensor, self.swap, (args, kwargs or {})))


@eager
def portable(q: Tensor, k: Tensor, v: Tensor, rules: Rules, p: float) -> tuple[Tensor, Tensor]:
    """The output, and each query's log-sum-exp if the rules need it."""
    q, k, v = (wide(t).contiguous() for t in (q, k, v))
    captured = Captured()
    if torch.is_grad_enabled() and not isinstance(q, FakeTensor):
        with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
            tile = next(tiles(q[:, :, -1:], k.size(2), Mask(), 1))
            logits = tile_logits(q[:, :, -1:], k, tile)
            with captured:
                tile_weights(logits, tile, rules)
    seed = int(torch.randint(2**30, ())) if p and not isinstance(q, FakeTensor) else 0
    return Portable.apply(rules, p, seed, captured, q, k, v, *captured.tensors.values())


def portable_tiles(q: Tensor, S: int, mask: Mask, p: float) -> Iterator[Tile]:
    """With dropout their shapes ignore the documents, or a sequence would move others' draws."""
    return tiles(q, S, mask._replace(document_starts=None) if p else mask, block_rows(q))


def dropped(weights: Tensor, p: float, seed: int) -> Tensor:
    if not p:
        return weights
    generator = torch.Generator(weights.device).manual_seed(seed)
    return weights * torch.empty_like(weights).bernoulli_(1 - p, generator=generator).div_(1 - p)


class Portable(torch.autograd.Function):
    """The backward pass makes each tile's weights again, and autograd differentiates only those."""

    @staticmethod
    def forward(
        ctx: Any, rules: Rules, p: float, seed: int, captured: Captured, *tensors: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*tensors)
        ctx.arguments = rules, p, seed, captured
        q, k, v = tensors[:3]
        y, log_sum = q.new_empty(*q.shape[:3], v.size(3)), q.new_zeros(q.shape[:3])
        if isinstance(q, FakeTensor):  # only sizes are wanted
            return y, log_sum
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


# Windows, documents and the log-sum-exp on a CPU: its fused kernel, on the keys that a block sees.


def ranges(q: Tensor, S: int, mask: Mask) -> Iterator[tuple[slice, Any, dict[str, Any]]]:
    """The rows, keys and options of each call of the kernel."""
    if mask.is_causal() and q.size(2) == S:
        yield slice(None), slice(None), {"dropout_p": 0.0, "is_causal": True}
        return
    size = 64 if min(mask.window or S, S // 2) <= 128 else 192
    for tile in tiles(q, S, mask, size):
        seen = mask.sees(*tile.indices)
        bias = q.new_zeros(()).where(seen, -math.inf).view(-1, 1, *seen.shape[-2:])
        yield tile.rows, tile.keys, {"dropout_p": 0.0, "is_causal": False, "attn_mask": bias}


def rows_together(x: Tensor) -> Tensor:
    """The kernel reads each row's channels as adjacent, without checking."""
    return x if x.stride(-1) == 1 else x.contiguous()


@torch.library.custom_op(f"{_LIBRARY}::fused_ranges", mutates_args=())
def fused_ranges(
    q: Tensor, k: Tensor, v: Tensor, window: int | None, n_sink: int, starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The output, and each query's log-sum-exp."""
    y, log_sum = _ranges_outputs(q)
    q, k, v = map(rows_together, (q, k, v))
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    for rows, keys, options in ranges(q, k.size(2), Mask(window, n_sink, starts)):
        found = kernel(q[:, :, rows], k[:, :, keys], v[:, :, keys], **options)
        y[:, :, rows], log_sum[:, :, rows] = found
    return y, log_sum


@torch.library.custom_op(f"{_LIBRARY}::fused_ranges_gradients", mutates_args=())
def fused_ranges_gradients(
    saved: list[Tensor], window: int | None, n_sink: int, starts: Tensor | None
) -> list[Tensor]:
    q, k, v, y, log_sum, dy, dlog_sum = map(rows_together, saved)
    # The kernel takes no gradient for the log-sum-exp. But that gradient would enter just as
    # -(y . dy) does, which is all that the kernel uses y for. So y is moved along dy.
    squared = wide(dy).square().sum(-1).clamp_min(torch.finfo(log_sum.dtype).tiny)
    y = rows_together((y - (dlog_sum / squared)[..., None] * dy).to(y.dtype))
    dq, dk, dv = (log_sum.new_zeros(t.shape) for t in (q, k, v))
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    for rows, keys, options in ranges(q, k.size(2), Mask(window, n_sink, starts)):
        given = (dy[:, :, rows], q[:, :, rows], k[:, :, keys], v[:, :, keys], y[:, :, rows])
        dq[:, :, rows], dk_part, dv_part = kernel(*given, log_sum[:, :, rows], **options)
        dk[:, :, keys] += dk_part
        dv[:, :, keys] += dv_part
    return [grad.to(q.dtype) for grad in (dq, dk, dv)]


def _ranges_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), wide(q.new_empty(q.shape[:3]))


def _ranges_keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, ctx.window, ctx.n_sink, starts = inputs
    ctx.save_for_backward(q, k, v, *output, starts)


def _ranges_backward(ctx: Any, dy: Tensor, dlog_sum: Tensor) -> tuple[Tensor | None, ...]:
    *saved, starts = ctx.saved_tensors
    grads = fused_ranges_gradients([*saved, dy, dlog_sum], ctx.window, ctx.n_sink, starts)
    return *grads, None, None, None


fused_ranges.register_fake(_ranges_outputs)
fused_ranges_gradients.register_fake(lambda saved, *_: [t.new_empty(t.shape) for t in saved[:3]])
fused_ranges.register_autograd(_ranges_backward, setup_context=_ranges_keep)


# A causal softmax with wide values or with local's Gaussian, differentiated by hand.


def causal_in_blocks(q: Tensor, k: Tensor, v: Tensor, p: float, *gaussian: Tensor) -> Tensor:
    return blocked_attention([wide(t).contiguous() for t in (q, k, v, *gaussian)], p)[0]


def causal_blocks(q: Tensor, k: Tensor, gaussian: list[Tensor]) -> Iterator[tuple[Any, ...]]:
    """For each block of queries: its rows, the keys it sees, its logits (B, H, rows, keys) and,
    given a Gaussian's centre and width, the (j - centre) / width that went into them."""
    T, S, size = q.size(2), k.size(2), block_rows(q)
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
