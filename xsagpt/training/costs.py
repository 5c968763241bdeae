"""What a run will cost, worked out with no allocation: parameters, FLOPs and memory."""

import math
import os
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn

from xsagpt.configurator import Settings
from xsagpt.model import GPT, GPTConfig, Norm
from xsagpt.system import device as devices
from xsagpt.training import activations, memory, work


@dataclass
class Size:
    total: int
    non_embedding: int  # as the XSA paper counts: norms aside
    config: GPTConfig

    @cached_property
    def flops_per_token(self) -> int | None:
        return work.flops_per_token(self.config)

    @cached_property
    def decoding_state_bytes(self) -> int | None:
        return work.decoding_state_bytes(self.config)


def skeleton(s: Settings) -> GPT:
    return activations.skeleton(s.model_config())


def size_of(model: GPT) -> Size:
    blocks = model.transformer.h
    norms = [m for m in blocks.modules() if isinstance(m, Norm | nn.LayerNorm | nn.RMSNorm)]
    aside = {*memory.tables(model), *(p for norm in norms for p in norm.parameters())}
    in_blocks = sum(p.numel() for p in blocks.parameters() if p not in aside)
    return Size(sum(p.numel() for p in model.parameters()), in_blocks, model.config)


def dry_run(s: Settings) -> str:
    """With device=cuda it plans for a GPU with bfloat16, whether or not this machine has one.
    If it has none, the plan is for one that is large enough for larger_batch_size."""
    processes = s.dry_run_devices or int(os.environ.get("WORLD_SIZE", 1))
    if s.device.startswith("cuda") and not torch.cuda.is_available():
        kind, dtype, room = "cuda", getattr(torch, s.dtype.replace("auto", "bfloat16")), math.inf
    else:
        device = devices.choose_device(s.device)
        kind, dtype = device.type, devices.choose_dtype(s.dtype, device)
        room = devices.capacity(device)
    otherwise = {}
    if kind == "cuda" and (larger := memory.larger_batch(s, processes)):
        needed = memory.card_needed(larger, dtype, processes)
        if needed <= room:
            smaller = memory.describe(memory.estimate(s, kind, dtype, processes))
            otherwise[f"on a GPU under {needed / 1e9:.1f} GB"] = (
                f"batch_size={s.batch_size}, {smaller}"
            )
            s = larger
    size, tokens = size_of(skeleton(s)), s.step_tokens * s.max_iters
    lines = {
        "model": f"{s.label}, {s.n_layer} layers, width {s.n_embd}, "
        f"{s.n_head} heads x {s.head_size}, length {s.block_size}",
        "non-embedding parameters": f"{size.non_embedding:,} (norms aside)",
        "total parameters": f"{size.total:,}",
        "tokens a step": f"{s.step_tokens:,}",
        "accumulation": f"{s.accumulation(processes)} micro-steps x {s.batch_size} sequences "
        f"x {processes} process(es)",
        "total tokens": f"{tokens:,} in {s.max_iters:,} steps",
        "total FLOPs": f"{flops * tokens:.3e}" if (flops := size.flops_per_token) else "not known",
        "layout": f"{kind}, {str(dtype).removeprefix('torch.')}"
        + (f", {s.parallel}" if processes > 1 else ""),
        "estimated memory per device": memory.describe(memory.estimate(s, kind, dtype, processes)),
        **otherwise,
    }
    return "\n".join(f"{name:<28} {value}" for name, value in lines.items())
