"""The machine's bounded store of tokenised units, shared by all its processes and runs."""

import os
import struct
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from filelock import BaseFileLock, FileLock

from xsagpt.console import notice
from xsagpt.files import cache_root

VERSION = 1
HEADER = struct.Struct("<4sIQI")  # magic, version, tokens, CRC-32 of the tokens; then uint16s
MAGIC = b"XSAT"


class Cache:
    def __init__(self, cache_dir: str | None) -> None:
        root = cache_root(cache_dir) / f"v{VERSION}"
        self.bounded, self.index, self.locks = root / "tokens", root / "index", root / "locks"
        for folder in (self.bounded, self.index, self.locks):
            folder.mkdir(parents=True, exist_ok=True)

    def path(self, key: str) -> Path:
        return self.bounded / f"{key}.tokens"

    def lock(self, key: str) -> BaseFileLock:
        return FileLock(self.locks / key[:3])  # shared among keys, so that lock files stay few

    def touch(self, path: Path) -> bool:
        """Mark a file as just used. False if it is not there."""
        try:
            os.utime(path)
        except FileNotFoundError:
            return False
        return True

    def write(self, key: str, chunks: Iterable[np.ndarray]) -> None:
        """Call with the key's lock held. Not synced: `open` notices a torn file."""
        partial, count, checksum = self.path(key).with_suffix(".partial"), 0, 0
        with partial.open("wb") as file:
            file.seek(HEADER.size)
            for chunk in chunks:
                file.write(chunk.data)
                count, checksum = count + len(chunk), zlib.crc32(chunk.data, checksum)
            file.seek(0)
            file.write(HEADER.pack(MAGIC, VERSION, count, checksum))
        partial.replace(self.path(key))

    def open(self, key: str) -> tuple[BinaryIO, int] | None:
        """An open unit and its count of tokens. It stays readable if it is then evicted."""
        try:
            file = self.path(key).open("rb")
        except FileNotFoundError:
            return None
        header, size, checksum = file.read(HEADER.size), 0, 0
        while block := file.read(2**20):
            size, checksum = size + len(block), zlib.crc32(block, checksum)
        if header == HEADER.pack(MAGIC, VERSION, size // 2, checksum):
            self.touch(self.path(key))
            return file, size // 2
        file.close()
        notice(f"{self.path(key)} is damaged and is made again", every_rank=True)
        self.path(key).unlink(missing_ok=True)
        return None

    def evict(self, limit: float) -> None:
        """Delete the least recently used files until at most `limit` bytes remain."""
        entries = []
        for entry in os.scandir(self.bounded):
            with suppress(FileNotFoundError):  # another process is evicting too
                entries.append((entry.stat().st_mtime, entry.stat().st_size, Path(entry.path)))
        total = sum(size for _, size, _ in entries)
        newest = max((used for used, _, _ in entries), default=0)
        for used, size, path in sorted(entries):
            if total <= limit:
                break
            if path.suffix != ".partial" or used < newest - 3600:  # else a worker is writing it
                path.unlink(missing_ok=True)
                total -= size
