"""A task is what a run learns: its examples, their inputs and targets, and their scores."""

import importlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from xsagpt.model import GPT, GPTConfig

if TYPE_CHECKING:
    from xsagpt.configurator import Settings
    from xsagpt.corpus.sources import HubName
    from xsagpt.world import World

# Imported on demand: they build on the modules that use this one.
TASKS = {
    "text": ("xsagpt.tasks.text", "Text"),
    "skill": ("xsagpt.tasks.skills", "Skill"),
    "translation": ("xsagpt.translation.task", "Translation"),
}
SKIPPED = -1  # a target that counts for nothing
Row = dict[str, Any]  # of metrics.jsonl
Measure = Callable[[GPT, Tensor, Tensor], Tensor]  # (model, inputs, targets) -> a mean over targets


class Position(NamedTuple):
    shard: int = 0
    row: int = 0  # examples of that shard already used


class Batch(NamedTuple):
    tokens: np.ndarray  # a row for each example of the global batch
    hash: str
    position: Position  # where the next batch starts
    epoch: int  # from 0


class Batches:
    """One for each step. They follow from the data, the seed and the step alone."""

    def __next__(self) -> Batch:
        raise NotImplementedError

    def ready(self, timeout: float | None = None) -> bool:
        """Wait for the next one, if it is made in the background."""
        return True

    def close(self) -> None:
        """Stop any such work."""


class Score(Protocol):
    def __call__(self, tokens: np.ndarray, *, measure: Measure = ...) -> float:
        """The mean over all the targets of these examples: by default, of the loss."""


class Source(Protocol):
    """What tells one body of data from another."""

    hub: "HubName | None"
    revision: str | None

    @property
    def fingerprint(self) -> str: ...


class Task:
    config: ClassVar[type[GPTConfig]] = GPTConfig
    network: ClassVar[type[GPT]] = GPT
    stand_in: ClassVar[type[GPT]] = GPT  # the same layers, called with plain rows of tokens
    fixed_shapes: ClassVar[bool] = True  # which compiling and the fast back ends need
    unused: ClassVar[dict[str, str]] = {}  # a setting that means nothing here -> why

    # What is known without the data.

    @classmethod
    def check(cls, s: "Settings") -> None:
        for name, why in cls.unused.items():
            if getattr(s, name, None) != getattr(type(s), name, None):
                raise ValueError(f"{name}={getattr(s, name)} {why}")

    @staticmethod
    def tokenizer(s: "Settings") -> str:
        raise NotImplementedError

    @staticmethod
    def inputs_and_targets(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError

    @staticmethod
    def blank(s: "Settings") -> np.ndarray:
        """A micro-batch of the usual shape, to compile with."""
        raise NotImplementedError

    # Finding the data.

    @staticmethod
    def locate(s: "Settings") -> "HubName | None":
        """None unless it is on the hub. Uses no network, and raises if there is no such data."""
        return None

    @staticmethod
    def source(s: "Settings", revision: str | None, known: Row | None, world: "World") -> Source:
        """`known` is what `identity` gave when the run began."""
        raise NotImplementedError

    # With the data open.

    def __init__(self, source: Any, s: "Settings", world: "World") -> None:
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


def task_name(settings: object) -> str:
    """Of a run's settings or a network's, as an object or as a dictionary."""
    given = settings if isinstance(settings, Mapping) else vars(settings)
    if given.get("languages"):
        return "translation"
    return "skill" if given.get("dataset", "").startswith("skill:") else "text"


def task_of(settings: object) -> type[Task]:
    module, name = TASKS[task_name(settings)]
    return getattr(importlib.import_module(module), name)
