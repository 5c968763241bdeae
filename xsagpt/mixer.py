"""A mixer is the part of a block in which tokens see one another. Attention is one.

Shapes as in model.py.
"""

import inspect
import sys
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar, get_args

import torch
from torch import Tensor, nn

from .cache import LayerCache
from .numerics import wide
from .rules import Mask

Value = TypeVar("Value")
# In an idea's class, `rank: Option[int] = 8  # its help` makes the flag --rank, and self.rank.
Option = Annotated[Value, "option"]


class Context:
    """What travels from block to block in one forward pass, beside the residual stream."""

    def __init__(self, mask: Mask, shared: dict[str, Tensor]) -> None:
        self.mask = mask
        self.shared = shared


@dataclass
class Inputs:
    """What one layer is given, and its ways to look back that also work when decoding."""

    x: Tensor  # (B, T, C) the layer's input
    q: Any  # (B, T, H, D) queries before RoPE; None in a mixer that is not Attention
    k: Any  # (B, T, H, D) keys before RoPE
    rope: Tensor | None  # for `rotate`
    cache: LayerCache | None
    mask: Mask = field(default_factory=Mask)  # which keys the network's settings let a query see
    shared: dict[str, Tensor] = field(default_factory=dict)  # read and written by every layer

    @property
    def start(self) -> int:
        """The position of the first of the T queries."""
        return 0 if self.cache is None else self.cache.length

    @property
    def positions(self) -> Tensor:
        """(T,)"""
        return torch.arange(self.start, self.start + self.x.size(1), device=self.x.device)

    @property
    def place_in_document(self) -> Tensor:
        """(B, T) 0 where a document begins. Without document_mask, a sequence is one document."""
        if self.mask.document_starts is None:
            return self.positions.expand(len(self.x), -1)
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
        before = self.state(f"last of {name}", x.new_zeros(len(x), furthest, *x.shape[2:]))
        joined = torch.cat([before, x], dim=1)
        self.keep(f"last of {name}", joined[:, T:])
        shifted = [joined[:, furthest - back :][:, :T] for back in range(count)]
        if self.mask.document_starts is None:
            return shifted
        place = self.place_in_document.view(-1, T, *[1] * (x.dim() - 2))
        return [older.where(place >= back, 0) for back, older in enumerate(shifted)]

    def convolve(self, name: str, x: Tensor, taps: Tensor) -> Tensor:
        """A causal convolution of each channel: taps[n] weighs x from n positions back."""
        terms = [tap * old for tap, old in zip(taps, self.recent(name, x, len(taps)), strict=True)]
        return sum(terms[1:], terms[0])


class Mixer(nn.Module):
    """The base of every idea. One that is not softmax attention overrides `mix_tokens`."""

    init_std: ClassVar[dict[str, float]] = {}  # for its own parameters, by name
    optimizers: ClassVar[dict[str, str]] = {}  # under optimizer=muon: a name -> "muon" or "adamw"
    honoured_masks: ClassVar[tuple[str, ...]] = ()  # of window and document_mask
    hooks: ClassVar[tuple[str, ...]] = ()  # those of Attention's that it calls

    def __init__(self, config: Any, layer: int) -> None:
        super().__init__()
        self.config = config
        for name in config.options.keys() & options_of(type(self)).keys():
            value = config.options[name]
            setattr(self, name, tuple(value) if isinstance(value, list) else value)

    def forward(
        self,
        x: Tensor,
        rope: Tensor | None,
        cache: LayerCache | None = None,
        context: Context | None = None,
    ) -> Tensor:
        context = context or Context(Mask(self.config.window, self.config.n_sink), {})
        return self.mix_tokens(Inputs(x, None, None, rope, cache, context.mask, context.shared))

    def mix_tokens(self, inputs: Inputs) -> Tensor:
        """What is added to the residual stream (B, T, C). No position may see a later one."""
        raise NotImplementedError

    def with_first_values(self, v: Tensor, inputs: Inputs) -> Tensor:
        """value_residual, for a mixer that has a `first_value_share` in all but the first layer."""
        if not self.config.value_residual:
            return v
        first = inputs.shared.setdefault("first_value", v)
        share = getattr(self, "first_value_share", None)
        return v if share is None else v + share * (first - v)

    def readings(self, inputs: Inputs) -> dict[str, Tensor]:
        """Learned quantities for eval/similarity.py to show: one number, or one a head, each."""
        return {}

    @staticmethod
    def check(config: Any) -> None:
        """Raise ValueError if this idea cannot be built from `config`."""

    @staticmethod
    def default_layers(n_layer: int) -> Any:
        """The layers that have this idea. The others have standard attention."""
        return range(n_layer)


class Declaration(NamedTuple):
    kind: Any
    default: Any
    owner: type


def options_of(idea: type) -> dict[str, Declaration]:
    found = {}
    for owner in reversed(idea.__mro__):
        for name, kind in inspect.get_annotations(owner).items():
            if isinstance(kind, str) and "Option[" in kind:  # from __future__ import annotations
                kind = eval(kind, vars(sys.modules[owner.__module__]))
            if "option" in getattr(kind, "__metadata__", ()):
                if not hasattr(idea, name):
                    raise ValueError(f"the option {name} of {owner.__name__} needs a default")
                found[name] = Declaration(get_args(kind)[0], getattr(idea, name), owner)
    return found
