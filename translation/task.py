"""Translation as a task: predict a target sentence from its source."""

from contextlib import suppress
from pathlib import Path
from typing import ClassVar

import numpy as np
import xxhash

from xsagpt.corpus.batches import Position
from xsagpt.corpus.index import RULES
from xsagpt.corpus.sources import HubName
from xsagpt.parallel.world import World
from xsagpt.system.console import UserError, waiting
from xsagpt.system.files import write_atomic
from xsagpt.tasks.held_out import PARTS
from xsagpt.tasks.task import SKIPPED, Row, Score, Task
from xsagpt.tasks.text import TEXT_SETTINGS
from xsagpt.tokens.tokenizer import learned_size

from .batches import BPE_FILE, PairLoader, Pairs, Split, pack
from .model import PAD
from .pairs import local_files
from .settings import TranslationSettings


def open_pairs(s: TranslationSettings, revision: str | None, known: Row | None) -> Pairs:
    """A run from a release up to 0.3 keeps its batches. That release guessed a TSV file's dialect,
    and the run's fingerprint shows which."""
    hub = Translation.locate(s)
    if not known or "rules" in known:
        return Pairs(s, hub, revision, own=bool(known))
    with suppress(UserError):
        pairs = Pairs(s, hub, revision, True, "unquoted tsv")
        if pairs.fingerprint == known["fingerprint"]:
            return pairs
    return Pairs(s, hub, revision, True, "quoted tsv")


class Translation(Task[TranslationSettings]):
    """An example is (2, width): a source, and its target."""

    fixed_shapes = False
    unused: ClassVar = dict.fromkeys(TEXT_SETTINGS, "is not available in translation")

    @classmethod
    def check(cls, s: TranslationSettings) -> None:
        super().check(s)
        if len(s.languages) != 2 or len(set(s.languages)) != 2:
            raise ValueError(f"languages={','.join(s.languages)} must be two, such as en,de")
        if learned_size(s.tokenizer_name) < 260:  # every byte, and three ids of its own
            raise ValueError(
                f"tokenizer={s.tokenizer}: translation learns its own, of at least 260 ids, "
                "such as bpe-8000"
            )
        s.model_config()  # which checks itself

    @staticmethod
    def inputs_and_targets(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        targets = tokens[:, 1, 1:].astype(np.int64)
        return tokens[:, :, :-1], np.where(targets == PAD, SKIPPED, targets)

    @staticmethod
    def blank(s: TranslationSettings) -> np.ndarray:
        return pack([([], [])])

    @staticmethod
    def locate(s: TranslationSettings) -> HubName | None:
        found = local_files(s.dataset)
        return found if isinstance(found, HubName) else None

    @staticmethod
    def source(
        s: TranslationSettings, revision: str | None, known: Row | None, world: World
    ) -> Pairs:
        pairs = world.together(lambda: open_pairs(s, revision, known))
        if known and pairs.bpe.digest != known["bpe"]:
            raise UserError(f"{Path(s.out_dir, BPE_FILE)} is not the one that the run began with")
        return pairs

    def __init__(self, source: Pairs, s: TranslationSettings, world: World) -> None:
        super().__init__(source, s, world)
        split = world.together(lambda: Split(source.folder / "val"))
        count = len(split.widths)
        self.parts = [pack(split.take(n)) for n in np.array_split(range(count), min(PARTS, count))]
        self.counts = [int((part[:, 1, 1:] != PAD).sum()) for part in self.parts]

    def identity(self) -> Row:
        rules = {} if self.data.earlier else {"rules": RULES}
        return super().identity() | {"bpe": self.data.bpe.digest} | rules

    def describe(self) -> str:
        return self.data.describe()

    def describe_validation(self) -> str:
        return f"{sum(self.counts):,} target tokens"

    def batches(self, step: int, position: Position) -> PairLoader:
        return PairLoader(Split(self.data.folder / "train"), self.s, step)

    @waiting("scoring the validation split")
    def evaluate(self, score: Score, finished: bool, known: Row | None = None) -> Row:
        """On the whole validation split, each time."""
        losses = [score(part) for part in self.parts]
        row = {
            "val_loss": float(np.average(losses, weights=self.counts)),
            "val_tokens": sum(self.counts),
            "val_hash": xxhash.xxh3_64_hexdigest(b"".join(part.tobytes() for part in self.parts)),
        }
        return row | {"val_parts": [round(loss, 6) for loss in losses]} if finished else row

    def keep_in(self, folder: Path) -> None:
        write_atomic(folder / BPE_FILE, self.data.bpe.content)
