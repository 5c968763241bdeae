"""The order of the data, as a pure function of (data, seed).

Pieces of files are joined into units, which are tokenised and cached whatever the seed. A shard is
a seeded choice of units from all files, read as sequences in a seeded order. Copies of held-out
text are left out of a training shard as it is opened.
"""

import math
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from xsagpt.configurator import Settings
from xsagpt.corpus.cache import HEADER, Cache
from xsagpt.corpus.index import Index
from xsagpt.corpus.overlap import Excerpt, HeldText
from xsagpt.corpus.scan import BYTES_PER_TOKEN, File, open_file, stretch, unit_weight
from xsagpt.corpus.spans import ATTEMPTS, Shard, Span, permutation
from xsagpt.corpus.summary import summary
from xsagpt.corpus.worker import Job, Workers
from xsagpt.system.console import UserError, notice
from xsagpt.system.files import digest
from xsagpt.tokens.tokenizer import Tokenizer, gpt2_vocabulary

# Tokens for a byte of text, on the high side, with a vocabulary of at least so many ids.
TOKENS_A_BYTE = {32000: 0.3, 4096: 0.4, 0: 1.0}
SCORED = 8  # times shuffle_mb of held-out text, at most: a run reads it all before its first step
MARGIN = 2**15  # tokens beside a unit of a token file, in which its first and last documents end


@lru_cache(4)
def dealt(n: int, seed: int, epoch: int) -> np.ndarray:
    """The order of the units in one epoch, which every shard of that epoch asks for."""
    return permutation(n, "units", seed, epoch)


class Corpus:
    def __init__(self, index: Index, s: Settings) -> None:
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
        held = sum(self.weights[unit] * share for unit, share in self.held.items())
        self.held_share = held / sum(self.weights)
        # The validation shards that can be scored: all, unless very much is held out.
        part = 1 if index.earlier else min(1, SCORED * s.shuffle_mb * 2**20 / held)
        self.scored = range(math.ceil(part * self.n_shards["val"]))
        self.held_text = HeldText(None if self.tokenizer.alphabet else self.tokenizer.eot)
        self.own_kept_out = index.earlier  # a run of an earlier release leaves nothing out
        self.trained: dict[int, list[tuple[int, int]]] = {}  # of each unit that has been searched
        self.room = self.check_cache()
        has_text = any(file.kind != "tokens" for file in index.files)
        if has_text and s.tokenizer_name.startswith("gpt2"):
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
        return summary(self.index, self.s, self.held_share)

    def count_shards(self, units: np.ndarray) -> int:
        total = sum(self.weights[unit] for unit in units)
        return min(len(units), math.ceil(total / (64 * unit_weight(self.s))))

    def cache_bytes(self, unit: int) -> float:
        if self.index.files[self.units[unit][0][0]].kind == "tokens":
            return self.width * self.weights[unit] / BYTES_PER_TOKEN if self.index.hub else 0
        ids = 0 if self.tokenizer.alphabet else self.tokenizer.vocab_size
        ratio = next(ratio for least, ratio in TOKENS_A_BYTE.items() if ids >= least)
        return self.weights[unit] * (self.width * ratio)

    def check_cache(self) -> int:
        """Returns how many training shards may be made ahead without evicting one another."""
        total = sum(self.cache_bytes(unit) for unit in range(len(self.units)))
        per_shard = max(1.0, total / max(1, self.n_shards["train"]))
        needed = min(total, 3 * per_shard) / 1e9
        if needed > self.s.cache_gb:
            raise UserError(
                f"cache_gb={self.s.cache_gb} cannot hold the shards in use at one time. "
                f"Raise it to {needed * 1.1:.2g}, or lower shuffle_mb."
            )
        return max(1, min(self.n_shards["train"], int(self.s.cache_gb * 1e9 / per_shard / 2)))

    def job(self, unit: int) -> Job:
        pieces, identity = [], []
        for f, i in self.units[unit]:
            file = self.index.files[f]
            cuts, marks = file.cuts[i : i + 2], file.marks[i : i + 1]
            pieces.append(replace(file, cuts=cuts, marks=marks, weights=[]))
            identity.append([file.digest, i, len(file.weights)])
        return self.job_for(pieces, identity)

    def job_for(self, pieces: list[File], identity: object) -> Job:
        index, name, weight = self.index, self.tokenizer.name, unit_weight(self.s)
        key = digest([name, weight, identity])
        return Job(key, pieces, index.hub, name, self.s.cache_dir, stretch(weight), index.earlier)

    def margins(self, unit: int) -> list[Job]:
        """What lies before and after a unit of a token file, which is cut with no regard to its
        documents. Nothing for other units."""
        f, i = self.units[unit][0]
        if (file := self.index.files[f]).kind != "tokens" or self.index.earlier:
            return []
        start, stop = file.cuts[i : i + 2]
        sides = [max(0, start - MARGIN), start], [stop, min(stop + MARGIN, file.cuts[-1])]
        return [self.job_for([replace(file, cuts=cuts)], [file.digest, cuts]) for cuts in sides]

    def make_unit(self, unit: int) -> None:
        for job in (self.job(unit), *self.margins(unit)):
            if not (job.in_place or self.cache.touch(self.cache.path(job.key))):
                self.workers.build(job)

    def open_unit(self, unit: int) -> Span:
        return self.open(self.job(unit))

    def open(self, job: Job) -> Span:
        file, reopen = job.pieces[0], partial(self.open, job)
        if job.in_place:
            start, stop = file.cuts
            offset = file.offset + file.width * start
            return Span(open_file(file, None), offset, stop - start, reopen, file.width)
        for _ in range(ATTEMPTS):
            if opened := self.cache.open(job.key, self.width):
                return Span(opened[0], HEADER.size, opened[1], reopen, self.width)
            self.workers.build(job)
        raise UserError(
            f"tokens written to {self.cache.bounded} vanish before they can be read. Raise "
            "cache_gb for every run that shares it, or choose another cache_dir."
        )

    def read(self, job: Job) -> np.ndarray:
        with closing(self.open(job)) as span:
            return span.read(0, span.length)

    def unit_length(self, unit: int) -> int:
        """In tokens. The unit is tokenised if it is not in the cache."""
        self.make_unit(unit)
        with closing(self.open_unit(unit)) as span:
            return span.length

    def cut(self, unit: int, span: Span) -> int:
        """Where a unit's held-out part begins."""
        share = self.held.get(unit, 0.0)
        cut = span.length - round(share * span.length)
        if 0 < cut < span.length:  # at the nearest start of a document, if there is one near
            reach = min(cut // 2, (span.length - cut) // 2, 2**20)
            near = span.read(cut - reach, cut + reach)
            starts = np.flatnonzero(near == self.tokenizer.eot) - reach
            cut += int(starts[np.abs(starts).argmin()]) if len(starts) else 0
        return cut

    def excerpt(self, unit: int, span: Span, split: str) -> Excerpt:
        """The training or the validation part of a unit."""
        tokens, cut = span.read(0, span.length), self.cut(unit, span)
        start, stop = (0, cut) if split == "train" else (cut, span.length)
        f, i = self.units[unit][-1]
        file = self.index.files[f]
        if not (margins := self.margins(unit)):
            closes = not file.one_document or i == len(file.weights) - 1
            running = any(self.index.files[f].one_document for f, _ in self.units[unit])
            return Excerpt(tokens, start, stop, (f"unit {unit}", 0), False, closes, running)
        before, after = map(self.read, margins)
        tokens = np.concatenate([before, tokens, after], dtype=self.tokenizer.dtype)
        first, last = margins[0].pieces[0].cuts[0], margins[1].pieces[0].cuts[1]
        start, stop, place = start + len(before), stop + len(before), (f"file {f}", first)
        return Excerpt(tokens, start, stop, place, first == 0, last == file.cuts[-1], False)

    def excerpts(self, split: str, numbers: Iterable[int]) -> Iterator[Excerpt]:
        """Of each unit of these shards."""
        for number in numbers:
            for unit in self.made(split, number):
                with closing(self.open_unit(unit)) as span:
                    yield self.excerpt(unit, span, split)

    def keep_out(self, other: "Corpus") -> None:
        """No training shard has what `other` holds out. Call it before the first is opened."""
        for text in other.excerpts("val", other.scored):
            self.held_text.add(text, own=other is self)

    def open_part(self, unit: int, split: str) -> tuple[Span, list[tuple[int, int]]]:
        """A unit, and the stretches of it that belong to a split."""
        span = self.open_unit(unit)
        if split == "val":
            return span, [(self.cut(unit, span), span.length)]
        if unit not in self.trained:
            self.trained[unit] = self.held_text.rest(self.excerpt(unit, span, split))
        return span, self.trained[unit]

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

    def made(self, split: str, number: int) -> list[int]:
        """A shard's units, once they are in the cache."""
        self.request(split, number)
        for future in self.requests.pop((split, number)):
            future.result()
        return self.shard_units(split, number)

    def shard(self, split: str, number: int) -> Shard:
        if split == "train" and not self.own_kept_out:
            self.keep_out(self)
            self.own_kept_out = True
        kept = [self.open_part(unit, split) for unit in self.made(split, number)]
        self.cache.evict(self.s.cache_gb * 1e9)
        return Shard(kept, self.s.block_size, ("rows", self.seed(split), number))

    def too_short(self, part: str, advice: str) -> UserError:
        return UserError(
            f"{self.s.dataset} is too short: its {part} does not fill one sequence of "
            f"block_size={self.s.block_size} + 1 tokens. Lower block_size, {advice}."
        )

    def validation(self, tokens: int) -> np.ndarray:
        """(rows, block_size + 1): the same held-out sequences for every seed and layout."""
        wanted, blocks = max(1, tokens // self.s.block_size), list[np.ndarray]()
        for number in self.scored:
            shard = self.shard("val", number)
            shape = min(wanted, len(shard)), self.s.block_size + 1
            blocks.append(np.empty(shape, self.tokenizer.dtype))
            shard.read(0, blocks[-1])
            shard.close()
            if not (wanted := wanted - len(blocks[-1])):
                break
        if not sum(map(len, blocks)):
            named = any(file.split == "val" for file in self.index.files)
            more = "set named_splits=False" if named else "raise val_fraction"
            raise self.too_short("validation part", f"{more}, or add data")
        return np.concatenate(blocks)

    def held_out_documents(self) -> Iterator[np.ndarray]:
        """Each with the end-of-text token before it. Of a document that is held out in part, only
        that part. Their order follows from the data alone."""
        eot = -1 if self.tokenizer.alphabet else self.tokenizer.eot
        for text in self.excerpts("val", self.scored):
            tokens = text.tokens[text.start : text.stop]
            yield from filter(len, np.split(tokens, np.flatnonzero(tokens == eot)))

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
