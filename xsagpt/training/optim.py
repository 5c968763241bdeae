"""The optimiser and its schedule."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from xsagpt.configurator import Settings
from xsagpt.console import SettingError
from xsagpt.model import GPT
from xsagpt.networks import network_for
from xsagpt.training.muon import Muon

REFERENCE_HEADS = 4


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


def rows_to_heads(model: GPT) -> dict[str, float]:
    """For each matrix, in a copy of the network that has four heads, so that the size of a run
    cannot change the answer. An idea that rules out four heads is taken as it is."""
    config = model.config
    if config.n_head != REFERENCE_HEADS:
        shape: Any = {"n_head": REFERENCE_HEADS, "head_dim": config.head_size}
        with suppress(ValueError, AssertionError, RuntimeError), torch.device("meta"):
            config = replace(config, **shape, n_kv_head=config.n_kv_head and 1)
            model = network_for(config)(config)
    return {
        name: len(p) / model.config.n_head for name, p in model.named_parameters() if p.dim() == 2
    }


def for_muon(model: GPT, chosen: dict[str, str]) -> list[torch.Tensor]:
    """Muon suits maps between hidden spaces, and not a gate with one row for each head. A mixer
    can say otherwise in `optimizers`, and `chosen` overrules both."""
    rows, asked = rows_to_heads(model), dict[str, str]()
    for prefix, module in model.named_modules():
        own = [f"{prefix}.{name}" for name, _ in module.named_parameters()]
        for name, optimizer in getattr(module, "optimizers", {}).items():
            meant = [full for full in own if f"{full}.".startswith(f"{prefix}.{name}.")]
            if not meant or optimizer not in ("muon", "adamw"):
                raise SettingError(
                    f"{type(module).__name__}.optimizers has {name!r}: {optimizer!r}. It must give "
                    "'muon' or 'adamw' for the name of a weight or a layer."
                )
            asked |= dict.fromkeys(meant, optimizer)
    found = []
    for name, p in model.transformer.h.named_parameters("transformer.h"):
        usual = "muon" if rows.get(name, math.inf) > 1 else "adamw"
        if p.dim() == 2 and (asked | chosen).get(name, usual) == "muon":
            found.append(p)
    return found


def kind_of(
    model: GPT, s: Settings, chosen: dict[str, str] | None = None
) -> dict[torch.Tensor, str]:
    """Sorts the parameters into those that may have learning rates of their own."""
    kinds: dict[torch.Tensor, str] = {}
    for p in model.parameters():
        kinds[p] = "matrix" if p.dim() >= 2 else "vector"
    if s.optimizer == "muon":
        kinds |= dict.fromkeys(for_muon(model, chosen or {}), "hidden")
    kinds[model.lm_head.weight] = "head"
    tables = [m.weight for m in model.transformer.children() if isinstance(m, nn.Embedding)]
    for table in (*tables, model.sinks):
        if table is not None:
            kinds[table] = "embedding"  # a tied head too
    return kinds


def make_optimizer(
    model: GPT, s: Settings, chosen: dict[str, str] | None = None
) -> torch.optim.Optimizer:
    """A group's learning rate is the schedule's times its `lr_scale`. `chosen` names the optimiser
    that each weight has had so far, in a run that goes on."""
    narrower = s.lr_width / s.n_embd if s.lr_width else 1.0
    # To move its output alike at any width, a matrix needs AdamW's rate to go as 1 / width. Muon's
    # updates are orthogonal, and so spread over more directions: its rate goes as 1 / sqrt(width).
    scales = {
        "hidden": math.sqrt(narrower),
        "matrix": narrower,
        "head": s.head_lr_scale * narrower,
        "embedding": s.embedding_lr_scale,
        "vector": 1.0,
    }
    kinds, groups = kind_of(model, s, chosen), {}
    for kind, scale in scales.items():
        if params := [p for p in model.parameters() if kinds[p] == kind]:
            decay = 0.0 if kind == "vector" else s.weight_decay / scale  # the same for any scale
            groups[kind] = {"params": params, "lr_scale": scale, "weight_decay": decay}
    hidden = groups.pop("hidden", None)
    adamw = torch.optim.AdamW(groups.values(), s.learning_rate, (s.beta1, s.beta2), fused=True)
    return Combined(Muon([hidden], s.learning_rate, s.muon_momentum), adamw) if hidden else adamw


def learning_rate(step: int, s: Settings) -> float:
    """For the update that follows `step` finished ones: a linear warm-up, then the schedule."""
    assert s.lr_decay_iters is not None and s.min_lr is not None, "settings must be resolved"
    if not s.decay_lr:
        return s.learning_rate
    if step < s.warmup_iters:
        return s.learning_rate * (step + 1) / (s.warmup_iters + 1)
    if step >= s.lr_decay_iters:
        return s.min_lr
    if s.schedule == "wsd":  # flat, and then a straight line down
        decay_steps = min(s.decay_fraction * s.lr_decay_iters, s.lr_decay_iters - s.warmup_iters)
        remaining = min(1.0, (s.lr_decay_iters - step) / decay_steps)
        return s.min_lr + (s.learning_rate - s.min_lr) * remaining
    progress = (step - s.warmup_iters) / (s.lr_decay_iters - s.warmup_iters)
    return s.min_lr + (s.learning_rate - s.min_lr) * (1 + math.cos(math.pi * progress)) / 2
