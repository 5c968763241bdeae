"""The Triton kernels as operators that autograd and torch.compile can call."""

from typing import Any

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from xsagpt.kernels import gaussian

# By head_dim, for forward, query_gradients and key_gradients: (M, N, warps, stages). Tuned on an
# H100, and fixed: an autotuner could choose others, and round otherwise, when a run resumes.
Tiles = tuple[int, int, int, int]
TILES: dict[int, list[Tiles]] = {
    64: [(64, 64, 4, 3), (64, 32, 4, 3), (32, 64, 4, 3)],
    128: [(64, 64, 4, 3), (128, 64, 8, 3), (64, 64, 4, 2)],
    256: [(128, 64, 8, 2), (128, 32, 8, 3), (64, 64, 4, 2)],
}
# A card with less shared memory takes the first of these that it has room for.
SMALLER: list[Tiles] = [(64, 64, 4, 2), (32, 32, 4, 2), (16, 16, 4, 1)]
too_large: set[tuple[Any, ...]] = set()


def launch(number: int, *tensors: Tensor) -> None:
    B, T, H, D = tensors[0].shape
    kernel = (gaussian.forward, gaussian.query_gradients, gaussian.key_gradients)[number]
    for tiles in (TILES[max(64, D)][number], *SMALLER):
        M, N, warps, stages = tiles
        attempt = (tensors[0].device, number, D, tiles)
        if attempt in too_large:
            continue
        grid = (-(-T // max(M, N)), B * H)  # a program owns the longer side of its tiles
        try:
            kernel[grid](*tensors, T, H, D, M, N, num_warps=warps, num_stages=stages)
            return
        except OutOfResources:  # raised before anything runs
            too_large.add(attempt)
    raise RuntimeError(f"this GPU has too little shared memory for head_dim={D}")


@torch.library.custom_op("xsagpt::fused_gaussian", mutates_args=())
def forward(inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    """[q, k, v, centre, width] -> y, and each query's log-sum-exp."""
    y, log_sum = outputs(inputs)
    launch(0, *(t.contiguous() for t in inputs), y, log_sum)
    return y, log_sum


@torch.library.custom_op("xsagpt::fused_gaussian_gradients", mutates_args=())
def backward(inputs: list[Tensor], y: Tensor, log_sum: Tensor, dy: Tensor) -> list[Tensor]:
    dq, dk, dv, dcentre, dwidth = grads = gradients(inputs)
    shared = [t.contiguous() for t in (*inputs, log_sum, torch.empty_like(log_sum), dy)]
    launch(1, *shared, y, dq, dcentre, dwidth)
    launch(2, *shared, dk, dv)
    return grads


def outputs(inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    return inputs[0].new_empty(inputs[0].shape), inputs[3].new_empty(inputs[3].shape)


def gradients(inputs: list[Tensor], *_: Tensor) -> list[Tensor]:
    return [t.new_empty(t.shape) for t in inputs]


def differentiate(ctx: Any, dy: Tensor, _: Tensor) -> list[Tensor]:
    *inputs, y, log_sum = ctx.saved_tensors
    return backward(inputs, y, log_sum, dy)


forward.register_fake(outputs)
backward.register_fake(gradients)
forward.register_autograd(
    differentiate,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[0], *output),
)


def gaussian_attention(q: Tensor, k: Tensor, v: Tensor, centre: Tensor, width: Tensor) -> Tensor:
    """As `Attention.softmax`, in a 16-bit dtype, with no cache and no dropout."""
    inputs = [t.transpose(1, 2) for t in (q, k, v)] + [centre, width]
    return forward([t.contiguous() for t in inputs])[0].transpose(1, 2)
