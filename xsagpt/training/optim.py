"""The optimiser and its schedule."""

import math
from typing import Any

import torch

from xsagpt.configurator import Settings
from xsagpt.model import GPT


class Combined(torch.optim.Optimizer):
    """Several optimisers behind one schedule, one loss scaler and one table of state."""

    def __init__(self, *parts: torch.optim.Optimizer) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self.parts = parts
        for part in parts:
            part.state = self.state

    def step(self, closure: Any = None) -> Any:
        for part in self.parts:
            part.step()


def make_optimizer(model: GPT, s: Settings) -> torch.optim.Optimizer:
    # Muon suits maps between hidden spaces: not the embedding, nor a variant's one row per head.
    hidden = [p for p in model.transformer.h.parameters() if p.dim() == 2 and len(p) > s.n_head]
    taken = {id(p) for p in hidden if s.optimizer == "muon"}
    rest = [p for p in model.parameters() if id(p) not in taken]
    groups = [
        {"params": [p for p in rest if p.dim() >= 2], "weight_decay": s.weight_decay},
        {"params": [p for p in rest if p.dim() < 2], "weight_decay": 0.0},
    ]
    adamw = torch.optim.AdamW(groups, s.learning_rate, (s.beta1, s.beta2), fused=True)
    if not taken:
        return adamw
    # Scaled to the size of AdamW's updates, so that one learning rate serves both.
    muon = torch.optim.Muon(hidden, s.learning_rate, s.weight_decay, adjust_lr_fn="match_rms_adamw")
    return Combined(muon, adamw)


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
