"""Which optimiser, learning rate and weight decay each weight gets."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from xsagpt.configurator import Settings
from xsagpt.model import ATTENTION, GPT
from xsagpt.net.assembly import class_for
from xsagpt.net.initial import is_stack
from xsagpt.optim import AdamW, Muon, Schedule
from xsagpt.settings.plugins import network_for
from xsagpt.system.console import SettingError

REFERENCE_HEADS = 4


class Combined(torch.optim.Optimizer):
    """Muon and AdamW behind one loss scaler and one table of state, with their schedule."""

    def __init__(self, parts: list[Any], schedule: Schedule, kinds: dict[str, str]) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self.parts, self.schedule, self.kinds = parts, schedule, kinds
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
    matrices = {name: p for name, p in model.named_parameters() if p.dim() >= 2}
    return {name: p.size(-2) / model.config.n_head for name, p in matrices.items()}


def asked_for(model: GPT) -> dict[str, str]:
    """Each weight that an idea names in its `optimizers` -> "muon" or "adamw"."""
    asked = dict[str, str]()
    for prefix, module in model.named_modules():
        for name, optimizer in getattr(module, "optimizers", {}).items():
            own = [n for n, _ in module.named_parameters() if f"{n}.".startswith(f"{name}.")]
            if not own or optimizer not in ("muon", "adamw"):
                raise SettingError(
                    f"{type(module).__name__}.optimizers has {name!r}: {optimizer!r}. It must give "
                    "'muon' or 'adamw' for the name of a weight or a layer."
                )
            asked |= {f"{prefix}.{weight}".lstrip("."): optimizer for weight in own}
    return asked


def kinds_of(model: GPT, s: Settings) -> dict[str, str]:
    """Each weight's name -> embedding, head, hidden (Muon's), matrix or vector."""
    rows, asked = (rows_to_heads(model), asked_for(model)) if s.optimizer == "muon" else ({}, {})
    kinds = {}
    for name, p in model.named_parameters():
        owner = model.get_submodule(name.rpartition(".")[0])
        is_matrix = p.dim() == 2 or is_stack(owner, p)
        # Muon suits maps between hidden spaces, and not a gate with one row for each head.
        suits = name.startswith("transformer.h.") and rows.get(name, math.inf) > 1
        if p.dim() < 2 or getattr(p, "_no_weight_decay", False):  # as Mamba and fla mark them
            kinds[name] = "vector"
        elif is_matrix and asked.get(name) == "muon":
            kinds[name] = "hidden"
        elif isinstance(owner, nn.Embedding) or name == "sinks":
            kinds[name] = "embedding"  # a tied head too
        elif name == "lm_head.weight":
            kinds[name] = "head"
        elif s.optimizer == "muon" and is_matrix and suits and name not in asked:
            kinds[name] = "hidden"
        else:
            kinds[name] = "matrix"
    return kinds


def make_optimizer(
    model: GPT, s: Settings, kinds: dict[str, str], process_group: Any = None
) -> Combined:
    """A group's learning rate is the schedule's times its `lr_scale`. The ranks of
    `process_group` must take every step together."""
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
    groups = {}
    for kind, scale in scales.items():
        if params := [p for name, p in model.named_parameters() if kinds[name] == kind]:
            decay = 0.0 if kind == "vector" else s.weight_decay / scale  # the same for any scale
            groups[kind] = {"params": params, "lr_scale": scale, "weight_decay": decay}
    parts = []
    if hidden := groups.pop("hidden", None):
        muon = class_for(Muon, s, ATTENTION)([hidden], s)
        muon.process_group = process_group
        parts.append(muon)
    parts.append(class_for(AdamW, s, ATTENTION)(list(groups.values()), s))
    return Combined(parts, class_for(Schedule, s, ATTENTION)(s), kinds)
