"""Skills: made-up sequences, drawn anew for every step, of which only the answers are scored."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import xxhash
from numpy.random import Generator
from torch import Tensor

from xsagpt.configurator import Settings
from xsagpt.corpus.batches import Batch, Batches, Position
from xsagpt.corpus.sources import HubName
from xsagpt.model import GPT
from xsagpt.parallel.world import World
from xsagpt.tasks.task import SKIPPED, Row, Score, Task
from xsagpt.tasks.text import TEXT_SETTINGS
from xsagpt.tokens import tokenizer_files
from xsagpt.tokens.tokenizer import vocab_size

VERSION = 1  # of the sequences below. A run does not go on with those of another.
SHORTEST = 16
Example = tuple[np.ndarray, np.ndarray]  # tokens (length,), and which of them are answers


def recall(random: Generator, length: int, symbols: int) -> Example:
    """Pairs of a key and its value. A value is an answer if its key has come before. There are as
    many keys as pairs, so the way back to a key may be of any length."""
    pairs = length // 2
    n_keys = min(pairs, symbols // 2)
    value_of = n_keys + random.integers(n_keys, size=n_keys)
    keys = random.integers(n_keys, size=pairs)
    keys[-1] = keys[0]  # so that every sequence has an answer
    seen_before = np.ones(pairs, bool)
    seen_before[np.unique(keys, return_index=True)[1]] = False
    tokens, answers = np.zeros(length, np.int64), np.zeros(length, bool)
    tokens[0 : 2 * pairs : 2], tokens[1 : 2 * pairs : 2] = keys, value_of[keys]
    answers[1 : 2 * pairs : 2] = seen_before
    return tokens, answers


def copy(random: Generator, length: int, symbols: int) -> Example:
    """A passage of distinct symbols and, anywhere after it, its repeat. Symbol 0 fills the rest."""
    size = min(length // 4, symbols - 1)
    passage = 1 + random.choice(min(length, symbols - 1), size, replace=False)
    repeat = random.integers(size, length - size + 1)
    tokens, answers = np.zeros(length, np.int64), np.zeros(length, bool)
    tokens[:size] = tokens[repeat : repeat + size] = passage
    answers[repeat + 1 : repeat + size] = True  # nothing announces the first
    return tokens, answers


def hops(random: Generator, length: int, symbols: int) -> Example:
    """The shuffled edges of one cycle of names. Then questions: k, which is 1 or 2, a name, and
    as the answer its k-th successor. No name is asked about twice."""
    n = min(length // 5, symbols - 3)
    cycle = 3 + random.choice(min(2 * n, symbols - 3), n, replace=False)
    edges = np.stack([cycle, np.roll(cycle, -1)], 1)[random.permutation(n)]
    asked, k = random.permutation(n), random.integers(1, 3, size=n)
    questions = np.stack([k, cycle[asked], cycle[(asked + k) % n]], 1)
    tokens, answers = np.zeros(length, np.int64), np.zeros(length, bool)
    tokens[: 2 * n], tokens[-3 * n :] = edges.ravel(), questions.ravel()
    answers[-3 * n + 2 :: 3] = True
    return tokens, answers


SKILLS: dict[str, Callable[..., Example]] = {"recall": recall, "copy": copy, "hops": hops}


def draw(s: Settings, count: int, *seed: int) -> np.ndarray:
    """(count, 2, block_size): each example's inputs, and its targets."""
    skill, random = SKILLS[s.dataset.removeprefix("skill:")], np.random.default_rng(seed)
    symbols = vocab_size(s.tokenizer_name) - 1  # without the end of a text
    examples = np.empty((count, 2, s.block_size), np.int64)
    for example in examples:
        tokens, answers = skill(random, s.block_size + 1, symbols)
        example[:] = tokens[:-1], np.where(answers, tokens, SKIPPED)[1:]
    return examples


def accuracy(model: GPT, inputs: Tensor, targets: Tensor) -> Tensor:
    logits, _ = model(inputs)
    return (logits.argmax(-1) == targets).sum() / (targets != SKIPPED).sum()


class Drawn(Batches):
    def __init__(self, s: Settings, step: int) -> None:
        self.s, self.step = s, step

    def __next__(self) -> Batch:
        self.step += 1
        examples = draw(self.s, self.s.step_tokens // self.s.block_size, self.step, self.s.seed)
        return Batch(examples, xxhash.xxh3_64_hexdigest(examples.data), Position(), epoch=0)


@dataclass
class MadeUp:
    fingerprint: str
    hub: HubName | None = None
    revision: str | None = None


class Skill(Task):
    unused: ClassVar = dict.fromkeys(
        (*TEXT_SETTINGS, "val_fraction", "dataset_revision", "document_mask"),
        "is for text, and means nothing for a skill",
    )

    @classmethod
    def check(cls, s: Settings) -> None:
        super().check(s)
        if s.dataset.removeprefix("skill:") not in SKILLS:
            known = ", ".join(f"skill:{name}" for name in SKILLS)
            raise ValueError(f"dataset={s.dataset} is not one of {known}")
        if s.block_size < SHORTEST:
            raise ValueError(f"block_size={s.block_size}: a skill needs at least {SHORTEST}")

    @staticmethod
    def inputs_and_targets(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return tokens[:, 0], tokens[:, 1]

    @staticmethod
    def blank(s: Settings) -> np.ndarray:
        return np.zeros((s.batch_size, 2, s.block_size), np.int64)

    @staticmethod
    def source(s: Settings, revision: str | None, known: Row | None, world: World) -> MadeUp:
        return MadeUp(f"{s.dataset.removeprefix('skill:')}-{VERSION}")

    def __init__(self, source: MadeUp, s: Settings, world: World) -> None:
        super().__init__(source, s, world)
        # Training's steps count from 1, so these are never trained on. All seeds share them.
        self.held_out = draw(s, max(1, (s.eval_tokens or 0) // s.block_size), 0)
        self.answers = int((self.held_out[:, 1] != SKIPPED).sum())

    def describe(self) -> str:
        return f"{self.s.dataset}: sequences of {self.s.block_size} tokens, new in every step"

    def describe_validation(self) -> str:
        return f"{self.answers:,} answers"

    def batches(self, step: int, position: Position) -> Drawn:
        return Drawn(self.s, step)

    def evaluate(self, score: Score, finished: bool, known: Row | None = None) -> Row:
        return {
            "val_loss": score(self.held_out),
            "val_accuracy": score(self.held_out, measure=accuracy),
            "val_tokens": self.answers,
            "val_hash": xxhash.xxh3_64_hexdigest(self.held_out.data),
        }

    def keep_in(self, folder: Path) -> None:
        tokenizer_files.keep(self.s.tokenizer_name, folder)
