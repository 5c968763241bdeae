"""The order of the data, as a pure function of (data, seed).

Pieces of files are joined into units, which are tokenised and cached whatever the seed. A shard is
a seeded choice of units from all files, read as sequences in a seeded order.
"""

import errno
import math
import os
from bisect import bisect_right
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from xsagpt.console import UserError, notice
from xsagpt.corpus.cache import HEADER, Cache
from xsagpt.corpus.index import Index
from xsagpt.corpus.remarks import summary
from xsagpt.corpus.scan import BYTES_PER_TOKEN, open_file, stretch, unit_weight
from xsagpt.corpus.worker import Job, Workers
from xsagpt.files import digest
from xsagpt.tokenizer import Tokenizer, gpt2_vocabulary

if TYPE_CHECKING:
    from xsagpt.configurator import Settings

# Tokens for a byte of text, on the high side, with a vocabulary of at least so many ids.
TOKENS_A_BYTE = {32000: 0.3, 4096: 0.4, 0: 1.0}
ATTEMPTS = 20  # at a unit that is deleted or replaced each time before it can be read


def permutation(n: int, *key: object) -> np.ndarray:
    """Sorted SplitMix64 outputs. NumPy's own shuffle may change from one release to the next."""
    x = np.arange(1, n + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x += np.uint64(int(digest(key)[:16], 16))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return np.argsort(x ^ (x >> np.uint64(31)))


@lru_cache(4)
def dealt(n: int, seed: int, epoch: int) -> np.ndarray:
    """The order of the units in one epoch, which every shard of that epoch asks for."""
    return permutation(n, "units", seed, epoch)


@dataclass
class Span:
    """Consecutive tokens of an open file. Read with pread: a memory map would grow resident."""

    file: BinaryIO
    offset: int  # bytes
    length: int  # tokens
    reopen: Callable[[], "Span"]
    width: int = 2  # bytes of a token

    def read(self, start: int, stop: int) -> np.ndarray:
        size, offset = self.width * (stop - start), self.offset + self.width * start
        for _ in range(ATTEMPTS):
            try:
                content = os.pread(self.file.fileno(), size, offset)
            except OSError as error:
                # On NFS an open file does not outlive its deletion by another node.
                if error.errno != errno.ESTALE:
                    raise
                with suppress(OSError):
                    self.file.close()
                self.file = self.reopen().file
                continue
            if len(content) != size:
                raise UserError(f"{self.file.name} was cut short while in use")
            return np.frombuffer(content, f"<u{self.width}")
        raise UserError(f"{self.file.name} is a stale file handle however often it is opened")


class Shard:
    """Spans laid end to end and cut into shuffled sequences of block_size + 1 tokens."""

    def __init__(self, spans: list[Span], block_size: int, key: tuple[object, ...]) -> None:
        self.spans, self.block_size = spans, block_size
        self.starts = [0, *accumulate(span.length for span in spans)]
        self.order = permutation(max(0, self.starts[-1] - 1) // block_size, *key)

    def __len__(self) -> int:
        return len(self.order)

    def read(self, row: int, out: np.ndarray) -> None:
        position, done = int(self.order[row]) * self.block_size, 0
        while done < len(out):
            i = bisect_right(self.starts, position + done) - 1
            start = position + done - self.starts[i]
            count = min(len(out) - done, self.spans[i].length - start)
            out[done : done + count] = self.spans[i].read(start, start + count)
            done += count

    def close(self) -> None:
        for span in self.spans:
            span.file.close()


class Corpus:
    def __init__(self, index: Index, s: "Settings") -> None:
        self.index, self.s = index, s
        self.tokenizer = Tokenizer(s.tokenizer_name, s.cache_dir)
        self.width = self.tokenizer.dtype.itemsize
        self.cache, self.workers = Cache(s.cache_dir), Workers()
        self.pool = ThreadPoolExecutor(s.data_workers)
        self.units: list[list[tuple[int, int]]] = []  # (file, piece) pairs
        self.weights: list[int] = []
        self.held: dict[int, float] = {}  # the share of a unit, at its end, that is validation data
        self.join_pieces()
        self.requests: dict[tuple[str, int], list[Future[None]]] = {}  # by split and shard
        if not self.held or index.top_up:
            self.hold_out()
        self.members = {
            "train": np.array([u for u in range(len(self.units)) if self.held.get(u, 0) < 1]),
            "val": np.array(sorted(self.held)),
        }
        self.n_shards = {split: self.count_shards(units) for split, units in self.members.items()}
        self.room = self.check_cache()
        if s.tokenizer_name.startswith("gpt2") and any(
            file.kind != "tokens" for file in index.files
        ):
            gpt2_vocabulary(s.cache_dir)

    def join_pieces(self) -> None:
        previous = None
        for f, file in enumerate(self.index.files):
            for piece, weight in enumerate(file.weights):
                full = not self.units or self.weights[-1] >= unit_weight(self.s)
                if full or file.kind == "tokens" or previous != (file.split, False):
                    if file.split == "val":
                        self.held[len(self.units)] = 1.0
                    self.units.append([])
                    self.weights.append(0)
                self.units[-1].append((f, piece))
                self.weights[-1] += weight
                previous = (file.split, file.kind == "tokens")

    def hold_out(self) -> None:
        """Take the ends of units spread evenly over the data, whatever the seed."""
        total = sum(self.weights)
        wanted = total * (self.s.val_fraction or min(0.1, max(0.0005, 2**21 / total)))
        named = sum(self.weights[unit] for unit in self.held)
        free = [unit for unit in range(len(self.units)) if unit not in self.held]
        total, wanted, n = total - named, wanted - named, len(free)
        count = min(n, math.ceil(max(wanted, 16 * unit_weight(self.s)) * n / total))
        chosen = [free[(2 * i + 1) * n // (2 * count)] for i in range(count)]
        share = min(1.0, wanted / sum(self.weights[unit] for unit in chosen))
        self.held |= dict.fromkeys(chosen, share)

    def describe(self) -> str:
        """For a run's first lines: the files and the column that it trains and validates on."""
        held = sum(self.weights[unit] * share for unit, share in self.held.items())
        return summary(self.index, self.s, held / sum(self.weights))

    def count_shards(self, units: np.ndarray) -> int:
        total = sum(self.weights[unit] for unit in units)
        return min(len(units), math.ceil(total / (64 * unit_weight(self.s))))

    def in_place(self, unit: int) -> bool:
        """Token files on this machine are read where they are."""
        return not self.index.hub and self.index.files[self.units[unit][0][0]].kind == "tokens"

    def cache_bytes(self, unit: int) -> float:
        if self.index.files[self.units[unit][0][0]].kind == "tokens":
            return 0 if self.in_place(unit) else self.width * self.weights[unit] / BYTES_PER_TOKEN
        ids = 0 if self.tokenizer.alphabet else self.tokenizer.vocab_size
        ratio = next(ratio for least, ratio in TOKENS_A_BYTE.items() if ids >= least)
        return self.weights[unit] * (self.width * ratio)

    def check_cache(self) -> int:
        """Returns how many training shards may be made ahead without evicting one another."""
        total = sum(self.cache_bytes(unit) for unit in range(len(self.units)))
        needed = min(total, 3 * total / self.n_shards["train"]) / 1e9
        if needed > self.s.cache_gb:
            raise UserError(
                f"cache_gb={self.s.cache_gb} cannot hold the shards in use at one time. "
                f"Raise it to {needed * 1.1:.2g}, or lower shuffle_mb."
            )
        per_shard = max(1.0, total / self.n_shards["train"])
        return max(1, min(self.n_shards["train"], int(self.s.cache_gb * 1e9 / per_shard / 2)))

    def job(self, unit: int) -> Job:
        pieces, identity = [], []
        for f, i in self.units[unit]:
            file = self.index.files[f]
            piece = replace(
                file, cuts=file.cuts[i : i + 2], marks=file.marks[i : i + 1], weights=[]
            )
            pieces.append(vars(piece))
            identity.append([file.digest, i, len(file.weights)])
        hub = self.index.hub
        return {
            "key": digest([self.tokenizer.name, unit_weight(self.s), identity]),
            "pieces": pieces,
            "tokenizer": self.tokenizer.name,
            "stretch": stretch(unit_weight(self.s)),
            "cache_dir": self.s.cache_dir,
            "patience": self.s.data_timeout,
            "repo": hub and hub.repo,
            "config": hub and hub.config,
            "revision": self.index.revision,
        }

    def make_unit(self, unit: int) -> None:
        if not self.in_place(unit):
            job = self.job(unit)
            if not self.cache.touch(self.cache.path(job["key"])):
                self.workers.build(job)

    def open_unit(self, unit: int) -> Span:
        def reopen() -> Span:
            return self.open_unit(unit)

        if self.in_place(unit):
            ((f, i),) = self.units[unit]
            file = self.index.files[f]
            start, stop = file.cuts[i : i + 2]
            offset = file.offset + file.width * start
            return Span(open_file(file, None), offset, stop - start, reopen, file.width)
        job = self.job(unit)
        for _ in range(ATTEMPTS):
            if opened := self.cache.open(job["key"], self.width):
                return Span(opened[0], HEADER.size, opened[1], reopen, self.width)
            self.workers.build(job)
        raise UserError(
            f"tokens written to {self.cache.bounded} vanish before they can be read. Raise "
            "cache_gb for every run that shares it, or choose another cache_dir."
        )

    def unit_length(self, unit: int) -> int:
        """In tokens. The unit is tokenised if it is not in the cache."""
        span = self.open_unit(unit)
        span.file.close()
        return span.length

    def open_part(self, unit: int, split: str) -> Span:
        """The training or the validation part of a unit."""
        span, share = self.open_unit(unit), self.held.get(unit, 0.0)
        cut = span.length - round(share * span.length)
        if 0 < cut < span.length:  # at the nearest start of a document, if there is one near
            reach = min(cut // 2, (span.length - cut) // 2, 2**20)
            starts = (
                np.flatnonzero(span.read(cut - reach, cut + reach) == self.tokenizer.eot) - reach
            )
            cut += int(starts[np.abs(starts).argmin()]) if len(starts) else 0
        if split == "train":
            return replace(span, length=cut)
        return replace(span, offset=span.offset + span.width * cut, length=span.length - cut)

    def seed(self, split: str) -> int:
        return self.s.seed if split == "train" else 0

    def shard_units(self, split: str, number: int) -> list[int]:
        """Shards are numbered on through the epochs, and each epoch deals the units afresh."""
        epoch, i = divmod(number, self.n_shards[split])
        units = self.members[split]
        order = dealt(len(units), self.seed(split), epoch)
        return units[order[i :: self.n_shards[split]]].tolist()

    def request(self, split: str, number: int) -> None:
        """Have a shard's units made in the background, after those that were asked for before."""
        if (split, number) not in self.requests:
            units = self.shard_units(split, number)
            # The processes of a machine begin at different units, and so share the work.
            rank = int(os.environ.get("LOCAL_RANK", 0))
            first = rank * len(units) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            self.requests[split, number] = [
                self.pool.submit(self.make_unit, unit) for unit in units[first:] + units[:first]
            ]

    def shard(self, split: str, number: int) -> Shard:
        self.request(split, number)
        for made in self.requests.pop((split, number)):
            made.result()
        spans = [self.open_part(unit, split) for unit in self.shard_units(split, number)]
        self.cache.evict(self.s.cache_gb * 1e9)
        return Shard(spans, self.s.block_size, ("rows", self.seed(split), number))

    def too_short(self, split: str) -> UserError:
        part = "training" if split == "train" else "validation"
        named = any(file.split == "val" for file in self.index.files)
        more = "set named_splits=False" if named else "raise val_fraction"
        return UserError(
            f"{self.s.dataset} is too short: its {part} part does not fill one sequence of "
            f"block_size={self.s.block_size} + 1 tokens. Lower block_size, "
            + ("or add data." if split == "train" else f"{more}, or add data.")
        )

    def validation(self, tokens: int) -> np.ndarray:
        """(rows, block_size + 1): the same held-out sequences for every seed and layout."""
        wanted, blocks = max(1, tokens // self.s.block_size), list[np.ndarray]()
        for number in range(self.n_shards["val"]):
            shard = self.shard("val", number)
            shape = min(wanted, len(shard)), self.s.block_size + 1
            blocks.append(np.empty(shape, self.tokenizer.dtype))
            for row, out in enumerate(blocks[-1]):
                shard.read(row, out)
            shard.close()
            if not (wanted := wanted - len(blocks[-1])):
                break
        if not sum(map(len, blocks)):
            raise self.too_short("val")
        return np.concatenate(blocks)

    def held_out_documents(self) -> Iterator[np.ndarray]:
        """Each with the end-of-text token before it. Of a document that is held out in part, only
        that part. Their order follows from the data alone."""
        for number in range(self.n_shards["val"]):
            for unit in self.shard_units("val", number):
                span = self.open_part(unit, "val")
                with span.file:
                    tokens = span.read(0, span.length)
                starts = np.flatnonzero(tokens == self.tokenizer.eot)
                yield from filter(len, np.split(tokens, [] if self.tokenizer.alphabet else starts))

    def training_tokens(self) -> int:
        """In one pass, estimated from at most eight units."""
        units = self.members["train"]
        sample = units[:: math.ceil(len(units) / 8)].tolist()
        tokens = sum(self.pool.map(self.unit_length, sample))
        weight = sum(self.weights[unit] * (1 - self.held.get(unit, 0)) for unit in units)
        return round(weight * tokens / sum(self.weights[unit] for unit in sample))

    def close(self) -> None:
        self.pool.shutdown(wait=False, cancel_futures=True)
        self.workers.close()
        if (counts := self.workers.counts).total():
            notice(
                f"{self.s.dataset}: {counts['skipped']} empty record(s) skipped, "
                f"{counts['replaced']} lone surrogate(s) replaced",
                every_rank=True,
            )
