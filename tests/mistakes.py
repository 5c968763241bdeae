"""Variants with honest mistakes, and sound ones that look like them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from xsagpt.model import ATTENTION, Attention, Mixer, Option, Rules, rotate


def next_values(v):
    return F.pad(v[:, 1:], (0, 0, 0, 0, 0, 1))


class Rooted(Attention):
    """Sound, but noise can make its temperature negative, and its logits NaN."""

    start = 0.25

    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.temperature = nn.Parameter(torch.full((config.head_size,), self.start))

    def change_qkv(self, q, k, v, inputs):
        return q * self.temperature.sqrt(), k, v


class RootedLeak(Rooted):
    def change_qkv(self, q, k, v, inputs):
        return super().change_qkv(q, k, v + next_values(v), inputs)


class DrownedLeak(Rooted):
    """Strong noise gives NaN, which it hides."""

    def change_qkv(self, q, k, v, inputs):
        return q, k, v + (next_values(v) * (self.temperature.min() - 0.24).sqrt()).nan_to_num()


class Brittle(Attention):
    """It leaks, and any noise at all gives NaN."""

    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.fixed = nn.Parameter(torch.ones(config.head_size), requires_grad=False)

    def change_qkv(self, q, k, v, inputs):
        return q, k, v + next_values(v) + (-(self.fixed - 1).abs()).sqrt()


class LateLeak(Attention):
    """It leaks only once training has moved a buffer, which no noise does."""

    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.register_buffer("steps", torch.zeros(()))

    def change_qkv(self, q, k, v, inputs):
        self.steps += 4 * self.training
        return q, k, v.tanh() + (self.steps > 20) * next_values(v)


def by_position(q, inputs):
    return q * (torch.arange(q.size(1)) + inputs.start + 2.0).log()[:, None, None]


class Sharper(Attention):
    def change_qkv(self, q, k, v, inputs):
        return by_position(q, inputs), k, v


class LearnedSharper(Attention):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.scale = nn.Parameter(torch.full((config.n_head, 1), 0.1))

    def change_qkv(self, q, k, v, inputs):
        return self.scale * by_position(q, inputs), k, v


class SharperAndSquashed(Attention):
    def change_qkv(self, q, k, v, inputs):
        return by_position(q, inputs), k, v.tanh()


class OwnForward(Attention):
    """It calls no hook, and ignores the mask."""

    def forward(self, x, inputs):
        rope, cache = inputs.rope, inputs.cache
        q, k, v = self.queries_keys_values(x, inputs)
        q, k, v = (t.transpose(1, 2) for t in (rotate(q, rope), rotate(k, rope), v.tanh()))
        if cache is not None:
            k, v = cache.extend("k", k), cache.extend("v", v)
        return self.c_proj(inputs.backend(q, k, v, Rules(), 0.0).transpose(1, 2).flatten(2))


class OwnHeads(Attention):
    def make_heads(self, inputs):
        return [t.transpose(1, 2) for t in self.queries_keys_values(inputs.x, inputs)]


class Averaging(Mixer):
    """It claims to follow the window, and does not."""

    honoured_masks = ("window",)

    def mix_tokens(self, inputs):
        return inputs.running_mean("x", inputs.x)


class SharperAfterNorm(Attention):
    def change_normed_qk(self, q, k, inputs):
        return by_position(q, inputs), k


class SameRope(Attention):
    def encode_positions(self, q, k, inputs):
        return rotate(q, inputs.rope), rotate(k, inputs.rope)


class Optional(Attention):
    used: Option[float] = 0.5
    forgotten: Option[tuple[int, ...]] = (1, 2)

    def change_output(self, y, own, inputs):
        return y - self.used * own


class Wrapping(Attention):
    def forward(self, x, inputs):
        return super().forward(x.tanh(), inputs)


class AcrossQueries(Attention):
    def weigh_logits(self, logits):
        rows, keys = logits.shape[-2:]
        votes = logits[:, :1].relu().tril(keys - rows - 1)
        return (logits - votes.cumsum(-2) + votes).softmax(-1)


class CountsKeys(Attention):
    def weigh_logits(self, logits):
        return logits.sigmoid() / logits.size(-1)


class RowConstant(Attention):
    """A softmax is blind to what is added to a whole row."""

    def change_logits(self, inputs):
        return lambda logit, b, h, i, j: logit + 0.1 * i

    def change_output(self, y, own, inputs):
        return y - own


class Misspelt(Attention):
    def change_qkv(self, q, k, v, inputs):
        return q, k, v.tanh()

    def change_outputs(self, y, own, inputs):
        return y - own


class FromZero(Attention):
    """It starts as the identity, and learns."""

    second_start = 1.0

    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.first = nn.Parameter(torch.zeros(()))
        self.second = nn.Parameter(torch.tensor(self.second_start))

    def change_output(self, y, own, inputs):
        return y + self.first * self.second * own


class Stuck(FromZero):
    second_start = 0.0


class Nowhere(FromZero):
    @staticmethod
    def default_layers(n_layer):
        return range(4, n_layer)


class OnlyGradients(Attention):
    def change_qkv(self, q, k, v, inputs):
        return q, k.detach(), v


class WideWindow(Attention):
    def change_mask(self, mask, inputs):
        return mask.narrowed(window=50)


class Placebo(Attention):
    def change_output(self, y, own, inputs):
        return y * 3 / 3


@pytest.fixture(autouse=True)
def mistakes(monkeypatch):
    """In a test file that imports this, each class above is a mode under its own name."""
    for name, kind in globals().items():
        if getattr(kind, "__module__", None) == __name__ and isinstance(kind, type):
            monkeypatch.setitem(ATTENTION, name, kind)
