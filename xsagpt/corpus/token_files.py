"""Files of uint16 or uint32 tokens: llm.c's shards, and nanoGPT's bare files."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from xsagpt.system.console import UserError

LLMC_HEADER = 1024
LLMC_WIDTHS = {(20240520, 1): 2, (20240801, 7): 4}  # bytes of an id, by magic number and version
LLMC_MAGIC = {magic for magic, _ in LLMC_WIDTHS}


def has_header(path: Path) -> bool:
    with path.open("rb") as file:
        return int.from_bytes(file.read(4), "little") in LLMC_MAGIC


def looks_wider(head: bytes, width: int) -> bool:
    """Read too narrowly, every other value of an id is its upper half: 0, or close to it."""
    halves = np.frombuffer(head, f"<u{width}")
    if len(halves) < 32 or not halves.any():
        return False
    lower, upper = halves[::2].max(), halves[1::2].max()
    return bool(upper == 0 or (upper < 16 and lower > 255))  # 16: a million ids


def token_layout(head: bytes, size: int, name: str, width: int) -> tuple[int, int, int]:
    """(bytes before the first token, tokens, bytes of each). A shard's header gives the width. A
    bare file must have the one given, which is that of the tokenizer's ids."""
    magic, version, count = struct.unpack("<3i", head[:12].ljust(12, b"\0"))
    if magic in LLMC_MAGIC:
        if (magic, version) not in LLMC_WIDTHS:
            raise UserError(
                f"{name} is an llm.c shard of version {version}; only 1 (uint16) and 7 (uint32) "
                "are read"
            )
        width = LLMC_WIDTHS[magic, version]
        if size != LLMC_HEADER + width * count:
            raise UserError(
                f"{name} is cut short or damaged: its header promises {count:,} tokens, "
                f"but it holds {max(0, size - LLMC_HEADER) // width:,}"
            )
        return LLMC_HEADER, count, width
    kind = f"uint{8 * width}"
    if size % width:
        raise UserError(
            f"{name} is cut short: {size:,} bytes are not a whole number of {kind} tokens"
        )
    if head.startswith((b"\x93NUMPY", b"PK\x03\x04", b"\x1f\x8b\x08")):
        raise UserError(f"{name} is a NumPy, zip or gzip file, not bare {kind} tokens")
    if looks_wider(head, width):
        raise UserError(
            f"{name} holds {'32- or ' * (width == 2)}64-bit integers, but with this tokenizer a "
            f"bare token file must be {kind}. Set tokenizer to the one that wrote it: uint32 is "
            "read for those with more than 65,536 ids."
        )
    return 0, size // width, width


def check_ids(largest: int, vocab_size: int, name: str, width: int) -> None:
    if largest >= vocab_size:
        raise UserError(
            f"{name}, read as uint{8 * width}, holds the token id {largest}, beyond the "
            f"tokenizer's {vocab_size:,} ids. Set tokenizer to the one that wrote it."
        )


def read_tokens(raw: BinaryIO, offset: int, count: int, width: int) -> Iterator[np.ndarray]:
    raw.seek(offset)
    for start in range(0, count, 2**20):
        size = min(2**20, count - start)
        yield np.frombuffer(raw.read(width * size), f"<u{width}", size)
