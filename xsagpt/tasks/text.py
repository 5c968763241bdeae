"""What a run trains and validates on: a stream of text, or sentence pairs."""

from pathlib import Path
from typing import Any

from xsagpt import tokenizer_files
from xsagpt.configurator import Settings
from xsagpt.corpus.index import Index
from xsagpt.corpus.loader import Loader, Position
from xsagpt.corpus.shards import Corpus
from xsagpt.runs.record import Record
from xsagpt.runs.resume import open_data
from xsagpt.tasks.held_out import Validation
from xsagpt.world import World


class TextData:
    """translation/batches.py has a class with the same members."""

    def __init__(self, index: Index, s: Settings, world: World) -> None:
        self.index, self.s = index, s
        self.corpus = world.together(lambda: Corpus(index, s))
        try:
            self.validation = Validation(self.corpus, s, world)
        except BaseException:
            self.close()
            raise

    def describe(self) -> str:
        return self.corpus.describe()

    def loader(self, step: int, position: Position) -> Loader:
        return Loader(self.corpus, position)

    def keep_in(self, folder: Path) -> None:
        """The run's own copy of its tokenizer."""
        tokenizer_files.keep(self.s.tokenizer_name, folder)

    def close(self) -> None:
        self.corpus.close()


def open_training_data(s: Settings, record: Record | None, world: World) -> TextData:
    index: Any = open_data(s, record, world)
    if not s.languages:
        return TextData(index, s, world)
    from xsagpt.translation.batches import PairData

    pairs: Any = world.together(lambda: PairData(index, s))
    return pairs
