"""A mixer is the part of a block in which tokens see one another. Attention is one.

Shapes as in model.py.
"""

import inspect
import sys
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar, get_args

from torch import Tensor, nn

from .inputs import Inputs

Value = TypeVar("Value")
# In an idea's class, `rank: Option[int] = 8  # its help` makes the flag --rank, and self.rank.
Option = Annotated[Value, "option"]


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

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        inputs = inputs.for_layer(inputs.cache, inputs.backend)  # a copy, to note x, q and k in
        inputs.x = x
        return self.mix_tokens(inputs)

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
