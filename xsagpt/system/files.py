"""Writes that leave the old file or the new one, whenever the process or the machine dies."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from xsagpt.system.console import UserError


def cache_root(setting: str | None = None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "xsagpt"
    return Path(setting or os.environ.get("XSAGPT_CACHE") or default).expanduser().absolute()


def sync(path: Path) -> None:
    """Flush a file, or the entries of a folder, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomic(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        partial.write_bytes(content)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def write_json(path: Path, value: Any, indent: int | None = 1) -> None:
    write_atomic(path, json.dumps(value, indent=indent).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or holds no JSON object."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads(path.read_bytes()))
    return {}


def digest(value: Any) -> str:
    """A name for anything that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def file_digest(path: Path) -> str:
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(2**20):
            hasher.update(block)
    return hasher.hexdigest()


def check_writable(*paths: str | Path | None) -> None:
    """Before the work, so that no result is lost to a mistyped path."""
    for path in (Path(p).expanduser() for p in paths if p):
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
            raise UserError(f"{path} cannot be written as a file")


def save_json(path: str | Path | None, value: Any) -> None:
    if path:
        write_json(Path(path).expanduser(), value)
