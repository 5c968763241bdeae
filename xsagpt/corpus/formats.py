"""Readers for text, JSON, parquet and token files. Each works on any seekable binary file."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePath
from typing import Any, BinaryIO

import numpy as np

from xsagpt.console import UserError
from xsagpt.tokenizer import SAFE_CUT

KINDS = {
    **dict.fromkeys([".txt", ".text", ".md"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    ".parquet": "parquet",
    ".bin": "tokens",
}
TEXT_COLUMNS = {"content", "contents", "body", "document", "article", "story", "code"}
MAX_RECORD = 2**26  # characters in one JSON line or array: about twenty very long novels
LLMC_MAGIC, LLMC_UINT32_MAGIC, LLMC_HEADER = 20240520, 20240801, 1024
SURROGATE = re.compile("[\ud800-\udfff]")


def suffix(name: str) -> str:
    return PurePath(re.sub(r"\.(gz|bz2|xz|zstd?)$", "", name.lower())).suffix


def choose_column(name: str, columns: dict[str, bool], wanted: str | None) -> str:
    """`columns` says of each column whether it holds strings."""
    strings = [column for column, is_string in columns.items() if is_string]
    choices = [
        [c for c in strings if c == (wanted or "text")],
        [c for c in strings if c.strip().lower() == (wanted or "text").lower()],
    ]
    if wanted is None:
        choices += [[c for c in strings if c.lower() in TEXT_COLUMNS], strings]
    for choice in choices:
        if len(choice) == 1:
            return choice[0]
    problem = f"no text column named {wanted!r}" if wanted else "no one clear text column"
    raise UserError(f"{name} has {problem}. Its columns: {', '.join(columns)}. Set text_column.")


def text_of(name: str, row: Any, column: str | None, wanted: str | None) -> tuple[str, str | None]:
    """The text of a JSON-like row, and the column to use from here on."""
    if isinstance(row, dict) and row:
        # A guess is checked on every row: the first may just have lacked the real column.
        if column is None or (column in row and column != (wanted or "text")):
            columns = {key: isinstance(value, str | None) for key, value in row.items()}
            chosen = choose_column(name, columns, wanted)
            if column not in (None, chosen):
                raise UserError(
                    f"{name} has the column {chosen!r}, but earlier rows only {column!r}. "
                    "Set text_column."
                )
            column = chosen
        if column not in row and any(isinstance(value, str) for value in row.values()):
            raise UserError(f"{name} lacks the text column {column!r}. It has: {', '.join(row)}")
        row = row.get(column)
    if row and not isinstance(row, str):
        raise UserError(f"{name} holds a {type(row).__name__} where text should be")
    return row or "", column


def clean(text: str) -> tuple[str, int]:
    """Replace lone surrogates, which JSON can spell but UTF-8 cannot, and count them."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return SURROGATE.subn("\ufffd", text)
    return text, 0


def decompress(raw: BinaryIO) -> Any:
    """Goes by the content, since names lie."""
    magic = raw.read(10)
    raw.seek(0)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=raw)
    if magic.startswith(b"BZh") and magic.endswith(b"1AY&SY"):
        return bz2.BZ2File(raw)
    if magic.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(raw)
    if magic.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow as pa

        return io.BufferedReader(pa.CompressedInputStream(raw, "zstd"))
    return raw


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn what a damaged file raises into a message that names the file."""
    try:
        yield
    except UnicodeDecodeError as error:
        context = bytes(error.object[max(0, error.start - 20) : error.end + 20])
        raise UserError(
            f"{name} is not valid {error.encoding.upper()} near {context!r}. Save it as UTF-8, "
            "for example with: iconv -f cp1252 -t utf-8"
        ) from None
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{name} is damaged, cut short or unreadable: {error}") from None


class Records:
    """The documents of a JSON file, or successive stretches of a text file, which is one document.

    Encoding, line ends and compression make no difference to what comes out.
    """

    def __init__(
        self, raw: BinaryIO, name: str, kind: str, wanted: str | None, stretch: int
    ) -> None:
        self.name, self.kind, self.wanted, self.stretch = name, kind, wanted, stretch
        stream = decompress(raw)
        self.can_seek = stream is raw
        self.text = io.TextIOWrapper(stream, self.encoding(stream.peek(1024)[:1024]))
        self.carry, self.line = "", 0
        self.column: str | None = None

    def encoding(self, head: bytes) -> str:
        if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            return "utf-32"
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        if b"\0" in head:
            raise UserError(
                f"{self.name} holds NUL bytes: it is binary, or UTF-16 without a byte-order mark. "
                "Save it as UTF-8."
            )
        return "utf-8-sig"

    def mark(self) -> list[Any] | None:
        """What `seek` needs in order to go on after the last record; None if it cannot."""
        # A seek into UTF-16 or UTF-32 is left out: the byte order is only known from the start.
        if not self.can_seek or self.text.encoding != "utf-8-sig":
            return None
        return [self.text.tell(), self.carry, self.line, self.column]

    def seek(self, mark: list[Any]) -> None:
        offset, self.carry, self.line, self.column = mark
        self.text.seek(offset)

    def __iter__(self) -> Iterator[str]:
        return self.stretches() if self.kind == "text" else self.documents()

    def stretches(self) -> Iterator[str]:
        while text := self.carry + self.text.read(self.stretch):
            self.carry = ""
            for _ in range(4096):  # read on to a place where a cut changes no token
                char = self.text.read(1)
                if not char or SAFE_CUT.search(text[-1] + char):
                    self.carry = char
                    break
                text += char
            yield text

    def documents(self) -> Iterator[str]:
        """A blank line, or a null or empty text, comes out as the empty string."""
        while line := self.text.readline(MAX_RECORD + 1):
            self.line += 1
            where = f"{self.name} line {self.line}"
            is_array = self.column is None and line.lstrip().startswith("[")
            if is_array:
                line += self.text.read(MAX_RECORD + 1 - len(line))
                self.can_seek = False
            if len(line) > MAX_RECORD:
                raise UserError(
                    f"{where} is longer than the limit of {MAX_RECORD:,} characters. Write one "
                    "document a line, or save a huge document as a .txt file, which has no limit."
                )
            try:  # files joined with cat have byte-order marks in the middle
                value = json.loads(line.lstrip("\ufeff").strip() or "null", strict=False)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", error)
                raise UserError(f"{where} is not one whole JSON value ({reason})") from None
            for row in value if is_array else [value]:
                text, self.column = text_of(where, row, self.column, self.wanted)
                yield text


def parquet_groups(metadata: Any, name: str, wanted: str | None) -> tuple[str, list[int]]:
    """The text column of a parquet file, and its uncompressed bytes in each row group."""
    import pyarrow as pa

    def holds_strings(kind: Any) -> bool:
        kind = kind.value_type if pa.types.is_dictionary(kind) else kind
        return kind in (pa.string(), pa.large_string(), pa.string_view())

    columns = {field.name: holds_strings(field.type) for field in metadata.schema.to_arrow_schema()}
    column = choose_column(name, columns, wanted)
    leaf = [metadata.schema.column(i).path for i in range(metadata.num_columns)].index(column)
    groups = (metadata.row_group(i) for i in range(metadata.num_row_groups))
    return column, [group.column(leaf).total_uncompressed_size for group in groups]


def parquet_texts(raw: BinaryIO, metadata: Any, column: str, groups: range) -> Iterator[str]:
    import pyarrow.parquet as pq

    # Buffered and in small batches, so that memory does not depend on the size of a row group.
    file = pq.ParquetFile(raw, metadata=metadata, buffer_size=2**23, pre_buffer=False)
    for batch in file.iter_batches(64, list(groups), [column], use_threads=False):
        yield from (text or "" for text in batch.column(0).to_pylist())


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
    if len(head) >= 64 and any(head) and not any(head[2::4] + head[3::4]):
        raise UserError(f"{name} holds 32- or 64-bit integers; token files must be uint16")
    return 0, size // 2


def check_ids(largest: int, vocab_size: int, name: str) -> None:
    if largest >= vocab_size:
        raise UserError(
            f"{name} holds the token id {largest}, beyond the tokenizer's {vocab_size:,} ids. "
            "Set tokenizer to the one that wrote it."
        )


def read_tokens(raw: BinaryIO, offset: int, count: int) -> Iterator[np.ndarray]:
    raw.seek(offset)
    for start in range(0, count, 2**20):
        size = min(2**20, count - start)
        yield np.frombuffer(raw.read(2 * size), "<u2", size)
