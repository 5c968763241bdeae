"""A part is whatever an idea can subclass: attention, the MLP, an optimiser and so on."""

import inspect
import sys
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar, get_args

from torch import nn

Value = TypeVar("Value")
# In an idea's class, `rank: Option[int] = 8  # its help` makes the flag --rank, and self.rank.
Option = Annotated[Value, "option"]


class Part:
    part_kind: ClassVar[str]  # which part it is. Ideas of one kind stack into one class

    def take_options(self, config: Any) -> None:
        self.config = config
        for name in config.options.keys() & options_of(type(self)).keys():
            value = config.options[name]
            setattr(self, name, tuple(value) if isinstance(value, list) else value)

    @staticmethod
    def check(config: Any) -> None:
        """Raise ValueError if this idea cannot be built from `config`."""


class Layer(Part, nn.Module):
    """A part of the network."""

    init_std: ClassVar[dict[str, float]] = {}  # for its own parameters, by name
    optimizers: ClassVar[dict[str, str]] = {}  # under optimizer=muon: a name -> "muon" or "adamw"

    def __init__(self, config: Any, layer: int | None = None) -> None:
        super().__init__()
        self.take_options(config)

    @staticmethod
    def default_layers(n_layer: int) -> Any:
        """The layers that have this idea."""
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
