"""The attention of cpu_source.py as a back end, and as operators that torch.compile can call."""

import ctypes
from contextlib import suppress
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xsagpt.kernels.cpu_source import ATTENTION, COMMON
from xsagpt.net import ops
from xsagpt.net.rules import Rules

BLOCK = 32  # tokens
LONGEST = 544  # at 1,024 PyTorch's kernel is as fast for a head_dim of 64, and faster for 128


@cache
def library(kernel: str, **sizes: int) -> Any:
    """Built with torch.compile's compiler, and kept in its cache."""
    from torch._inductor.codecache import CppCodeCache

    def load(attempt: int) -> Any:
        constants = ", ".join(f"{name} = {size}" for name, size in sizes.items())
        source = f"constexpr int {constants};  // attempt {attempt}\n{COMMON}{kernel}"
        return CppCodeCache.load_async(source, "cpu", extra_flags=("-ffp-contract=fast",))()

    # A kill while it links leaves an empty library in that cache. Another source gets a new one.
    for attempt in range(3):
        with suppress(OSError):
            return load(attempt)
    return load(3)


def call(name: str, *given: Tensor) -> None:
    tensors = [t.contiguous() for t in given]  # the outputs already are
    (B, T, H, D), DV = tensors[0].shape, tensors[2].size(3)
    pointers = (ctypes.c_void_p(t.data_ptr()) for t in tensors)
    getattr(library(ATTENTION, H=H, D=D, DV=DV), name)(B, T, torch.get_num_threads(), *pointers)


@torch.library.custom_op("xsagpt::cpu_attention", mutates_args=())
def forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
    """-> y, and each query's log-sum-exp. The shapes are in cpu_source.py."""
    y, log_sum = v.new_empty(v.shape), bias.new_empty(bias.shape)
    call("forward", q, k, v, bias, first, y, log_sum)
    return y, log_sum


@torch.library.custom_op("xsagpt::cpu_attention_gradients", mutates_args=())
def backward(saved: list[Tensor], dy: Tensor, dlog_sum: Tensor) -> list[Tensor]:
    q, k, v, bias = saved[:4]
    gradients = [q.new_empty(q.shape), *(t.new_zeros(t.shape) for t in (k, v, bias))]
    call("backward", *saved, dy, dlog_sum, *gradients)
    return gradients


forward.register_fake(lambda q, k, v, bias, _: (v.new_empty(v.shape), bias.new_empty(bias.shape)))
backward.register_fake(lambda saved, *_: [t.new_empty(t.shape) for t in saved[:4]])
forward.register_autograd(
    lambda ctx, dy, dlog_sum: (*backward(list(ctx.saved_tensors), dy, dlog_sum), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, output[1]),
)


def has_wide_vectors() -> bool:
    """Of 256 bits or more, which Arm's NEON lacks."""
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def is_faster(length: int) -> bool:
    """Than PyTorch's kernel."""
    return length <= LONGEST and has_wide_vectors()


def suits(q: Tensor, k: Tensor, v: Tensor, rules: Rules, p: float) -> bool:
    """Whatever the score function. It takes no cache, no dropout and no gap among the keys."""
    mask, whole = rules.mask, q.shape == k.shape and q.shape[:3] == v.shape[:3]
    fits = whole and not (q.size(3) % 16 or v.size(3) % 16)
    one_range = not mask.rules and (mask.is_causal() or not mask.n_sink)
    return fits and one_range and not (p or rules.weigh or q.dtype == torch.float64)


def with_bias(q: Tensor, k: Tensor, v: Tensor, rules: Rules, bias: Tensor) -> Tensor:
    """`bias` (B, H, S) is added to each key's logits, and stands for any score function."""
    B, T, pad = len(q), q.size(2), -q.size(2) % BLOCK
    first = rules.mask._replace(n_sink=0).first(slice(None), torch.arange(T)).expand(B, T)
    q, k, v = (t.float().transpose(1, 2) for t in (q, k, v))
    if pad:  # in front, where it costs least. Each of those positions sees only itself
        first = torch.cat([torch.arange(pad).expand(B, pad), first + pad], dim=1)
        q, k, v = (F.pad(t, (0, 0, 0, 0, pad, 0)) for t in (q, k, v))
        bias = F.pad(bias, (pad, 0))
    y, log_sum = forward(q.contiguous(), k.contiguous(), v.contiguous(), bias.float(), first.int())
    return ops.keep_share(y[:, pad:].transpose(1, 2), log_sum[..., pad:], rules)


def attention(q: Tensor, k: Tensor, v: Tensor, rules: Rules, p: float) -> Tensor:
    """As ops.attention, in float32."""
    if rules.score is not None or not suits(q, k, v, rules, p):
        return ops.attention(q, k, v, rules, p)
    return with_bias(q, k, v, rules, torch.zeros(q.shape[:3]))
