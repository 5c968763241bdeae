"""A fused CUDA kernel for `local`. It is used only after it has agreed with model.py."""

from collections.abc import Callable

import torch
from torch import Tensor

from xsagpt.console import notice
from xsagpt.model import GPT, LocalAttention

TOLERANCE = 0.03  # relative; bfloat16's rounding gives under 0.01


def obstacle(attention: LocalAttention, dtype: torch.dtype) -> str | None:
    if dtype == torch.float32:
        return "it needs bfloat16 or float16"
    if attention.config.dropout:
        return "it has no dropout"
    if attention.config.head_size not in (16, 32, 64, 128, 256):
        return "it needs a head_dim of 16, 32, 64, 128 or 256"
    return None


def disagreement(
    kernel: Callable[..., Tensor], attention: LocalAttention, dtype: torch.dtype
) -> float:
    """The largest relative error, over the output and each gradient, at the run's own shape."""
    c, device = attention.config, attention.c_attn.weight.device
    shape, seeded = (1, c.n_head, c.n_sink + c.block_size), torch.Generator(device).manual_seed(0)
    with device:
        q, k, v, dy = torch.randn(4, *shape, c.head_size, generator=seeded).to(dtype)
        centre, width = torch.rand(2, *shape, generator=seeded) * torch.arange(shape[2])
    inputs = [t.requires_grad_() for t in (q, k, v, centre, width + 2)]
    results = []
    for attend in (kernel, attention.softmax):
        y = attend(*inputs)
        results.append([t.float() for t in (y, *torch.autograd.grad(y, inputs, dy.to(y.dtype)))])
    errors = [(a - b).norm() / b.norm() for a, b in zip(*results, strict=True)]
    return torch.stack(errors).max().item()


def fuse(model: GPT, dtype: torch.dtype) -> None:
    layers = [m for m in model.modules() if isinstance(m, LocalAttention)]
    if not layers:
        return
    if not (reason := obstacle(layers[0], dtype)):
        try:
            from xsagpt.kernels.operators import gaussian_attention

            error = disagreement(gaussian_attention, layers[0], dtype)
            reason = None if error < TOLERANCE else f"it differs from model.py by {error:.0%}"
        except Exception as failure:  # no Triton, or a GPU with too little shared memory
            reason = str(failure).strip().split("\n")[0][:200] or type(failure).__name__
    if reason:
        notice(f"local's fused kernel is not used ({reason}); the portable path is slower", True)
        return
    for layer in layers:
        layer.fused = gaussian_attention
