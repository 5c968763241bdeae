"""Readers for text, JSON and CSV files. Each works on any seekable binary file."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any, BinaryIO

from xsagpt.console import UserError
from xsagpt.corpus.columns import choose_column, text_of
from xsagpt.corpus.quoting import holds_rows, is_unquoted
from xsagpt.tokenizer import SAFE_CUT

KINDS = {
    **dict.fromkeys([".txt", ".text", ".md"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    ".parquet": "parquet",
    ".bin": "tokens",
}
TABLE_KINDS = {
    ".csv": "csv",
    ".tsv": "tsv",
    ".arrow": "arrow",
}  # on the hub, `datasets` reads these
DIALECTS: dict[str, dict[str, Any]] = {
    "csv": {"delimiter": ","},
    "tsv": {"delimiter": "\t"},
    "unquoted tsv": {"delimiter": "\t", "quoting": csv.QUOTE_NONE},
}
MAX_RECORD = 2**26  # characters in one document or JSON array: about twenty very long novels
SURROGATE = re.compile("[\ud800-\udfff]")


def suffix(name: str) -> str:
    return PurePath(re.sub(r"\.(gz|bz2|xz|zstd?)$", "", name.lower())).suffix


def clean(text: str) -> tuple[str, int]:
    """Replace lone surrogates, which JSON can spell but UTF-8 cannot, and count them."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return SURROGATE.subn("\ufffd", text)
    return text, 0


def without_blank_ends(text: str) -> str:
    """The blank lines around a separator belong to neither document. An indent does."""
    if not text.strip():
        return ""
    start = text.rfind("\n", 0, len(text) - len(text.lstrip())) + 1
    end = text.find("\n", len(text.rstrip()))
    return text[start:end] if end >= 0 else text[start:]


def open_zstd(raw: BinaryIO) -> Any:
    import pyarrow as pa

    return io.BufferedReader(pa.CompressedInputStream(raw, "zstd"))


# By first bytes, as each format defines them: downloads are often unpacked and not renamed.
DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh.(1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": open_zstd,  # a frame, or a skippable one
}


def open_text(raw: Any, name: str) -> io.TextIOWrapper:
    """Encoding, line ends and compression make no difference to what is read from this."""
    openers = [opener for magic, opener in DECOMPRESSORS.items() if re.match(magic, raw.peek(10))]
    stream = openers[0](raw) if openers else raw
    head = stream.peek(1024)[:1024]
    encoding = json.detect_encoding(head)
    if encoding in ("utf-16", "utf-32"):  # there is a byte-order mark
        return io.TextIOWrapper(stream, encoding)
    if b"\0" in head:
        raise UserError(
            f"{name} holds NUL bytes: it is binary, or UTF-16 without a byte-order mark. "
            "Save it as UTF-8."
        )
    return io.TextIOWrapper(stream, "utf-8-sig")


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn what a missing or damaged file raises into a message with its name and the cause."""
    try:
        yield
    except UnicodeDecodeError as error:
        context = bytes(error.object[max(0, error.start - 20) : error.end + 20])
        raise UserError(
            f"{name} is not valid {error.encoding.upper()} near {context!r}. Save it as UTF-8, "
            "for example with: iconv -f cp1252 -t utf-8"
        ) from None
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, FileNotFoundError):
            cause = "does not exist"
        elif isinstance(error, IsADirectoryError):
            cause = "is a folder, not a file"
        elif isinstance(error, OSError) and error.errno:
            cause = f"cannot be read: {error.strerror}"
        elif "Frame requires too much memory" in str(error):  # pyarrow cannot raise zstd's limit
            cause = (
                "was compressed with zstd --long, and a window of more than 128 MB is not read. "
                "Unpack it with zstd -d --long=31, and if you wish pack it again without --long."
            )
        else:
            cause = f"is damaged, cut short or in another format: {error}"
        raise UserError(f"{name} {cause}") from None


def tsv_kind(path: Path) -> str:
    """One of DIALECTS. This may read the whole file."""
    with reading(str(path)), path.open("rb") as raw:
        return "unquoted tsv" if is_unquoted(open_text(raw, str(path))) else "tsv"


class Records:
    """The documents of a file. A text file with no separator is one, and comes in stretches."""

    def __init__(
        self,
        raw: BinaryIO,
        name: str,
        kind: str,
        wanted: str | None = None,
        stretch: int = 2**15,
        separator: str | None = None,
        has_header: bool = True,
    ) -> None:
        self.name, self.kind, self.wanted = name, kind, wanted
        self.stretch, self.separator = stretch, separator
        self.text = open_text(raw, name)
        # UTF-16 and UTF-32 are left out: the byte order is only known from the start.
        self.can_seek = self.text.buffer is raw and self.text.encoding == "utf-8-sig"
        self.carry, self.line = "", 0
        self.column: str | None = None
        self.spaced = False  # whether a CSV file has a space after each comma
        self.merged: str | None = None  # the first place where a TSV field may have swallowed rows
        self.header = self.read_header() if kind in DIALECTS and has_header else []

    def mark(self) -> list[Any] | None:
        """What `seek` needs in order to go on after the last record; None if it cannot."""
        return [self.text.tell(), self.carry, self.line, self.column] if self.can_seek else None

    def seek(self, mark: list[Any]) -> None:
        offset, self.carry, self.line, self.column = mark
        self.text.seek(offset)

    def __iter__(self) -> Iterator[str]:
        if self.kind != "text":
            return (self.text_in(row, where) for where, row in self.rows())
        return self.separated(self.separator) if self.separator else self.stretches()

    def rows(self) -> Iterator[tuple[str, Any]]:
        """(its place, a row)"""
        return self.json_rows() if self.kind == "json" else self.csv_rows()

    def text_in(self, row: Any, where: str) -> str:
        """A blank line, or a null or empty text, is the empty string."""
        text, self.column = text_of(where, row, self.column, self.wanted)
        return text

    def too_long(self, what: str) -> UserError:
        return UserError(
            f"{what} is longer than the limit of {MAX_RECORD:,} characters. Write one "
            "document a line, or save a huge document as a .txt file, which has no limit."
        )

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

    def separated(self, separator: str) -> Iterator[str]:
        text, searched = self.carry, 0
        while True:
            if (end := text.find(separator, searched)) >= 0:
                self.carry = text[end + len(separator) :]
                yield without_blank_ends(text[:end])
                text, searched = self.carry, 0
            elif len(text) > MAX_RECORD:
                raise self.too_long(f"{self.name}: the text before a {separator!r}")
            elif more := self.text.readline(1024):  # little, since each mark holds the carry
                searched = max(0, len(text) - len(separator))
                text += more
            else:
                break
        self.carry = ""
        if text := without_blank_ends(text):
            yield text

    def json_rows(self) -> Iterator[tuple[str, Any]]:
        while line := self.text.readline(MAX_RECORD + 1):
            self.line += 1
            where = f"{self.name} line {self.line}"
            line = line.lstrip("\ufeff")  # files joined with cat have these marks in the middle
            is_array = self.column is None and line.lstrip().startswith("[")
            if is_array:
                line += self.text.read(MAX_RECORD + 1 - len(line))
                self.can_seek = False
            if len(line) > MAX_RECORD:
                raise self.too_long(where)
            try:
                value = json.loads(line.strip() or "null", strict=False)
            except json.JSONDecodeError as error:
                indent = len(line) - len(line.lstrip()) if error.lineno == 1 else 0
                raise UserError(
                    f"{self.name} line {self.line + error.lineno - 1}, column "
                    f"{indent + error.colno} is not valid JSON ({error.msg}). A file holds one "
                    "whole record a line, or one array."
                ) from None
            except (ValueError, RecursionError) as error:
                raise UserError(f"{where} is not valid JSON ({error})") from None
            if is_array:
                yield from ((f"{self.name} item {i}", row) for i, row in enumerate(value, 1))
            else:
                yield where, value

    def csv_fields(self) -> Iterator[tuple[str, list[str]]]:
        csv.field_size_limit(MAX_RECORD)
        lines, before = iter(self.text.readline, ""), self.line
        reader = csv.reader(lines, strict=True, skipinitialspace=self.spaced, **DIALECTS[self.kind])
        try:
            for fields in reader:
                where, self.line = f"{self.name} line {self.line + 1}", before + reader.line_num
                if self.kind == "tsv" and not self.merged and any(map(holds_rows, fields)):
                    self.merged = where
                yield where, fields
        except csv.Error as error:
            unquoted = " In a file with no quoting, every line needs as many tabs as the first."
            raise UserError(
                f"{self.name} line {self.line + 1} is not valid {self.kind.upper()} ({error}). "
                "A field that holds a quotation mark must be quoted, with that mark doubled."
                + (unquoted if self.kind == "tsv" else "")
            ) from None

    def read_header(self) -> list[str]:
        where, header = next((row for row in self.csv_fields() if any(row[1])), ("", []))
        self.spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
        header = [name.strip() for name in header]
        advice = "The first line must name the columns, with commas in a .csv and tabs in a .tsv."
        if len(header) == 1 and header[0] != self.wanted and re.search(r"\W", header[0]):
            raise UserError(f"{where} is one column, {header[0][:60]!r}. {advice}")
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise UserError(f"{where} names the column {twice[0]!r} twice")
        try:
            if header:
                choose_column(where, dict.fromkeys(header, True), self.wanted)
        except UserError as error:
            raise UserError(f"{error} {advice}") from None
        return header

    def csv_rows(self) -> Iterator[tuple[str, Any]]:
        for where, fields in self.csv_fields():
            # Files joined with cat repeat the header.
            if all(not field.strip() for field in fields) or self.header == [
                field.strip("\ufeff ") for field in fields
            ]:
                yield where, None
            elif len(fields) != len(self.header):
                raise UserError(
                    f"{where} has {len(fields)} field(s), but the first line names "
                    f"{len(self.header)} column(s): {', '.join(self.header)[:200]}"
                )
            else:
                yield where, dict(zip(self.header, fields, strict=True))
