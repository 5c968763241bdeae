"""From sentence pairs to batches: a joint BPE, a cache of ids, and batches by length."""

import math
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from filelock import FileLock
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from xsagpt.corpus.batches import Batch, Batches, Position
from xsagpt.corpus.sources import HubName
from xsagpt.system.console import UserError, progress
from xsagpt.system.files import cache_root, digest, read_json, sync, write_atomic, write_json
from xsagpt.tokens.tokenizer import vocab_size

from .model import END, PAD, START
from .pairs import Bitext, Pair
from .settings import TranslationSettings

FORMAT = 1  # of the cache
BPE_FILE = "bpe.json"
# In characters. A longer line is no sentence, and merges take quadratic time in a word's length.
LONGEST_LINE, LONGEST_WORD = 2**16, 2**12
Ids = Sequence[int] | np.ndarray


class Bpe:
    """Of bytes, so no word is unknown. Its ids come after END, so no text can spell PAD or END."""

    def __init__(self, file: Path) -> None:
        try:
            self.content = file.read_bytes()
            self.tokenizer = Tokenizer.from_buffer(self.content)
        except (OSError, ValueError) as error:
            raise UserError(f"the vocabulary in {file} cannot be read: {error}") from None
        self.digest = xxhash.xxh3_128_hexdigest(self.content)

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [[i + END + 1 for i in each.ids] for each in self.tokenizer.encode_batch(texts)]

    def decode(self, ids: list[int]) -> str:
        return " ".join(self.tokenizer.decode([i - END - 1 for i in ids if i > END]).split())


def are_sentences(pair: Pair) -> bool:
    long = [text for text in pair if len(text) > LONGEST_WORD]
    return all(
        len(text) <= LONGEST_LINE and max(map(len, text.split())) <= LONGEST_WORD for text in long
    )


def learn_bpe(pairs: Iterator[Pair], size: int) -> bytes:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size - END - 1, initial_alphabet=alphabet, show_progress=False
    )
    pairs = filter(are_sentences, pairs)
    tokenizer.train_from_iterator(chain.from_iterable(progress(pairs, "learning a BPE")), trainer)
    return tokenizer.to_str().encode()


def cached_bpe(text: Bitext, s: TranslationSettings, root: Path) -> Path:
    file = root / f"{text.key}.sentences.{s.tokenizer}.json"
    if not file.exists():
        write_atomic(file, learn_bpe(text.pairs("train"), vocab_size(s.tokenizer_name)))
    return file


def write_split(pairs: Iterator[Pair], bpe: Bpe, longest: int, path: Path) -> dict[str, Any]:
    """`path`.ids gets every source and target in turn, and `path`.lengths how long each is."""
    counts, lengths, text = Counter[str](), array("I"), xxhash.xxh3_128()
    pairs = iter(progress(pairs, f"tokenising {path.name}"))
    with path.with_suffix(".ids").open("wb") as file:
        while texts := list(chain.from_iterable(islice(pairs, 10_000))):
            text.update("\n".join(texts).encode())
            ids = bpe.encode(texts)
            for source, target in zip(ids[::2], ids[1::2], strict=True):
                if not (source and target):
                    counts["empty"] += 1
                elif max(len(source), len(target)) >= longest:  # END needs a place too
                    counts["long"] += 1
                else:
                    file.write(array("I", source + target))
                    lengths.extend([len(source), len(target)])
    sync(path.with_suffix(".ids"))
    write_atomic(path.with_suffix(".lengths"), lengths.tobytes())
    return {"pairs": len(lengths) // 2, "text": text.hexdigest()} | counts


class Split:
    """Its ids stay on the disk, and only the lengths are in memory."""

    def __init__(self, path: Path) -> None:
        lengths = np.fromfile(path.with_suffix(".lengths"), np.uint32).astype(np.int64)
        self.ids = np.memmap(path.with_suffix(".ids"), np.uint32, "r")
        self.edges = np.concatenate([[0], lengths.cumsum()])
        self.widths = lengths.reshape(-1, 2).max(1) + 1
        if self.edges[-1] != len(self.ids):
            raise UserError(f"{path.parent} is damaged. Delete it, and it will be made again.")

    def take(self, numbers: np.ndarray) -> list[tuple[Ids, Ids]]:
        bounds = (self.edges[2 * n : 2 * n + 3] for n in numbers)
        return [(self.ids[a:b], self.ids[b:c]) for a, b, c in bounds]


class Pairs:
    """A run's tokenised data. Like a corpus's index, it has a fingerprint, hub and revision."""

    def __init__(
        self,
        s: TranslationSettings,
        hub: HubName | None,
        revision: str | None,
        own: bool,
        earlier_tsv: str | None = None,
    ) -> None:
        """A run that has begun has its `own` BPE."""
        self.s, self.hub, self.revision, self.earlier = s, hub, revision, bool(earlier_tsv)
        text, root = Bitext(s, revision, earlier_tsv), cache_root(s.cache_dir) / f"pairs-{FORMAT}"
        with FileLock(root / f"{text.key}.lock"):
            self.bpe = Bpe(Path(s.out_dir, BPE_FILE) if own else cached_bpe(text, s, root))
            self.folder = root / digest([text.key, self.bpe.digest, s.block_size])
            if not (counts := read_json(self.folder / "counts.json")):
                self.folder.mkdir(exist_ok=True)
                for name in ("val", "train"):
                    path = self.folder / name
                    counts[name] = write_split(text.pairs(name), self.bpe, s.block_size, path)
                write_json(self.folder / "counts.json", counts)
        self.counts = counts
        self.fingerprint = digest([counts["train"]["text"], counts["val"]["text"]])
        if not all(own["pairs"] for own in counts.values()):
            raise UserError(f"{s.dataset} has too few usable pairs. {self.describe()}")

    def describe(self) -> str:
        apart = "" if self.earlier else ". No training pair shares a side with a val or test pair"
        counts = "; ".join(
            f"{name}: {own['pairs']:,} pairs, leaving out {own.get('empty', 0):,} with an empty "
            f"side and {own.get('long', 0):,} longer than block_size={self.s.block_size}"
            for name, own in sorted(self.counts.items())
        )
        return counts + apart


def pack(pairs: list[tuple[Ids, Ids]], multiple: int = 1) -> np.ndarray:
    """(rows, 2, width): each a source and its target. Empty rows fill it up to a `multiple`."""
    rows, width = multiple * math.ceil(len(pairs) / multiple), max(map(len, chain(*pairs))) + 2
    batch = np.full((rows, 2, width), PAD, np.uint32)
    for row, (source, target) in zip(batch, pairs, strict=False):
        row[0, : len(source) + 1] = [*source, END]
        row[1, : len(target) + 2] = [START, *target, END]
    return batch


class PairLoader(Batches):
    """Pairs of like length share a batch, of at most tokens_per_step on a side, padding included.
    Every pass has as many batches, so a step's batch follows from the seed and the step alone."""

    def __init__(self, split: Split, s: TranslationSettings, step: int) -> None:
        self.split, self.s, self.step = split, s, step
        widths, self.edges = np.sort(split.widths)[::-1], [0]
        while (start := self.edges[-1]) < len(widths):
            self.edges.append(start + s.step_tokens // int(widths[start]))
        self.epoch, self.batches = -1, list[np.ndarray]()

    def plan(self, epoch: int) -> list[np.ndarray]:
        random = np.random.RandomState([*divmod(self.s.seed % 2**64, 2**32), epoch])
        order = random.permutation(len(self.split.widths))
        order = order[np.argsort(-self.split.widths[order], kind="stable")]
        batches = np.split(order, self.edges[1:-1])
        return [batches[i] for i in random.permutation(len(batches))]

    def __next__(self) -> Batch:
        epoch, number = divmod(self.step, len(self.edges) - 1)
        if epoch != self.epoch:
            self.epoch, self.batches = epoch, self.plan(epoch)
        self.step += 1
        pairs = self.split.take(self.batches[number])
        name = digest([np.asarray(ids).tolist() for ids in chain(*pairs)])[:16]
        shares = self.s.accumulation(1)  # the micro-batches of all processes together
        return Batch(pack(pairs, shares), name, Position(epoch, number + 1), epoch)
