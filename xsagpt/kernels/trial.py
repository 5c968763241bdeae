"""Trying a back end on the layers of a narrow copy of the network, against the plain form."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from xsagpt.model import Attention, GPTConfig
from xsagpt.net import ops
from xsagpt.net.inputs import Backend, Inputs
from xsagpt.net.numerics import wide
from xsagpt.net.rules import Rules
from xsagpt.settings.plugins import network_for
from xsagpt.system import device as devices

Call = tuple[Tensor, Tensor, Tensor, Rules]  # of a back end: q, k, v and the rules
# Relative. Rounding to bfloat16 gives about 0.01.
TOLERANCE = {torch.float64: 1e-8, torch.float32: 5e-3, torch.bfloat16: 0.04, torch.float16: 0.01}


class Unsuited(Exception):
    """A back end cannot do what a layer asks."""


def own_values(q: Tensor, k: Tensor, v: Tensor, rules: Rules, p: float) -> Tensor:
    """A back end that computes nothing."""
    return v[:, :, -q.size(2) :]


class Trial:
    """One attention layer, and what it was given in a forward pass."""

    def __init__(self, layer: Attention, x: Tensor, inputs: Inputs) -> None:
        self.layer, self.x, self.inputs = layer, x, inputs
        self.shared = tree_map_only(Tensor, Tensor.detach, inputs.shared)  # before it adds its own

    def output(self, backend: Backend, dtype: torch.dtype, compiled: bool = False) -> Tensor:
        precise = torch.promote_types(dtype, torch.float32)
        self.x = self.x.detach().to(precise).requires_grad_()
        layer, inputs = self.layer.to(precise), self.inputs.for_layer(None, backend)
        inputs.shared = tree_map_only(
            Tensor, lambda t: t.to(precise) if t.is_floating_point() else t, self.shared
        )
        forward = torch.compile(layer.forward, dynamic=False) if compiled else layer.forward
        with devices.autocast(self.x.device, torch.float32 if dtype == precise else dtype):
            return forward(self.x, inputs)

    def calls(self) -> list[Call]:
        """One for each softmax that the layer takes."""
        found = []

        def note(q: Tensor, k: Tensor, v: Tensor, rules: Rules, p: float) -> Tensor:
            found.append((q, k, v, rules))
            return own_values(q, k, v, rules, p)

        self.output(note, torch.float32)
        return found

    def agreeing(self, backend: Backend, dtype: torch.dtype, compiled: bool = False) -> Backend:
        """That back end, if its output and every gradient are those of `ops.attention`."""
        results, dy = [], torch.randn_like(self.x)
        for output in (
            partial(self.output, backend, compiled=compiled),
            partial(self.output, ops.attention),
        ):
            y = output(dtype)
            inputs = [self.x, *(p for p in self.layer.parameters() if p.requires_grad)]
            grads = torch.autograd.grad(y, inputs, dy.to(y), materialize_grads=True)
            results.append([wide(t.detach()) for t in (y, *grads)])
        # A gradient that nearly cancels is mostly rounding, so it is judged beside the others.
        floor = 0.05 * max(t.norm() for t in results[1][1:])
        errors = [(a - b).norm() / b.norm().clamp_min(floor) for a, b in zip(*results, strict=True)]
        errors.append((results[0][0] - results[1][0]).norm() / results[1][0].norm())
        error = torch.stack(errors).max().item()
        if not error < TOLERANCE[dtype]:
            raise Unsuited(f"it differs from model.py by {100 * error:.2g}%")
        return backend


def trials(config: GPTConfig, device: torch.device) -> list[list[Trial]]:
    """For each block, one for each time that it calls an attention layer.

    The copy has the run's own heads, on which the kernels depend. Its length leaves the same
    remainder in a GPU's tiles."""
    config = replace(config, dropout=0.0)
    narrow: dict[str, Any] = {"n_embd": min(config.n_embd, 128), "head_dim": config.head_size}
    narrow |= {"mlp_width": 64, "vocab_size": 64, "end_of_text": -1}
    length = min(config.block_size, 256 + config.block_size % 128)
    try:
        return trials_of(replace(config, **narrow), length, device)
    except Exception:  # an idea may rule out those sizes, and may raise anything
        return trials_of(config, config.block_size, device)


@torch.no_grad()
def trials_of(config: GPTConfig, length: int, device: torch.device) -> list[list[Trial]]:
    with device:
        model = network_for(config)(config, 0, [own_values] * config.n_layer)
    for p in model.parameters():  # a weight that starts at 0 would hide what it multiplies
        p += torch.randn_like(p) * (p[0].numel() ** -0.5 if p.dim() > 1 else 0.1)

    def note(own: list[Trial], layer: Attention, args: Any, kwargs: Any) -> None:
        own.append(Trial(layer, *args, **kwargs))

    found: list[list[Trial]] = [[] for _ in model.transformer.h]
    for block, own in zip(model.transformer.h, found, strict=True):
        for layer in block.modules():
            if isinstance(layer, Attention):
                layer.register_forward_pre_hook(partial(note, own), with_kwargs=True)
    model.hidden(torch.randint(config.vocab_size, (2, length), device=device))
    return found
