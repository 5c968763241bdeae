"""The memory that a run will need on each device, worked out with no allocation."""

import itertools
import os
from dataclasses import replace

import torch
from torch._subclasses import FakeTensorMode

from xsagpt import device as devices
from xsagpt.configurator import Settings
from xsagpt.console import UserError, notice
from xsagpt.loss import head_rows
from xsagpt.model import GPTConfig
from xsagpt.networks import stand_in_for
from xsagpt.tokenizer import vocab_size
from xsagpt.training.parallel import World

RUNTIME = {"cpu": 0.5e9, "mps": 0.5e9, "cuda": 2e9}  # Python and torch; CUDA's context and NCCL
MARGIN = 1.25  # the estimate's tolerance: only a run beyond it clearly cannot fit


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


def estimate(s: Settings, device: str, dtype: torch.dtype, processes: int) -> dict[str, float]:
    """Estimated peak bytes of one process, by what they hold."""
    config = s.model_config(vocab_size(s.tokenizer_name))
    with torch.device("meta"):
        model = stand_in_for(config)(config)
    config = replace(config, dropout=0.0) if device == "cuda" else config  # stays fused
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
    weights, state = 4.0 * sum(p.numel() for p in model.parameters()), 0.0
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


def describe(parts: dict[str, float]) -> str:
    each = "; ".join(f"{name} {size / 1e9:.1f}" for name, size in parts.items())
    return f"{sum(parts.values()) / 1e9:.1f} GB ({each})"


def with_largest_batch(s: Settings, world: World) -> Settings:
    """A GPU is a few percent faster on larger micro-batches. The global batch stays as it is."""
    if world.device.type != "cuda" or not s.larger_batch_size or s.gradient_accumulation_steps:
        return s
    if s.step_tokens % (s.larger_batch_size * s.block_size * world.size):
        return s
    larger = replace(s, batch_size=s.larger_batch_size)
    needed = sum(estimate(larger, "cuda", world.dtype, world.size).values())
    return larger if all(world.gather(needed <= devices.capacity(world.device))) else s


def check_fits(s: Settings, world: World) -> None:
    if not s.memory_check or s.eval_only:
        return
    parts = estimate(s, world.device.type, world.dtype, world.size)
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
        f"this run needs about {describe(parts)} on each device, but {world.device} has "
        f"{room / 1e9:.1f} GB. Try {', '.join(fixes)}, or a smaller model. "
        "memory_check=False starts it anyway."
    )
