"""model.py's attention over a whole sentence: a mask that is not causal, and cross-attention.

Shapes as in model.py. Sentences are padded on the right.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xsagpt.model import Inputs
from xsagpt.net import ops
from xsagpt.net.numerics import wide
from xsagpt.net.portable import Tile, tile_logits, tile_weights
from xsagpt.net.rules import Mask, Rule, Rules


@dataclass(frozen=True)
class Sentence:
    """Stands in for a `Mask`. A query sees every key of the source sentence, and no padding."""

    lengths: Tensor  # (B,)
    rules: tuple[Rule, ...] = ()
    document_starts = None

    def narrowed(self, window: int | None = None, rule: Rule | None = None) -> "Sentence":
        """A window reaches as far ahead as it does back."""
        near = [] if window is None else [lambda b, h, i, j: (i - j).abs() < window]
        return replace(self, rules=(*self.rules, *near, *([rule] if rule else [])))

    def is_causal(self) -> bool:
        return False

    def sees(self, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        seen = j < self.lengths[b]
        for rule in self.rules:
            seen = seen & rule(b, h, i, j)
        return seen

    def rank(self, b: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return j

    def keys_seen(self, i: Tensor) -> Tensor:
        return self.lengths[:, None].expand(-1, len(i))

    def shift(self, x: Tensor, steps: int) -> Tensor:
        return Mask().shift(x, steps)

    def mean(self, x: Tensor) -> Tensor:
        """x (B, S, N) averaged over the sentence: the same for every query. -> (B, 1, N)"""
        lengths = self.lengths[:, None, None]
        real = torch.arange(x.size(1), device=x.device)[:, None] < lengths
        return x.where(real, 0).sum(1, keepdim=True) / lengths

    def cumsum(self, x: Tensor) -> Tensor:
        raise ValueError("a running sum needs a causal mask")


def dense(q: Tensor, k: Tensor, v: Tensor, rules: Rules, p: float) -> Tensor:
    """The back end. Sentences are so short that the whole T x S matrix is the fastest way."""
    b, h, i, j = (torch.arange(n, device=q.device) for n in (*q.shape[:3], k.size(2)))
    if isinstance(rules.mask, Mask):  # the decoder's queries follow the keys in its cache
        i = i + len(j) - len(i)
    indices = b[:, None, None, None], h[:, None, None], i[:, None], j
    everything = Tile(slice(None), slice(None), indices)
    with torch.autocast(q.device.type, enabled=False):
        logits = tile_logits(wide(q), wide(k), everything)
        weights, log_sum = tile_weights(logits, everything, rules)
        y = F.dropout(weights, p) @ wide(v)
    return y if log_sum is None else ops.keep_share(y, log_sum, rules)


@cache
def crossing(variant: Any) -> Any:
    """That class of attention, with its keys and values taken from the source sentence."""

    class Cross(variant):
        def project_rows(self, x: Tensor, rows: slice) -> Tensor:
            weight, bias = self.c_attn.weight, self.c_attn.bias
            heads = F.linear(x, weight[rows], None if bias is None else bias[rows])
            return heads.unflatten(-1, (-1, self.config.head_size))

        def source_heads(self, source: Tensor) -> Tensor:
            """(B, S, C) -> its keys and then its values (B, S, 2 x heads, D)"""
            return self.project_rows(source, slice(self.width, None))

        def queries_keys_values(self, x: Tensor, inputs: Inputs) -> tuple[Tensor, ...]:
            heads = inputs.shared["source_heads"]
            missing = max(0, x.size(1) - heads.size(1))  # `attend` expects a key for each query
            k, v = F.pad(heads, (0, 0, 0, 0, 0, missing)).chunk(2, dim=2)
            return self.project_rows(x, slice(self.width)), k, v

    return Cross
