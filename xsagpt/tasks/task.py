"""A task is what a run learns: its examples, their inputs and targets, and their scores."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import numpy as np
from torch import Tensor

from xsagpt.configurator import Settings
from xsagpt.corpus.batches import Batches, Position
from xsagpt.model import GPT
from xsagpt.parallel.world import World

S = TypeVar("S", bound=Settings)
SKIPPED = -1  # a target that counts for nothing
Row = dict[str, Any]  # of metrics.jsonl
Measure = Callable[[GPT, Tensor, Tensor], Tensor]  # (model, inputs, targets) -> a mean over targets


class Score(Protocol):
    def __call__(self, tokens: np.ndarray, *, measure: Measure = ...) -> float:
        """The mean over all the targets of these examples: by default, of the loss."""


class OnHub(Protocol):
    @property
    def repo(self) -> str: ...

    @property
    def config(self) -> str | None: ...


class Source(Protocol):
    """What tells one body of data from another."""

    revision: str | None

    @property
    def hub(self) -> OnHub | None: ...

    @property
    def fingerprint(self) -> str: ...


class Task(Generic[S]):
    """`S` is the class of its settings."""

    fixed_shapes: ClassVar[bool] = True  # which compiling and the fast back ends need
    unused: ClassVar[dict[str, str]] = {}  # a setting that means nothing here -> why

    # What is known without the data.

    @classmethod
    def check(cls, s: S) -> None:
        for name, why in cls.unused.items():
            if getattr(s, name) != getattr(type(s), name):
                raise ValueError(f"{name}={getattr(s, name)} {why}")

    @staticmethod
    def inputs_and_targets(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError

    @staticmethod
    def blank(s: S) -> np.ndarray:
        """A micro-batch of the usual shape, to compile with."""
        raise NotImplementedError

    # Finding the data.

    @staticmethod
    def locate(s: S) -> OnHub | None:
        """None unless it is on the hub. Uses no network, and raises if there is no such data."""
        return None

    @staticmethod
    def source(s: S, revision: str | None, known: Row | None, world: World) -> Source:
        """`known` is what `identity` gave when the run began."""
        raise NotImplementedError

    # With the data open.

    def __init__(self, source: Any, s: S, world: World) -> None:
        self.data, self.s = source, s

    def identity(self) -> Row:
        """What a run records, so that it never goes on with other data."""
        hub = self.data.hub and [self.data.hub.repo, self.data.hub.config]
        return {"fingerprint": self.data.fingerprint, "hub": hub, "revision": self.data.revision}

    def describe(self) -> str:
        raise NotImplementedError

    def describe_validation(self) -> str:
        raise NotImplementedError

    def batches(self, step: int, position: Position) -> Batches:
        raise NotImplementedError

    def evaluate(self, score: Score, finished: bool, known: Row | None = None) -> Row:
        """val_loss, and any other scores. Those that are `known` already are kept."""
        raise NotImplementedError

    def lacks(self, known: Row | None, finished: bool) -> bool:
        """Whether `evaluate` has anything to add."""
        return not known

    def keep_in(self, folder: Path) -> None:
        """Copy into the run's folder what is needed to use its model, such as a tokenizer."""

    def close(self) -> None:
        """Stop any workers."""
