"""Tries ideas for the optimisers and the schedule on a small copy, before anything is trained."""

import copy
import math

import torch

from xsagpt.checks.check import Unsound, describe
from xsagpt.checks.miniature import VOCABULARY, miniature, random_tokens, seeded
from xsagpt.configurator import Settings
from xsagpt.model import ATTENTION, GPT
from xsagpt.optim import Schedule
from xsagpt.settings.plugins import stand_in_for
from xsagpt.system.console import SettingError
from xsagpt.training.groups import Combined, kinds_of, make_optimizer


def check_optimizer(s: Settings) -> None:
    kinds = ("muon", "adamw", "schedule")
    ideas = [(name, idea) for name, idea in ATTENTION.classes_of(s) if idea.part_kind in kinds]
    if s.eval_only:
        return
    for name, idea in ideas:
        of_schedule = idea.part_kind == "schedule"
        sets_momentum = of_schedule and idea.momentum is not Schedule.momentum
        if (idea.part_kind == "muon" or sets_momentum) and s.optimizer != "muon":
            raise SettingError(f"{name} changes Muon, which is not in use: give --optimizer=muon")
        if of_schedule and not (s.decay_lr or sets_momentum):
            raise SettingError(f"{name} changes the schedule, which decay_lr=False turns off")
    if not (ideas and s.model_check):
        return
    try:
        fault = fault_in_steps(s)
    except Exception as error:  # the user's code, which may raise anything
        fault = f"fails on a small copy ({describe(error)})"
    if fault:
        raise Unsound(f"the optimiser with {'+'.join(dict(ideas))} {fault}.")


def take_step(model: GPT, optimizer: Combined) -> None:
    tokens = random_tokens(model.config, 2)
    with seeded(0):
        model(tokens[:, :-1], tokens[:, 1:])[1].backward()
        optimizer.step()
    model.zero_grad()


def plan_of(schedule: Schedule, steps: range) -> dict[int, tuple[float, float]]:
    return {step: (schedule.rate(step), schedule.momentum(step)) for step in steps}


def fault_in_steps(s: Settings) -> str | None:
    """A run that is stopped after two steps must take the third as one that went on would."""
    config = s.model_config(VOCABULARY)
    model = miniature(config, network=stand_in_for(config), slim=True, strength=0.1)
    optimizer = make_optimizer(model, s, kinds_of(model, s))
    steps = range(0, s.max_iters, 1 + s.max_iters // 1000)
    planned = plan_of(optimizer.schedule, steps)
    for step, (rate, momentum) in planned.items():
        if not (isinstance(momentum, int | float) and 0 <= momentum < 1):
            return f"has a momentum of {momentum} at step {step}"
        if not (isinstance(rate, int | float) and 0 <= rate < math.inf):
            return f"has a learning rate of {rate} at step {step}"
    for _ in range(2):
        take_step(model, optimizer)

    stopped = copy.deepcopy(model)
    resumed = make_optimizer(stopped, s, optimizer.kinds)
    for p, twin in zip(model.parameters(), stopped.parameters(), strict=True):
        for name, value in optimizer.state[p].items():
            if not isinstance(value, torch.Tensor | int | float):
                return f"keeps `{name}` in its state, but only tensors and numbers can be saved"
            resumed.state[twin][name] = copy.deepcopy(value)
    take_step(model, optimizer)
    take_step(stopped, resumed)
    if not all(p.isfinite().all() for p in model.parameters()):
        return "makes weights that are not finite"
    same = all(map(torch.equal, model.parameters(), stopped.parameters()))
    if not same or plan_of(resumed.schedule, steps[::-1]) != planned:
        return "would not resume as it ran: keep what it remembers in `state`, and not in `self`"
    return None
