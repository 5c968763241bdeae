"""Variants that follow the docs of earlier releases. tests/stored has their losses."""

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
        x, before_rope, rope, cache = inputs.x, inputs.q, inputs.rope, inputs.cache
        second = rotate(before_rope @ self.mix + inputs.k, rope).transpose(1, 2)
        seen = x[:, None] if cache is None else cache.extend("x", x[:, None])
        y = self.softmax(q * self.temperature.exp()[:, None, None], k, v + seen[..., :1])
        return wide(y) * self.gate(x).sigmoid().mT[..., None] + self.softmax(second, k, v)


class AfterExclusive(ATTENTION["xsa"]):
    """It builds on another entry, with a step that does not commute with that one's."""

    def attend(self, q, k, v, inputs):
        return super().attend(q, k, v, inputs).tanh() + 0.1


RELEASED = {
    "old_gated": Gated,
    "old_after_xsa": AfterExclusive,
}


# Written against the second release.


class EveryHook(Attention):
    """A weight with a row for each head, which Muon leaves to AdamW, and a narrow one."""

    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.fade = nn.Linear(config.n_embd, config.n_head)
        self.down = nn.Linear(config.n_embd, 6, bias=False)
        self.up = nn.Linear(6, config.head_size, bias=False)

    def change_qkv(self, q, k, v, inputs):
        v = v + inputs.earlier("v", v, 1) + self.up(self.down(inputs.x))[:, :, None]
        return q, k + inputs.shared.setdefault("first_keys", k), v

    def change_mask(self, mask, inputs):
        return mask.narrowed(window=9, rule=lambda b, h, i, j: j != i - 2)

    def change_logits(self, inputs):
        total = inputs.running_sum("fade", self.fade(inputs.x).sigmoid())
        return lambda logit, b, h, i, j: logit + total[b, j, h] / 4

    def kept_share(self, log_sum):
        return log_sum.sigmoid()

    def change_output(self, y, own, inputs):
        return y + inputs.running_mean("x", inputs.x)[:, None, :, : y.size(3)]


class Farther(ATTENTION["shaw"]):
    farthest = 3


class Recurrent(Attention):
    """No softmax, and a state of its own among the cache's buffers."""

    def attend(self, q, k, v, inputs):
        T = q.size(2)
        states = (k[:, :, -T:, :, None] * v[:, :, -T:, None]).cumsum(2)
        if inputs.cache is not None:
            states = states + inputs.cache.buffers.get("state", 0)
            inputs.cache.buffers["state"] = states[:, :, -1:]
        return (q[..., None] * states).sum(-2).tanh()


RELEASED |= {"old_hooks": EveryHook, "old_farther": Farther, "old_recurrent": Recurrent}
