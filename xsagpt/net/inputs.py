"""What every part of the network is given beside the residual stream. Shapes as in model.py."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .cache import LayerCache
from .numerics import wide
from .ops import attention
from .rules import Mask, Rules

Backend = Callable[[Tensor, Tensor, Tensor, Rules, float], Tensor]  # (q, k, v, rules, dropout) -> y
ADDED_LOSS = "added loss"  # its key in `shared`


class Inputs:  # no dataclass, since FSDP would hand a block a copy of one, and of `shared`
    """The tokens and their positions, and ways to look back that also work when decoding."""

    def __init__(
        self,
        tokens: Tensor,
        rope: Tensor | None,
        mask: Mask,
        shared: dict[str, Any],
        cache: LayerCache | None = None,
        backend: Backend = attention,
    ) -> None:
        self.tokens = tokens  # (B, T) the id at each new position; at a sink, end-of-text
        self.rope = rope  # for `rotate`
        self.mask = mask  # which keys the network's settings let a query see
        self.shared = shared  # read and written by every layer; empty when a forward pass begins
        self.cache = cache
        self.backend = backend
        # Only within a mixer:
        self.x: Any = None  # (B, T, C) its input
        self.q: Any = None  # (B, T, H, D) attention's queries before RoPE
        self.k: Any = None  # and its keys
        self.output_changed = False  # whether `change_output` has run

    def for_layer(self, cache: LayerCache | None, backend: Backend) -> "Inputs":
        return Inputs(self.tokens, self.rope, self.mask, self.shared, cache, backend)

    def add_loss(self, term: Tensor) -> None:
        """Add a number to the training loss. The validation loss never has it."""
        self.shared[ADDED_LOSS] = self.shared.get(ADDED_LOSS, 0) + term

    @property
    def start(self) -> int:
        """The position of the first of the T queries."""
        return 0 if self.cache is None else self.cache.length

    @property
    def positions(self) -> Tensor:
        """(T,)"""
        return torch.arange(self.start, self.start + self.tokens.size(1), device=self.tokens.device)

    @property
    def place_in_document(self) -> Tensor:
        """(B, T) 0 where a document begins. Without document_mask, a sequence is one document."""
        if self.mask.document_starts is None:
            return self.positions.expand(len(self.tokens), -1)
        return self.positions - self.mask.document_starts[:, self.start :]

    # These make the cache keep x at every position.

    def history(self, name: str, x: Tensor) -> Tensor:
        """x (B, T, ...) at all positions so far (B, S, ...). The cache keeps it under `name`."""
        return x if self.cache is None else self.cache.history(name, x)

    def earlier(self, name: str, x: Tensor, steps: int) -> Tensor:
        """x (B, T, ...) from so many positions back, or 0 where the document had not begun."""
        return self.mask.shift(self.history(name, x), steps)[:, self.start :]

    def running_sum(self, name: str, x: Tensor) -> Tensor:
        """x (B, T, N) summed over each document so far, in float32 (B, S, N)."""
        return self.mask.cumsum(wide(self.history(name, x)))

    def running_mean(self, name: str, x: Tensor) -> Tensor:
        """x (B, T, N) averaged over each document so far, in float32 (B, T, N)."""
        return self.mask.mean(wide(self.history(name, x)))[:, self.start :]

    # These keep a state whose size does not grow with the length.

    def state(self, name: str, initial: Tensor) -> Tensor:
        """What `keep` was given in the last step of decoding, or else `initial`."""
        return initial if self.cache is None else self.cache.buffers.get(name, initial)

    def keep(self, name: str, state: Tensor) -> None:
        """For the next step of decoding. The batch comes first, so that beams can be reordered."""
        if self.cache is not None:
            self.cache.buffers[name] = state.clone()

    def recent(self, name: str, x: Tensor, count: int) -> list[Tensor]:
        """x (B, T, ...) from 0, 1, ... count - 1 positions back, or 0 before the document began."""
        T, furthest = x.size(1), count - 1
        name = self.cache.unused(f"last of {name}") if self.cache else name
        before = self.state(name, x.new_zeros(len(x), furthest, *x.shape[2:]))
        joined = torch.cat([before, x], dim=1)
        self.keep(name, joined[:, T:])
        shifted = [joined[:, furthest - back :][:, :T] for back in range(count)]
        if self.mask.document_starts is None:
            return shifted
        place = self.place_in_document.view(-1, T, *[1] * (x.dim() - 2))
        return [older.where(place >= back, 0) for back, older in enumerate(shifted)]

    def convolve(self, name: str, x: Tensor, taps: Tensor) -> Tensor:
        """A causal convolution of each channel: taps[n] weighs x from n positions back."""
        terms = [tap * old for tap, old in zip(taps, self.recent(name, x, len(taps)), strict=True)]
        return sum(terms[1:], terms[0])
