"""Global batches, made ahead on a thread. The whole state is a position of two integers."""

import itertools
import math
import time
from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import xxhash
from tqdm import tqdm

from xsagpt.corpus.batches import Batch, Batches, Position
from xsagpt.corpus.shards import Corpus
from xsagpt.system.console import CLOCK, bar

AHEAD = 4  # batches
AHEAD_SECONDS = 60  # of training: a request that stalls is given up after 30, and made again
AHEAD_SHARDS = 32  # at most


class Lookahead:
    """Has as many shards made in advance as the run, at its present pace, reads in a minute."""

    def __init__(self, corpus: Corpus) -> None:
        self.corpus, self.requested = corpus, 0
        self.times: deque[float] = deque(maxlen=3 * AHEAD)  # the first AHEAD come all at once

    def after_batch(self, number: int, shard_rows: int) -> None:
        self.times.append(time.monotonic())
        if len(self.times) < 3 * AHEAD:
            return
        s, seconds = self.corpus.s, max(1e-6, self.times[-1] - self.times[0])
        shards_a_batch = s.step_tokens / s.block_size / shard_rows
        wanted = math.ceil(AHEAD_SECONDS * shards_a_batch * (len(self.times) - 1) / seconds)
        run_ends_in = math.ceil(s.max_iters * shards_a_batch)
        last = min(number + min(wanted, AHEAD_SHARDS, self.corpus.room), run_ends_in)
        for later in range(max(number + 1, self.requested) + 1, last + 1):
            self.corpus.request("train", later)
            self.requested = later


def batches(corpus: Corpus, start: Position) -> Generator[Batch, None, None]:
    """Every process reads the whole global batch: it is 1 MB, and each can then hash it."""
    s, per_epoch = corpus.s, corpus.n_shards["train"]
    shape = s.step_tokens // s.block_size, s.block_size + 1
    tokens, filled, empty = np.empty(shape, corpus.tokenizer.dtype), 0, 0
    lookahead = Lookahead(corpus)
    with ThreadPoolExecutor(1) as ahead:
        coming = ahead.submit(corpus.shard, "train", start.shard)
        for number in itertools.count(start.shard):
            shard, coming = coming.result(), ahead.submit(corpus.shard, "train", number + 1)
            try:
                empty = 0 if len(shard) else empty + 1
                if empty >= 2 * per_epoch:
                    part = "training part, less copies of held-out text,"
                    raise corpus.too_short(part, "or add data")
                row = start.row if number == start.shard else 0
                while (count := min(len(shard) - row, len(tokens) - filled)) > 0:
                    shard.read(row, tokens[filled : filled + count])
                    row, filled = row + count, filled + count
                    if filled == len(tokens):
                        digest = xxhash.xxh3_64_hexdigest(tokens.data)
                        yield Batch(tokens, digest, Position(number, row), number // per_epoch)
                        tokens, filled = np.empty_like(tokens), 0
                        lookahead.after_batch(number, len(shard))
            finally:
                shard.close()


class Loader(Batches):
    """Owns the corpus from here on: closing the loader stops its workers."""

    def __init__(self, corpus: Corpus, start: Position) -> None:
        self.corpus, self.source = corpus, batches(corpus, start)
        self.thread = ThreadPoolExecutor(1)
        self.coming = deque(self.thread.submit(next, self.source) for _ in range(AHEAD))
        self.late: tqdm[None] | None = None  # shown while the run waits for a batch

    def ready(self, timeout: float | None = None) -> bool:
        """Wait for a batch. Raises what stopped the thread, once its batches are used up."""
        done = wait([self.coming[0]], timeout).done
        if done:
            self.stop_waiting()
        elif timeout and self.late is None:
            self.late = bar(CLOCK, desc="reading and tokenising the text")
        return any(future.result() for future in done)

    def stop_waiting(self) -> None:
        if self.late is not None:
            self.late.close()
        self.late = None

    def __next__(self) -> Batch:
        batch = self.coming[0].result()
        self.coming.popleft()
        self.coming.append(self.thread.submit(next, self.source))
        return batch

    def close(self) -> None:
        self.stop_waiting()
        self.corpus.close()
        self.thread.shutdown(cancel_futures=True)
        self.source.close()
