"""The validation loss. It is worked out here from the network's logits, so no term that an idea
adds to the training loss can enter it, and no edit to train.py changes how a model is scored."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from xsagpt.configurator import Settings
from xsagpt.model import GPT
from xsagpt.net.loss import head_rows
from xsagpt.net.numerics import wide
from xsagpt.parallel.world import World
from xsagpt.system.console import Diverged, progress
from xsagpt.tasks.choose import task_of
from xsagpt.tasks.task import SKIPPED, Measure
from xsagpt.training.compile import batch_stance, evaluating
from xsagpt.training.lockstep import Lockstep

WIDE_TOKENS = 1024  # whose logits are in float32 at a time


def cross_entropy(model: GPT, inputs: Tensor, targets: Tensor) -> Tensor:
    logits, _ = model(inputs)  # (B, T, V)
    pieces = logits.flatten(0, 1).split(WIDE_TOKENS), targets.flatten().split(WIDE_TOKENS)
    sums = [
        F.cross_entropy(wide(some_logits), its_targets, ignore_index=SKIPPED, reduction="sum")
        for some_logits, its_targets in zip(*pieces, strict=True)
    ]
    return torch.stack(sums).sum() / (targets != SKIPPED).sum().clamp_min(1)


def rows_at_a_time(s: Settings, device: str, vocab_size: int) -> int:
    """With no gradient to keep, there is room for twice the logits that a training step holds."""
    return max(1, min(s.batch_size, 2 * head_rows(device, vocab_size) // s.block_size))


def evaluate(
    model: GPT,
    tokens: np.ndarray,
    s: Settings,
    world: World,
    ranks: Lockstep | None = None,
    measure: Measure = cross_entropy,
) -> float:
    """The mean over the targets of these held-out examples, each of which one rank scores."""
    inputs, targets = task_of(s).inputs_and_targets(tokens)
    counts = (targets != SKIPPED).sum(axis=1)
    size = rows_at_a_time(s, world.device.type, model.config.vocab_size)
    total = torch.zeros((), device=world.device)
    with evaluating(model), world.autocast():
        for start in progress(range(0, len(tokens), size * world.size), "evaluating"):
            if ranks:
                ranks.stop_if_overdue()
            first = start + world.rank * size
            rows = slice(first, first + size)
            share = float(counts[rows].sum() / counts.sum())
            if first >= len(tokens):  # under FSDP a rank with no rows left must still take part
                rows = slice(1)
            with batch_stance(s, world, len(inputs[rows])):
                total += share * measure(model, world.send(inputs[rows]), world.send(targets[rows]))
    mean = world.sum(total).item()
    if not math.isfinite(mean):
        raise Diverged(
            f"training diverged: the validation loss is {mean}. The checkpoints are untouched."
        )
    return mean
