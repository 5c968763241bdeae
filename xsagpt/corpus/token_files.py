"""Files of uint16 tokens: llm.c's shards, and nanoGPT's bare files."""

import struct
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from xsagpt.console import UserError

LLMC_MAGIC, LLMC_UINT32_MAGIC, LLMC_HEADER = 20240520, 20240801, 1024


def looks_wide(head: bytes) -> bool:
    """Read as uint16, every other value of a wider id is its upper half: 0, or close to it."""
    halves = np.frombuffer(head, "<u2")
    if len(halves) < 32 or not halves.any():
        return False
    lower, upper = halves[::2].max(), halves[1::2].max()
    return bool(upper == 0 or (upper < 16 and lower > 255))  # 16: a million ids


def token_layout(head: bytes, size: int, name: str) -> tuple[int, int]:
    """(bytes before the first token, tokens) of an llm.c shard or a bare uint16 file."""
    magic, version, count = struct.unpack("<3i", head[:12].ljust(12, b"\0"))
    if magic == LLMC_UINT32_MAGIC or (magic == LLMC_MAGIC and version != 1):
        raise UserError(f"{name} is an llm.c shard of version {version}; only 1 (uint16) is read")
    if magic == LLMC_MAGIC:
        if size != LLMC_HEADER + 2 * count:
            raise UserError(
                f"{name} is cut short or damaged: its header promises {count:,} tokens, "
                f"but it holds {max(0, size - LLMC_HEADER) // 2:,}"
            )
        return LLMC_HEADER, count
    if size % 2:
        raise UserError(
            f"{name} is cut short: {size:,} bytes are not a whole number of uint16 tokens"
        )
    if head.startswith((b"\x93NUMPY", b"PK\x03\x04", b"\x1f\x8b\x08")):
        raise UserError(f"{name} is a NumPy, zip or gzip file, not bare uint16 tokens")
    if looks_wide(head):
        raise UserError(f"{name} holds 32- or 64-bit integers; token files must be uint16")
    return 0, size // 2


def check_ids(largest: int, vocab_size: int, name: str) -> None:
    if largest >= vocab_size:
        raise UserError(
            f"{name}, read as uint16, holds the token id {largest}, beyond the tokenizer's "
            f"{vocab_size:,} ids. Set tokenizer to the one that wrote it. Wider ids are not read."
        )


def read_tokens(raw: BinaryIO, offset: int, count: int) -> Iterator[np.ndarray]:
    raw.seek(offset)
    for start in range(0, count, 2**20):
        size = min(2**20, count - start)
        yield np.frombuffer(raw.read(2 * size), "<u2", size)
