"""Variants written against the interface of the first release. They must never need an edit."""

import torch
from torch import nn

from xsagpt.model import ATTENTION, Attention, rotate, wide


class Gated(Attention):
    """Its own layer, left to be initialised, and each field of Inputs."""

    init_std = {"temperature": 0.3}  # noqa: RUF012

    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.gate = nn.Linear(config.n_embd, config.n_head)
        self.mix = nn.Parameter(torch.empty(config.head_size, config.head_size))
        self.temperature = nn.Parameter(torch.zeros(config.n_head))

    def attend(self, q, k, v, inputs):
        x, before_rope, _, rope, cache = inputs
        second = rotate(before_rope @ self.mix + inputs.k, rope).transpose(1, 2)
        seen = x[:, None] if cache is None else cache.extend("x", x[:, None])
        y = self.softmax(q * self.temperature.exp()[:, None, None], k, v + seen[..., :1])
        return wide(y) * self.gate(x).sigmoid().mT[..., None] + self.softmax(second, k, v)


class AfterExclusive(ATTENTION["xsa"]):
    """It builds on another entry, with a step that does not commute with that one's."""

    def attend(self, q, k, v, inputs):
        return super().attend(q, k, v, inputs._replace(cache=None)).tanh() + 0.1


class Windowed(Attention):
    """It gives `softmax` a Gaussian, and overrides it."""

    def softmax(self, q, k, v, *gaussian):
        return super().softmax(2 * q, k, v, *gaussian)

    def attend(self, q, k, v, inputs):
        centre = torch.arange(k.size(2))[-q.size(2) :].expand(q.shape[:3]) - 1.0
        return self.softmax(q, k, v, centre, torch.full_like(centre, 3.0))


class OwnForward(Attention):
    def forward(self, x, rope, cache=None):
        return super().forward(x.tanh(), rope, cache)


RELEASED = {
    "old_gated": Gated,
    "old_after_xsa": AfterExclusive,
    "old_windowed": Windowed,
    "old_forward": OwnForward,
}
