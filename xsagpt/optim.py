"""The optimiser and its schedule."""

import math

import torch

from xsagpt.configurator import Settings
from xsagpt.model import GPT


def make_optimizer(model: GPT, s: Settings) -> torch.optim.Optimizer:
    groups = [
        {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": s.weight_decay},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, s.learning_rate, (s.beta1, s.beta2), fused=True)


def learning_rate(step: int, s: Settings) -> float:
    """For the update that follows `step` finished ones: linear warm-up, then a cosine."""
    assert s.lr_decay_iters is not None and s.min_lr is not None, "settings must be resolved"
    if not s.decay_lr:
        return s.learning_rate
    if step < s.warmup_iters:
        return s.learning_rate * (step + 1) / (s.warmup_iters + 1)
    if step >= s.lr_decay_iters:
        return s.min_lr
    progress = (step - s.warmup_iters) / (s.lr_decay_iters - s.warmup_iters)
    return s.min_lr + (s.learning_rate - s.min_lr) * (1 + math.cos(math.pi * progress)) / 2
