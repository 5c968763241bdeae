"""What a run will cost, worked out with no allocation: parameters, FLOPs and memory."""

import itertools
import os
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch._subclasses import FakeTensorMode

from xsagpt import device as devices
from xsagpt.configurator import Settings
from xsagpt.console import UserError, notice
from xsagpt.loss import head_rows
from xsagpt.model import GPT, GPTConfig
from xsagpt.networks import stand_in_for
from xsagpt.tokenizer import vocab_size
from xsagpt.training.parallel import World

RUNTIME = {"cpu": 0.5e9, "mps": 0.5e9, "cuda": 2e9}  # Python and torch; CUDA's context and NCCL
MARGIN = 1.25  # the estimate's tolerance: only a run beyond it clearly cannot fit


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


def block_bytes(config: GPTConfig, batch: int, dtype: torch.dtype) -> list[int]:
    """What each block keeps for its backward pass. Traced, so a new variant needs no formula."""
    with torch.device("meta"):
        model = stand_in_for(config)(config)
    kept: dict[int, torch.UntypedStorage] = {}
    totals = []

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        if id(storage := tensor.untyped_storage()) not in weights:
            kept[id(storage)] = storage
        return tensor

    def note_total(*_: object) -> None:
        totals.append(sum(storage.nbytes() for storage in kept.values()))

    model.transformer.h[0].register_forward_pre_hook(note_total)
    for block in model.transformer.h:
        block.register_forward_hook(note_total)
    with FakeTensorMode(allow_non_fake_inputs=True):
        model._apply(lambda t: torch.empty(t.shape, dtype=t.dtype))
        weights = {id(p.untyped_storage()) for p in model.parameters()}
        with (
            torch.autograd.graph.saved_tensors_hooks(keep, lambda t: t),
            devices.autocast(torch.device("cpu"), dtype),
        ):
            model.hidden(torch.zeros(batch, config.block_size, dtype=torch.long))
    return [after - before for before, after in itertools.pairwise(totals)]


def memory(s: Settings, device: str, dtype: torch.dtype, processes: int) -> dict[str, float]:
    """Estimated peak bytes of one process, by what they hold."""
    model = skeleton(s)
    config = replace(model.config, dropout=0.0) if device == "cuda" else model.config  # stays fused
    try:
        blocks = block_bytes(config, s.batch_size, dtype)
    except RuntimeError as error:  # a variant that branches on the values in its tensors
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:150]
        notice(f"{s.attn_mode} cannot be traced ({reason}), so memory is estimated as for sa")
        blocks = block_bytes(replace(config, attn_mode="sa", xsa_gate=False), s.batch_size, dtype)
    tokens, (vocab, width) = s.batch_size * s.block_size, model.lm_head.weight.shape
    stream = 4 * tokens * width
    activations = s.n_layer * stream + max(blocks) if s.activation_checkpointing else sum(blocks)
    activations += max(blocks) // 2 + 4 * stream  # one block's gradients; the outer norms
    logits = min(tokens, head_rows(device, vocab)) * vocab * dtype.itemsize
    head = logits + vocab * width * (8 if dtype == torch.float32 else 12)  # with its own gradients
    weights, state = 4.0 * size_of(model).total, 0.0
    if s.parallel == "fsdp" and processes > 1:  # the embedding and two blocks are whole at a time
        block = max(sum(p.nbytes for p in b.parameters()) for b in model.transformer.h)
        weights, state = weights / processes, 8 * vocab * width + 4 * block
    state += 4 * weights
    if processes == 1 and s.step_tokens == tokens:  # gradients appear only as activations go
        state -= min(weights, activations) / 2
    return {
        "weights, gradients and AdamW": state,
        "activations": activations,
        "head": head,
        "runtime": RUNTIME[device],
    }


def describe_memory(parts: dict[str, float]) -> str:
    each = "; ".join(f"{name} {size / 1e9:.1f}" for name, size in parts.items())
    return f"{sum(parts.values()) / 1e9:.1f} GB ({each})"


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
        "estimated memory per device": describe_memory(memory(s, kind, dtype, processes)),
    }
    return "\n".join(f"{name:<28} {value}" for name, value in lines.items())


def with_largest_batch(s: Settings, world: World) -> Settings:
    """A GPU is a few percent faster on larger micro-batches. The global batch stays as it is."""
    if world.device.type != "cuda" or not s.larger_batch_size or s.gradient_accumulation_steps:
        return s
    if s.step_tokens % (s.larger_batch_size * s.block_size * world.size):
        return s
    larger = replace(s, batch_size=s.larger_batch_size)
    needed = sum(memory(larger, "cuda", world.dtype, world.size).values())
    return larger if all(world.gather(needed <= devices.capacity(world.device))) else s


def check_fits(s: Settings, world: World) -> None:
    if not s.memory_check or s.eval_only:
        return
    parts = memory(s, world.device.type, world.dtype, world.size)
    room = devices.capacity(world.device, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    if sum(parts.values()) <= MARGIN * room:
        return
    fixes = []
    if sum(parts.values()) - parts["activations"] < room:
        fixes += ["a lower batch_size (tokens_per_step keeps the global batch)"] * (
            s.batch_size > 1
        )
        fixes += ["activation_checkpointing=True"] * (not s.activation_checkpointing)
    fixes += ["parallel=fsdp on more devices"]
    raise UserError(
        f"this run needs about {describe_memory(parts)} on each device, but {world.device} has "
        f"{room / 1e9:.1f} GB. Try {', '.join(fixes)}, or a smaller model. "
        "memory_check=False starts it anyway."
    )
