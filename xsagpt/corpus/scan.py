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

from xsagpt.console import UserError
from xsagpt.corpus import arrow, columns, formats, token_files
from xsagpt.corpus.cache import keep, unless_gone
from xsagpt.corpus.hub import Hub, RemoteFile
from xsagpt.corpus.sources import kind_of
from xsagpt.files import digest, file_digest
from xsagpt.tokenizer import id_bytes

if TYPE_CHECKING:
    from xsagpt.configurator import Settings

BYTES_PER_TOKEN = 4  # turns counts of tokens into weights
MAX_REREADS = 64  # pieces of a file that must be read from its start to reach any of them
FIRST_ROWS = 64  # by which a guessed column is judged
OPENING = 4096  # characters: files that share so many at their start are probably copies
END_MARKER = re.compile(r"<\|(endoftext|end_of_text|eot_id|im_end)\|>|</s>|<eos>|\[EOS\]|<EOD>")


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
    marker: str | None = None  # in a text file that is one document, what looks like a separator
    found: str | None = None  # the column that is read, whether it was asked for or not
    opening: str | None = None  # a digest of the start of its text
    wide: bool | None = None  # True if its tokens are uint32
    merged: str | None = None  # where a quoted TSV field takes in lines that look like rows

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
    path = hub.cache.bounded / f"{digest([hub.repo, hub.revision, file.name])}.footer"
    with unless_gone(), suppress(ValueError):  # one that is damaged is fetched again
        if hub.cache.touch(path):
            return pq.read_metadata(io.BytesIO(path.read_bytes()))
    tail = hub.read(file.name, max(0, file.size - 8), file.size)
    length = int.from_bytes(tail[:4], "little") + 8
    if tail[4:] != b"PAR1" or length > file.size:
        raise UserError(f"{file.name} in {hub.repo} is not a whole parquet file")
    footer = b"PAR1" + hub.read(file.name, file.size - length, file.size)
    keep(path, footer)
    hub.cache.added(len(footer))
    return pq.read_metadata(io.BytesIO(footer))


def first_rows(
    file: File, wanted: str | None, hub: Hub | None = None, config: str | None = None
) -> tuple[str | None, list[Any]]:
    """(the text column, a few whole rows) of a file that has columns."""
    with formats.reading(file.name), open_file(file, hub) as raw:
        if file.kind == "arrow":
            column = arrow.ArrowRecords(file.name, wanted).column
            return column, list(islice(arrow.all_rows(file.name, "arrow"), FIRST_ROWS))
        if file.kind == "parquet":
            metadata = parquet_metadata(file, hub)
            column = arrow.text_column(metadata.schema.to_arrow_schema(), file.name, wanted)
            needed = None if columns.is_guess(column, wanted) else [column]
            groups = range(metadata.num_row_groups)
            return column, list(
                islice(arrow.parquet_rows(raw, metadata, needed, groups), FIRST_ROWS)
            )
        placed: Iterator[tuple[str, Any]]
        if hub and file.kind == "table":
            placed = ((file.name, row) for row in hub.rows(config, file.name))
        else:
            placed = formats.Records(raw, file.name, file.kind, wanted).rows()
        found, rows = None, []
        for where, row in islice((item for item in placed if item[1]), FIRST_ROWS):
            _, found = columns.text_of(where, row, found, wanted)
            rows.append(row)
        return found, rows


def first_marker(file: File, hub: Hub) -> str | None:
    """What looks like a separator near the start of a text file."""
    with formats.reading(file.name), open_file(file, hub) as raw:
        match = END_MARKER.search(formats.open_text(raw, file.name).read(2**20))
    return match[0] if match else None


def opening(text: str) -> str | None:
    return digest(text[:OPENING]) if len(text) >= OPENING else None


def cut_records(file: File, records: formats.Records | arrow.ArrowRecords, unit: int) -> None:
    """Read a file of records through once: check it, hash what it says, and cut it."""
    hasher = xxhash.xxh3_128(b"text" if file.one_document else b"json")  # whatever the format
    weight, count, start = 0, 0, ""
    file.marks = [None]
    for count, record in enumerate(records, 1):
        text, replaced = formats.clean(record)
        file.replaced += replaced
        if not text:
            file.skipped += 1
            continue
        hasher.update(text.encode() + b"\xff")  # no UTF-8 holds that byte
        weight += len(text)
        if len(start) < OPENING:
            start += text
        if file.one_document and not file.marker and (match := END_MARKER.search(text)):
            file.marker = match[0]
        if weight >= unit:
            file.cuts.append(count)
            file.weights.append(weight)
            file.marks.append(records.mark())
            weight = 0
    if weight:
        file.cuts.append(count)
        file.weights.append(weight)
    file.digest, file.opening = hasher.hexdigest(), opening(start)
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
    file.column, file.weights = arrow.parquet_groups(metadata, file.name, file.column)
    file.cuts = list(range(len(file.weights) + 1))
    file.digest = digest([file.digest, file.column])


def scan_local(path: Path, s: "Settings", check_guess: bool, check_quoting: bool) -> File:
    stat, kind, unit = path.stat(), kind_of(path.name), unit_weight(s)
    if path.suffix.lower() == ".feather":
        raise UserError(f"{path}: a Feather file is read if its name ends in .arrow. Rename it.")
    if kind == "other":
        raise UserError(f"{path}: this format is not read. Save it as JSONL, CSV, parquet or text.")
    if kind == "tsv" and check_quoting:
        kind = formats.tsv_kind(path)
    file = File(str(path), kind, stat.st_size, "", column=s.text_column, modified=stat.st_mtime_ns)
    file.separator = separator_for(kind, s)
    if kind not in ("text", "tokens"):  # before the whole file is read
        file.found, rows = first_rows(file, s.text_column)
        if check_guess and columns.is_guess(file.found, s.text_column):
            columns.check_guess(file.name, str(file.found), rows)
    with formats.reading(file.name), path.open("rb") as raw:
        if kind == "parquet":
            file.digest = file_digest(path)
            cut_parquet(file, None)
            file.opening = opening("".join(row[file.found] or "" for row in rows))
        elif kind == "tokens":
            cut_tokens(file, raw.read(token_files.LLMC_HEADER), s)
            hasher = xxhash.xxh3_128()
            for tokens in token_files.read_tokens(raw, file.offset, file.cuts[-1], file.width):
                hasher.update(tokens.data)
                file.largest_id = max(file.largest_id, int(tokens.max()))
            file.digest = hasher.hexdigest()
        else:
            cut_records(file, records := open_records(file, raw, stretch(unit)), unit)
            if check_quoting and isinstance(records, formats.Records):
                file.merged = records.merged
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
