"""Language modelling: predict each next token of a stream of text."""

from pathlib import Path

import numpy as np

from xsagpt.configurator import Settings
from xsagpt.corpus.batches import Position
from xsagpt.corpus.index import RULES, Index
from xsagpt.corpus.loader import Loader
from xsagpt.corpus.nodes import open_index_together
from xsagpt.corpus.shards import Corpus
from xsagpt.corpus.sources import HubName, locate, token_files
from xsagpt.corpus.token_files import has_header
from xsagpt.parallel.world import World
from xsagpt.system.console import UserError
from xsagpt.tasks.held_out import Validation
from xsagpt.tasks.task import Row, Score, Task
from xsagpt.tokens import tokenizer_files
from xsagpt.tokens.tokenizer import learned_size

TEXT_SETTINGS = (
    *("text_column", "document_separator", "named_splits", "shuffle_mb"),
    *("final_eval_tokens", "val_datasets", "split_repeats"),
)


class Text(Task):
    """An example is block_size + 1 tokens."""

    @classmethod
    def check(cls, s: Settings) -> None:
        super().check(s)
        if not s.tokenizer and (bare := [p for p in token_files(s.dataset) if not has_header(p)]):
            raise UserError(
                f"{bare[0]} holds bare ids, and does not say which tokenizer wrote them. Name it, "
                "such as --tokenizer=gpt2 for nanoGPT's."
            )
        if learned_size(s.tokenizer or ""):
            raise ValueError(
                f"tokenizer={s.tokenizer} is learned from the data, which a language model does "
                "not do"
            )

    @staticmethod
    def inputs_and_targets(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return tokens[:, :-1], tokens[:, 1:]

    @staticmethod
    def blank(s: Settings) -> np.ndarray:
        return np.zeros((s.batch_size, s.block_size + 1), np.int64)

    @staticmethod
    def locate(s: Settings) -> HubName | None:
        found = locate(s.dataset)
        return found if isinstance(found, HubName) else None

    @staticmethod
    def source(s: Settings, revision: str | None, known: Row | None, world: World) -> Index:
        return open_index_together(s, revision, known, world)

    def __init__(self, source: Index, s: Settings, world: World) -> None:
        super().__init__(source, s, world)
        self.corpus = world.together(lambda: Corpus(source, s))
        try:
            self.validation = Validation(self.corpus, s, world)
        except BaseException:
            self.close()
            raise

    def identity(self) -> Row:
        new = {"rules": RULES, "val_datasets": self.validation.kept_out}
        return self.corpus.index.began or super().identity() | new

    def describe(self) -> str:
        return self.corpus.describe()

    def describe_validation(self) -> str:
        return self.validation.describe()

    def batches(self, step: int, position: Position) -> Loader:
        return Loader(self.corpus, position)

    def evaluate(self, score: Score, finished: bool, known: Row | None = None) -> Row:
        return self.validation.last(score, known) if finished else self.validation.on_the_way(score)

    def lacks(self, known: Row | None, finished: bool) -> bool:
        """A finished run can be given further val_datasets."""
        others = [f"val_loss/{name}" for name in self.s.val_datasets]
        return not known or (finished and any(key not in known for key in others))

    def keep_in(self, folder: Path) -> None:
        tokenizer_files.keep(self.s.tokenizer_name, folder)

    def close(self) -> None:
        self.corpus.close()
