"""What a layer's hooks ask of its softmax, as data that the back ends and the probes read."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# As in FlexAttention: (logit, batch, head, query position, key position) -> logit, and
# (batch, head, query position, key position) -> is the key seen? The arguments broadcast.
Score = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class Mask(NamedTuple):
    """Which of the keys up to its own a query sees. Positions count the sinks."""

    window: int | None = None  # only the last so many
    n_sink: int = 0  # the first so many are seen whatever the window and the document
    document_starts: Tensor | None = None  # (B, S) where each position's document begins
    rules: tuple[Rule, ...] = ()  # further conditions

    def narrowed(self, window: int | None = None, rule: Rule | None = None) -> "Mask":
        """With a shorter window, which saves time, or any further condition, which does not."""
        windows = [w for w in (self.window, window) if w is not None]
        rules = self.rules if rule is None else (*self.rules, rule)
        return Mask(min(windows) if windows else None, self.n_sink, self.document_starts, rules)

    def is_causal(self) -> bool:
        """And nothing more."""
        return self.window is None and self.document_starts is None and not self.rules

    def first(self, b: Any, i: Tensor) -> Tensor:
        """The first key after the sinks that the window and the document allow."""
        first = torch.zeros_like(i) if self.window is None else i - self.window + 1
        if self.document_starts is not None:
            first = torch.maximum(first, self.document_starts[b, i])
        return first.clamp_min(self.n_sink)

    def sees(self, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        seen = j <= i
        if self.window is not None or self.document_starts is not None:
            seen = seen & ((j >= self.first(b, i)) | (j < self.n_sink))
        for rule in self.rules:
            seen = seen & rule(b, h, i, j)
        return seen

    def rank(self, b: Tensor, i: Tensor, j: Tensor) -> Tensor:
        """Key j's place, from 0, among the keys that the window and the document leave query i."""
        if self.window is None and self.document_starts is None:
            return j
        return torch.where(j < self.n_sink, j, j - self.first(b, i) + self.n_sink)

    def keys_seen(self, i: Tensor) -> Tensor:
        """How many keys the window and the document leave the queries i (T,). -> (B or 1, T)"""
        return torch.atleast_2d(i - self.first(slice(None), i) + self.n_sink + 1)

    def shift(self, x: Tensor, steps: int) -> Tensor:
        """x (B, S, ...) moved so many positions later, with 0 at the start of each document."""
        if steps < 0:
            raise ValueError(f"steps={steps} would look ahead")
        source = torch.arange(x.size(1), device=x.device) - steps
        exists = source[None] >= (0 if self.document_starts is None else self.document_starts)
        return x.roll(steps, 1).where(exists.view(*exists.shape, *[1] * (x.dim() - 2)), 0)

    def cumsum(self, x: Tensor) -> Tensor:
        """x (B, S, N) summed over the sinks and the position's own document."""
        if self.document_starts is None:
            return x.cumsum(1)
        # In float64, so that earlier documents leave no trace in the rounding.
        total = F.pad(x.cumsum(1, dtype=x.dtype if x.is_mps else torch.float64), (0, 0, 1, 0))
        starts = self.document_starts.clamp_min(self.n_sink)[..., None].expand_as(x)
        between = total.gather(1, starts) - total[:, self.n_sink, None]
        return (total[:, 1:] - between).to(x.dtype)

    def mean(self, x: Tensor) -> Tensor:
        """The mean of what `cumsum` adds up."""
        return self.cumsum(x) / self.cumsum(torch.ones_like(x[..., :1]))


class Rules:
    """How one layer's attention differs from a causal softmax: what its hooks asked for."""

    def __init__(
        self,
        mask: Mask | None = None,
        score: Score | None = None,
        weigh: Callable[[Tensor], Tensor] | None = None,
        kept_share: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        self.mask = Mask() if mask is None else mask
        self.score, self.weigh, self.kept_share = score, weigh, kept_share
        self.followed = False  # set by Attention.softmax

    def are_plain(self) -> bool:
        unchanged = self.score is None and self.weigh is None and self.kept_share is None
        return unchanged and self.mask.is_causal()

    def check_followed(self, layer: object) -> None:
        if not (self.followed or self.are_plain()):
            raise ValueError(
                f"{type(layer).__name__} computes its weights without Attention.softmax, so "
                "window, document_mask and hooks on the mask or the logits would be ignored. "
                "Use the hook weigh_logits, or turn those off."
            )
