"""One file of a data set: its identity, and the pieces of it that can be read alone."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, cast

import xxhash

from xsagpt.corpus import arrow, columns, formats, token_files
from xsagpt.corpus.cache import Cache, keep, unless_gone
from xsagpt.corpus.hub import Hub, RemoteFile
from xsagpt.corpus.sources import kind_of
from xsagpt.system.console import UserError
from xsagpt.system.files import digest, file_digest
from xsagpt.tokens.tokenizer import id_bytes

if TYPE_CHECKING:  # workers import this file, and must not import torch
    from xsagpt.configurator import Settings

BYTES_PER_TOKEN = 4  # turns counts of tokens into weights
MAX_REREADS = 64  # pieces of a file that must be read from its start to reach any of them


@dataclass
class File:
    name: str  # a path on this machine, or in the hub's repository
    kind: str  # text, json, arrow, parquet, tokens or one of DIALECTS; on the hub also table
    size: int
    digest: str  # of its content; on the hub, of its revision and path
    # Piece i is cuts[i]..cuts[i + 1], counted in records, row groups or tokens. None is the end.
    cuts: list[Any] = field(default_factory=lambda: [0])
    weights: list[int] = field(default_factory=list)  # roughly the bytes of text in each piece
    marks: list[Any] = field(default_factory=list)  # where each piece starts, if it can be sought
    column: str | None = None
    modified: int = 0  # its mtime when scanned: no part of its identity
    offset: int = 0  # bytes before the first token
    largest_id: int = 0
    skipped: int = 0
    replaced: int = 0
    split: str = "train"
    separator: str | None = None  # between the documents of a text file
    found: str | None = None  # the column that is read, whether it was asked for or not
    wide: bool | None = None  # True if its tokens are uint32

    @property
    def width(self) -> int:
        return 4 if self.wide else 2

    @property
    def one_document(self) -> bool:
        return self.kind == "text" and not self.separator


def unit_weight(s: "Settings") -> int:
    """Bytes of text in a unit, of which about 64 are shuffled together."""
    return max(64, int(s.shuffle_mb * 2**20 / 64))


def stretch(unit: int) -> int:
    """Characters in one record of a text file."""
    return min(unit, 2**15)


def separator_for(kind: str, s: "Settings") -> str | None:
    """A shell passes \\n as two characters."""
    if kind != "text" or not s.document_separator:
        return None
    escapes = {"n": "\n", "t": "\t", "f": "\f", "\\": "\\"}
    return re.sub(r"\\([ntf\\])", lambda match: escapes[match[1]], s.document_separator)


def open_file(file: File, hub: Hub | None) -> BinaryIO:
    if hub is None:
        stat = os.stat(file.name)
        if [stat.st_size, stat.st_mtime_ns] != [file.size, file.modified]:
            raise UserError(f"{file.name} has changed since the run started")
        return open(file.name, "rb")
    remote = RemoteFile(hub, file.name, file.size)
    return cast(
        BinaryIO, io.BufferedReader(remote, 2**23) if file.kind in ("text", "json") else remote
    )


def open_records(file: File, raw: BinaryIO, stretch: int) -> formats.Records | arrow.ArrowRecords:
    if file.kind == "arrow":
        return arrow.ArrowRecords(file.name, file.column)
    return formats.Records(raw, file.name, file.kind, file.column, stretch, file.separator)


def parquet_metadata(file: File, hub: Hub | None) -> Any:
    """A remote file's footer is kept, so that each row group does not download it again."""
    import pyarrow.parquet as pq

    if hub is None:
        return pq.read_metadata(file.name)
    cache = Cache(hub.cache_dir)
    path = cache.bounded / f"{digest([hub.repo, hub.revision, file.name])}.footer"
    with unless_gone(), suppress(ValueError):  # one that is damaged is fetched again
        if cache.touch(path):
            return pq.read_metadata(io.BytesIO(path.read_bytes()))
    tail = hub.read(file.name, max(0, file.size - 8), file.size)
    length = int.from_bytes(tail[:4], "little") + 8
    if tail[4:] != b"PAR1" or length > file.size:
        raise UserError(f"{file.name} in {hub.repo} is not a whole parquet file")
    footer = b"PAR1" + hub.read(file.name, file.size - length, file.size)
    keep(path, footer)
    cache.added(len(footer))
    return pq.read_metadata(io.BytesIO(footer))


def find_column(file: File, wanted: str | None, guess: bool, hub: Hub | None = None) -> str | None:
    """From a file's schema, or its first row. None if that is a bare string."""
    with formats.reading(file.name), open_file(file, hub) as raw:
        if file.kind == "arrow":
            return arrow.text_column(arrow.open_arrow(file.name)[0], file.name, wanted, guess)
        if file.kind == "parquet":
            schema = parquet_metadata(file, hub).schema.to_arrow_schema()
            return arrow.text_column(schema, file.name, wanted, guess)
        placed: Iterator[tuple[str, Any]]
        if hub and file.kind == "table":
            placed = ((file.name, row) for row in hub.rows(file.name))
        else:
            records = formats.Records(raw, file.name, file.kind, wanted)
            if records.header:
                names = dict.fromkeys(filter(None, records.header), True)
                return columns.choose_column(f"the first line of {file.name}", names, wanted, guess)
            placed = records.rows()
        where, row = next((item for item in placed if item[1]), ("", None))
        return columns.text_of(where, row, None, wanted, guess)[1]


def has_separators(file: File, hub: Hub | None = None) -> bool:
    """Of a text file on the hub, only the start is read."""
    with formats.reading(file.name), open_file(file, hub) as raw:
        stretches = formats.Records(raw, file.name, "text", stretch=2**20)
        return any(formats.END_OF_TEXT in text for text in islice(stretches, 1 if hub else None))


def cut_records(file: File, records: formats.Records | arrow.ArrowRecords, unit: int) -> None:
    """Read a file of records through once: check it, hash what it says, and cut it."""
    hasher = xxhash.xxh3_128(b"text" if file.one_document else b"json")  # whatever the format
    weight, count = 0, 0
    file.marks = [None]
    for count, record in enumerate(records, 1):
        text, replaced = formats.clean(record)
        file.replaced += replaced
        if not text:
            file.skipped += 1
            continue
        hasher.update(text.encode() + b"\xff")  # no UTF-8 holds that byte
        weight += len(text)
        if weight >= unit:
            file.cuts.append(count)
            file.weights.append(weight)
            file.marks.append(records.mark())
            weight = 0
    if weight:
        file.cuts.append(count)
        file.weights.append(weight)
    file.digest = hasher.hexdigest()
    if not any(file.marks) and len(file.weights) > MAX_REREADS:
        n = -(-len(file.weights) // MAX_REREADS)
        file.cuts = [*file.cuts[:-1:n], file.cuts[-1]]
        file.weights = [sum(file.weights[i : i + n]) for i in range(0, len(file.weights), n)]


def cut_tokens(file: File, head: bytes, s: "Settings") -> None:
    unit, usual = unit_weight(s), id_bytes(s.tokenizer_name)
    file.offset, count, width = token_files.token_layout(head, file.size, file.name, usual)
    file.wide = width == 4 or None
    file.cuts = [*range(0, count, unit), count]
    file.weights = [BYTES_PER_TOKEN * min(unit, count - start) for start in file.cuts[:-1]]


def cut_parquet(file: File, hub: Hub | None) -> None:
    metadata = parquet_metadata(file, hub)
    # `find_column` is the strict one. The index of a hub data set also serves stored runs.
    file.column = arrow.text_column(metadata.schema.to_arrow_schema(), file.name, file.column, True)
    file.weights = arrow.parquet_groups(metadata, file.column)
    file.cuts = list(range(len(file.weights) + 1))
    file.digest = digest([file.digest, file.column])


def scan_local(path: Path, s: "Settings", earlier_tsv: str | None) -> File:
    """`earlier_tsv` is a dialect, and has the file read as releases up to 0.3 read it."""
    stat, kind, unit = path.stat(), kind_of(path.name), unit_weight(s)
    if kind == "other":
        raise UserError(
            f"{path}: this format is not read. Save it as JSONL, CSV, parquet or text. A Feather "
            "file is read if its name ends in .arrow."
        )
    if kind == "tsv" and earlier_tsv:
        kind = earlier_tsv
    file = File(str(path), kind, stat.st_size, "", column=s.text_column, modified=stat.st_mtime_ns)
    file.separator = separator_for(kind, s)
    if file.one_document and not earlier_tsv and has_separators(file):
        file.separator = formats.END_OF_TEXT
    if kind not in ("text", "tokens"):
        file.found = find_column(file, s.text_column, guess=bool(earlier_tsv))
        if earlier_tsv or kind in formats.DIALECTS:
            file.column = file.found
    with formats.reading(file.name), path.open("rb") as raw:
        if kind == "parquet":
            file.digest = file_digest(path)
            cut_parquet(file, None)
        elif kind == "tokens":
            cut_tokens(file, raw.read(token_files.LLMC_HEADER), s)
            hasher = xxhash.xxh3_128()
            for tokens in token_files.read_tokens(raw, file.offset, file.cuts[-1], file.width):
                hasher.update(tokens.data)
                file.largest_id = max(file.largest_id, int(tokens.max()))
            file.digest = hasher.hexdigest()
        else:
            cut_records(file, open_records(file, raw, stretch(unit)), unit)
    return file


def scan_remote(hub: Hub, path: str, size: int, s: "Settings") -> File:
    kind = formats.KINDS.get(formats.suffix(path), "table")
    file = File(path, kind, size, digest([hub.repo, hub.revision, path]), column=s.text_column)
    with formats.reading(path):
        if kind == "parquet":
            cut_parquet(file, hub)
        elif kind == "tokens":
            cut_tokens(file, hub.read(path, 0, min(size, token_files.LLMC_HEADER)), s)
        else:  # no way in but from the start, so the whole file is one piece
            packed = not path.lower().endswith(formats.suffix(path))
            file.cuts, file.weights = [0, None], [size * (3 if packed else 1)]
            file.digest = digest([file.digest, s.text_column])
            if separator := separator_for(kind, s):
                file.separator, file.digest = separator, digest([file.digest, separator])
    return file
