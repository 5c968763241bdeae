"""The memory that a run will need on each device, worked out with no allocation."""

import os
from dataclasses import replace

import torch
from torch import Tensor, nn

from xsagpt.configurator import Settings
from xsagpt.model import GPT, GPTConfig
from xsagpt.net.loss import head_rows, is_plain
from xsagpt.optim import BATCH_NUMBERS
from xsagpt.parallel.world import World
from xsagpt.system import device as devices
from xsagpt.system.console import UserError, notice
from xsagpt.training.activations import Bytes, Untraceable, block_bytes, skeleton
from xsagpt.training.groups import kinds_of
from xsagpt.training.scoring import WIDE_TOKENS, rows_at_a_time

RUNTIME = 0.5e9  # Python and torch, where they share their memory with the tensors
CUDA_ITSELF = 2e9  # its context, its kernels and NCCL's buffers
WORKSPACES = 0.15e9  # tensors that cuBLAS keeps, and that Inductor times its kernels with
SAFETY = 1.02  # on a GPU, so that the estimate errs upwards
MARGIN = 1.25  # the estimate's tolerance: only a run beyond it clearly cannot fit
USABLE = 0.92  # of a GPU's memory. The rest is for the gaps that the allocator leaves.


def tables(model: GPT) -> list[Tensor]:
    """The head, and every embedding wherever it is. A tied head counts once."""
    embeddings = [m.weight for m in model.modules() if isinstance(m, nn.Embedding)]
    return list(dict.fromkeys([*embeddings, model.lm_head.weight]))


def kept_by_blocks(config: GPTConfig, s: Settings, device: str, dtype: torch.dtype) -> Bytes:
    try:
        return block_bytes(config, s, device, dtype)
    except Untraceable as reason:
        notice(
            f"the network cannot be traced ({reason}), so memory is estimated as for sa's blocks"
        )
    heads, hidden = s.n_head * s.head_size, s.mlp_width or 4 * s.n_embd
    channels = 2 * s.n_embd + 6 * heads + (4 if s.mlp == "swiglu" else 2) * hidden
    a_token = 2 * 4 * s.n_embd + dtype.itemsize * channels  # the norms' inputs are float32
    return Bytes([s.batch_size * s.block_size * a_token] * s.n_layer, 0)


def estimate(s: Settings, device: str, dtype: torch.dtype, processes: int) -> dict[str, float]:
    """Estimated bytes of one process at its fullest moment, by what they hold."""
    config = s.model_config()
    model = skeleton(config)
    sharded = s.parallel == "fsdp" and processes > 1
    shards = processes if sharded else 1

    # What stays from step to step. AdamW keeps two moments of a weight, and Muon one.
    weights = sum(p.nbytes for p in model.parameters())
    block_weights = [sum(p.nbytes for p in block.parameters()) for block in model.transformer.h]
    by_muon = 0
    if s.optimizer == "muon":
        kinds = kinds_of(model, s)
        by_muon = sum(p.nbytes for name, p in model.named_parameters() if kinds[name] == "hidden")
    state = (3 * weights - by_muon) / shards
    gradients = weights / shards
    dealt = by_muon / 2 / processes if processes > 1 else 0  # a rank's matrices, in bfloat16
    in_tables, head = sum(p.nbytes for p in tables(model)), model.lm_head.weight
    tokens, (vocab, width) = s.batch_size * s.block_size, head.shape
    logits = min(tokens, head_rows(device, vocab)) * vocab  # that exist at a time
    in_head = 1.5 * head.nbytes
    if not is_plain(model):  # autograd holds second gradients, and two more copies of the logits
        widest = dtype.itemsize if s.compile else 4  # compiled, none is stored in float32
        in_head += 2 * head.nbytes + (widest + dtype.itemsize) * logits
    # An evaluation holds more of them, and two float32 copies: of a piece, or with a cap, of all.
    scored = rows_at_a_time(s, device, config.vocab_size) * s.block_size
    widened = scored if s.logit_cap else min(scored, WIDE_TOKENS)
    scoring = vocab * (scored * dtype.itemsize + widened * 8)

    # Of one micro-batch.
    (blocks, tiles), stream = kept_by_blocks(config, s, device, dtype), 4 * tokens * width
    kept = s.n_layer * stream + max(blocks) if s.activation_checkpointing else sum(blocks)
    kept += (4 if s.bigram_rows else 3) * stream  # before the first block and after the last
    if dtype != torch.float32 and not (sharded or s.activation_checkpointing):
        kept += sum(block_weights) // 2  # autocast's copies
    # Gradients are there from the start in DDP's buckets, or from an earlier micro-step.
    early = (processes > 1 and not sharded) or s.step_tokens > tokens * processes
    gathered = in_tables + 3 * max(block_weights) if sharded else 0

    def moment(gradients: float, activations: float, other: float) -> dict[str, float]:
        return {
            "weights, gradients and optimiser": state + gradients,
            "activations": activations,
            "working space": other + logits * dtype.itemsize,
        }

    moments = {
        "head": moment(gradients * early, kept, gathered + in_head),
        "last block": moment(
            gradients * early, kept + max(blocks) / 2, gathered + head.nbytes + tiles
        ),
        "tables": moment(gradients, 4 * stream, gathered + in_tables + head.nbytes * s.tie_head),
        "muon": moment(gradients, 0, dealt + min(by_muon, 4 * BATCH_NUMBERS) * 3),
        "evaluation": moment(gradients * early, max(blocks) / 2, gathered + scoring),
        "sharding": {"weights, gradients and optimiser": weights + gradients, "activations": 0},
    }
    parts = max(moments.values(), key=lambda parts: sum(parts.values()))
    if device != "cuda":
        return parts | {"runtime": RUNTIME}
    parts["working space"] = parts.get("working space", 0) + WORKSPACES
    return {name: SAFETY * size for name, size in parts.items()} | {"CUDA": CUDA_ITSELF}


def describe(parts: dict[str, float]) -> str:
    """The first figure is the one to compare with `devices.peak_memory`."""
    counted = {name: size for name, size in parts.items() if name != "CUDA"}
    each = "; ".join(f"{name} {size / 1e9:.1f}" for name, size in counted.items())
    besides = f", and {parts['CUDA'] / 1e9:.0f} more for CUDA itself" if "CUDA" in parts else ""
    return f"{sum(counted.values()) / 1e9:.1f} GB ({each}){besides}"


def larger_batch(s: Settings, processes: int) -> Settings | None:
    """With larger_batch_size in place of batch_size, if the global batch can stay as it is."""
    if not s.larger_batch_size or s.gradient_accumulation_steps:
        return None
    if s.step_tokens % (s.larger_batch_size * s.block_size * processes):
        return None
    return replace(s, batch_size=s.larger_batch_size)


def card_needed(s: Settings, dtype: torch.dtype, processes: int) -> float:
    """The bytes of the smallest GPU on which the run fits with room to spare."""
    return sum(estimate(s, "cuda", dtype, processes).values()) / USABLE


def with_largest_batch(s: Settings, world: World) -> Settings:
    """A GPU is a few percent faster on larger micro-batches."""
    if world.device.type != "cuda" or not (larger := larger_batch(s, world.size)):
        return s
    fits = card_needed(larger, world.dtype, world.size) <= devices.capacity(world.device)
    return larger if all(world.gather(fits)) else s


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
