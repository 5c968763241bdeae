"""What a run will cost, worked out with no allocation: parameters, FLOPs and memory."""

import os
from dataclasses import dataclass

import torch
from torch import nn

from xsagpt import device as devices
from xsagpt.configurator import Settings
from xsagpt.model import GPT
from xsagpt.networks import stand_in_for
from xsagpt.tokenizer import vocab_size
from xsagpt.training import memory


@dataclass
class Size:
    total: int
    non_embedding: int  # as the XSA paper counts: norms aside
    flops_per_token: int


def skeleton(s: Settings) -> GPT:
    config = s.model_config(vocab_size(s.tokenizer_name))
    with torch.device("meta"):
        return stand_in_for(config)(config)


def size_of(model: GPT) -> Size:
    """FLOPs: 6 per weight of each matmul, the head's too, and the causal part of attention."""
    c, blocks = model.config, model.transformer.h

    def count(kinds: tuple[type[nn.Module], ...]) -> int:
        return sum(
            p.numel() for m in blocks.modules() if isinstance(m, kinds) for p in m.parameters()
        )

    matrices = sum(p.numel() for p in blocks.parameters() if p.dim() >= 2) - count((nn.Embedding,))
    window = min(c.window or c.block_size, c.block_size)
    keys_seen = window - window**2 / (2 * c.block_size)  # by the average query
    attention = round(2 * c.n_layer * c.n_head * c.head_size * keys_seen)
    return Size(
        total=sum(p.numel() for p in model.parameters()),
        non_embedding=sum(p.numel() for p in blocks.parameters())
        - count((nn.LayerNorm, nn.RMSNorm)),
        flops_per_token=6 * (matrices + c.vocab_size * c.n_embd + attention),
    )


def dry_run(s: Settings) -> str:
    """With device=cuda it plans for a GPU with bfloat16, whether or not this machine has one."""
    processes = s.dry_run_devices or int(os.environ.get("WORLD_SIZE", 1))
    if s.device.startswith("cuda") and not torch.cuda.is_available():
        kind, dtype = "cuda", getattr(torch, s.dtype.replace("auto", "bfloat16"))
    else:
        device = devices.choose_device(s.device)
        kind, dtype = device.type, devices.choose_dtype(s.dtype, device)
    size, tokens = size_of(skeleton(s)), s.step_tokens * s.max_iters
    lines = {
        "model": f"{s.attn_mode}, {s.n_layer} layers, width {s.n_embd}, "
        f"{s.n_head} heads x {s.head_size}, length {s.block_size}",
        "non-embedding parameters": f"{size.non_embedding:,} (norms aside)",
        "total parameters": f"{size.total:,}",
        "tokens a step": f"{s.step_tokens:,}",
        "accumulation": f"{s.accumulation(processes)} micro-steps x {s.batch_size} sequences "
        f"x {processes} process(es)",
        "total tokens": f"{tokens:,} in {s.max_iters:,} steps",
        "total FLOPs": f"{size.flops_per_token * tokens:.3e}",
        "layout": f"{kind}, {str(dtype).removeprefix('torch.')}"
        + (f", {s.parallel}" if processes > 1 else ""),
        "estimated memory per device": memory.describe(memory.estimate(s, kind, dtype, processes)),
    }
    return "\n".join(f"{name:<28} {value}" for name, value in lines.items())
