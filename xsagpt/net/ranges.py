"""Windows, documents and the log-sum-exp on a CPU.

PyTorch's fused kernel is called on just the keys that a block of queries sees.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .numerics import wide
from .portable import tiles
from .rules import Mask

# Of custom operators, which torch.compile calls without unrolling their loops.
_LIBRARY = re.sub(r"\W", "_", __name__)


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
