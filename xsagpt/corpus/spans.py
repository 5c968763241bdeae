"""Reading tokens from open files, as shuffled sequences."""

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import BinaryIO

import numpy as np

from xsagpt.system.console import UserError
from xsagpt.system.files import digest

ATTEMPTS = 20  # at a unit that is deleted or replaced each time before it can be read


def permutation(n: int, *key: object) -> np.ndarray:
    """Sorted SplitMix64 outputs. NumPy's own shuffle may change from one release to the next."""
    x = np.arange(1, n + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    x += np.uint64(int(digest(key)[:16], 16))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return np.argsort(x ^ (x >> np.uint64(31)))


@dataclass
class Span:
    """Consecutive tokens of an open file. Read with pread: a memory map would grow resident."""

    file: BinaryIO
    offset: int  # bytes
    length: int  # tokens
    reopen: Callable[[], "Span"]
    width: int = 2  # bytes of a token

    def content(self, start: int, stop: int, attempts: int = ATTEMPTS) -> bytes:
        size = self.width * (stop - start)
        try:
            content = os.pread(self.file.fileno(), size, self.offset + self.width * start)
        except OSError as error:
            # On NFS an open file does not outlive its deletion by another node.
            if error.errno != errno.ESTALE or not attempts:
                raise
            with suppress(OSError):
                self.file.close()
            self.file = self.reopen().file
            return self.content(start, stop, attempts - 1)
        if len(content) != size:
            raise UserError(f"{self.file.name} was cut short while in use")
        return content

    def read(self, start: int, stop: int) -> np.ndarray:
        return np.frombuffer(self.content(start, stop), f"<u{self.width}")

    def close(self) -> None:
        self.file.close()


class Shard:
    """Stretches of spans, laid end to end and cut into shuffled sequences of block_size + 1."""

    def __init__(
        self,
        kept: list[tuple[Span, list[tuple[int, int]]]],
        block_size: int,
        key: tuple[object, ...],
    ) -> None:
        self.spans, self.block_size = [span for span, _ in kept], block_size
        self.parts = [(span, start, stop) for span, own in kept for start, stop in own]
        starts = np.array([0, *accumulate(stop - start for _, start, stop in self.parts)])
        self.order = permutation(max(0, starts[-1] - 1) // block_size, *key)
        # Where each sequence begins: in which part, and how far into it.
        self.first = np.searchsorted(starts, self.order * block_size, "right") - 1
        self.skip = self.order * block_size - starts[self.first]

    def __len__(self) -> int:
        return len(self.order)

    def read(self, row: int, out: np.ndarray) -> None:
        """Fills `out`, which is (rows, block_size + 1), with the sequences from `row` on."""
        rows, pieces, width = slice(row, row + len(out)), [], out.itemsize
        for i, skip in zip(self.first[rows].tolist(), self.skip[rows].tolist(), strict=True):
            left = self.block_size + 1
            while left:
                span, start, stop = self.parts[i]
                start += skip
                if stop > start + left:
                    stop = start + left
                if span.width == width:
                    pieces.append(span.content(start, stop))
                else:  # an llm.c shard has a width of its own
                    pieces.append(span.read(start, stop).astype(out.dtype).tobytes())
                i, skip, left = i + 1, 0, left - (stop - start)
        out[:] = np.frombuffer(b"".join(pieces), out.dtype).reshape(out.shape)

    def close(self) -> None:
        for span in self.spans:
            span.close()
