"""The bounded store of tokenised units, shared by the processes and runs that see its folder.

Locks only save work: on a shared disk they may not reach other nodes, and the folder may be
deleted at any time. A unit's content follows from its name, so whoever writes it last is right.
"""

import errno
import json
import os
import struct
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from filelock import FileLock

from xsagpt.system.console import notice
from xsagpt.system.files import cache_root, read_json

HEADER = struct.Struct("<4sIQI")  # magic, format, tokens, CRC-32 of the tokens; then the tokens
FORMATS = {2: 1, 4: 2}  # by the bytes of an id: format 1 holds uint16, and format 2 uint32
MAGIC = b"XSAT"
TRIM_TO = 0.9  # of the limit, so that the next look at every file is far off
HOUR = 3600


@contextmanager
def unless_gone() -> Iterator[None]:
    """Give up quietly on a file that was deleted or replaced. From another node, that is ESTALE."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole. Not synced: readers check it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.urandom(8).hex()}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
        partial.replace(path)
    finally:
        with unless_gone():
            partial.unlink()


def keep(path: Path, content: bytes) -> None:
    """Store something that can be made again."""
    with unless_gone(), replacing(path) as file:
        file.write(content)


class Cache:
    def __init__(self, cache_dir: str | None) -> None:
        root = cache_root(cache_dir) / "v1"
        self.bounded, self.index, self.locks = root / "tokens", root / "index", root / "locks"
        self.usage = root / "usage.json"  # bytes in `bounded`, and when they were last counted
        for folder in (self.bounded, self.index, self.locks):
            with unless_gone():
                folder.mkdir(parents=True, exist_ok=True)

    def path(self, key: str) -> Path:
        return self.bounded / f"{key}.tokens"

    def touch(self, path: Path) -> bool:
        """Mark a file as just used. False if it is not there."""
        with unless_gone():
            os.utime(path)
            return True
        return False

    def write(self, key: str, chunks: Iterable[np.ndarray], width: int = 2) -> None:
        """If the folder is deleted meanwhile, `open` finds nothing and the unit is made again."""
        count, checksum = 0, 0
        with unless_gone():
            with replacing(self.path(key)) as file:
                file.seek(HEADER.size)
                for chunk in chunks:
                    file.write(chunk.data)
                    count, checksum = count + len(chunk), zlib.crc32(chunk.data, checksum)
                file.seek(0)
                file.write(HEADER.pack(MAGIC, FORMATS[width], count, checksum))
            self.added(HEADER.size + width * count)

    def open(self, key: str, width: int = 2) -> tuple[BinaryIO, int] | None:
        """An open unit and its count of tokens."""
        with unless_gone():
            file = self.path(key).open("rb")
            header, size, checksum = file.read(HEADER.size), 0, 0
            while block := file.read(2**20):
                size, checksum = size + len(block), zlib.crc32(block, checksum)
            if header == HEADER.pack(MAGIC, FORMATS[width], size // width, checksum):
                self.touch(self.path(key))
                return file, size // width
            file.close()
            notice(f"{self.path(key)} is damaged and is made again", every_rank=True)
            self.path(key).unlink()
        return None

    def added(self, size: int) -> None:
        with unless_gone(), FileLock(self.locks / "usage"):
            if usage := read_json(self.usage):
                keep(self.usage, json.dumps(usage | {"bytes": usage["bytes"] + size}).encode())

    def evict(self, limit: float, spare_since: float = float("inf")) -> None:
        """Stay within `limit` bytes. Mostly this reads one number, whatever the cache holds.

        The files are counted afresh each hour, since nodes can miss each other's additions.
        """
        with unless_gone(), FileLock(self.locks / "usage"):
            usage = read_json(self.usage)
            if not usage or usage["bytes"] > limit or abs(time.time() - usage["counted"]) > HOUR:
                usage = {"bytes": self.trim(limit, spare_since), "counted": time.time()}
                keep(self.usage, json.dumps(usage).encode())

    def trim(self, limit: float, spare_since: float) -> int:
        """If over the limit, delete the least recently used files. Returns the bytes left."""
        entries = []
        for entry in os.scandir(self.bounded):
            with unless_gone():  # another node is evicting too
                if not entry.name.startswith(".nfs"):  # deleted, but still open somewhere
                    entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
        total = sum(size for _, size, _ in entries)
        if total <= limit:
            return total
        newest = max(used for used, _, _ in entries)
        for used, size, path in sorted(entries):
            if total <= (limit if used >= spare_since else TRIM_TO * limit):
                break
            if not path.endswith(".partial") or used < newest - HOUR:  # else it is being written
                with unless_gone():
                    os.unlink(path)
                total -= size
        return total
