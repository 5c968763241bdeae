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
from itertools import chain
from pathlib import PurePath
from typing import Any, BinaryIO

from xsagpt.corpus.columns import text_of
from xsagpt.system.console import UserError
from xsagpt.tokens.tokenizer import SAFE_CUT

KINDS = {
    **dict.fromkeys([".txt", ".text", ".md"], "text"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
    ".parquet": "parquet",
    ".bin": "tokens",
}
# On the hub, `datasets` reads these.
TABLE_KINDS = {".csv": "csv", ".tsv": "tsv", ".arrow": "arrow"}
UNQUOTED = {"delimiter": "\t", "quoting": csv.QUOTE_NONE}
DIALECTS: dict[str, dict[str, Any]] = {
    "csv": {"delimiter": ","},
    "tsv": UNQUOTED,
    "unquoted tsv": UNQUOTED,  # for stored runs: a quoted field is not refused
    "quoted tsv": {"delimiter": "\t"},  # for stored runs too
}
WRITTEN_AS_CSV = re.compile(r'"[^"]*(""[^"]*)+"')  # a quoted field with a doubled mark in it
END_OF_TEXT = "<|endoftext|>"
MAX_RECORD = 2**26  # characters in one document or JSON array: about twenty very long novels
SAVE_AS = (
    "Save it as UTF-8, for example with `iconv -f cp1252 -t utf-8`. If it is packed, end its name "
    "in .gz, .bz2, .xz or .zst."
)
NO_QUOTING = (
    "A .tsv file has no quoting. If this one has, end its name in .csv, which may hold tabs."
)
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


DECOMPRESSORS: dict[str, Callable[[BinaryIO], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": open_zstd,
    ".zstd": open_zstd,
}


def open_text(raw: Any, name: str) -> io.TextIOWrapper:
    """Unpacked as its suffix says. It is UTF-8, unless a byte-order mark says otherwise."""
    unpack = DECOMPRESSORS.get(PurePath(name).suffix.lower())
    stream = unpack(raw) if unpack else raw
    head = stream.peek(1024)[:1024]
    if (encoding := json.detect_encoding(head)) in ("utf-16", "utf-32"):
        return io.TextIOWrapper(stream, encoding)
    if b"\0" in head:
        raise UserError(f"{name} holds NUL bytes, so it is not UTF-8 text. {SAVE_AS}")
    return io.TextIOWrapper(stream, "utf-8-sig")


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn what a missing or damaged file raises into a message with its name and the cause."""
    try:
        yield
    except UnicodeDecodeError as error:
        context = bytes(error.object[max(0, error.start - 20) : error.end + 20])
        encoding = error.encoding.upper()
        raise UserError(f"{name} is not valid {encoding} near {context!r}. {SAVE_AS}") from None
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
            cause = f"is damaged, cut short or in another format than its suffix says: {error}"
        raise UserError(f"{name} {cause}") from None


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
        self.dialect = dict(DIALECTS.get(kind, {}))
        self.header = self.read_header() if self.dialect and has_header else []

    def mark(self) -> list[Any] | None:
        """What `seek` needs in order to go on after the last record; None if it cannot."""
        return [self.text.tell(), self.carry, self.line, self.column] if self.can_seek else None

    def seek(self, mark: list[Any]) -> None:
        offset, self.carry, self.line, self.column = mark
        self.text.seek(offset)

    def __iter__(self) -> Iterator[str]:
        if self.kind != "text":
            return self.texts()
        return self.separated(self.separator) if self.separator else self.stretches()

    def rows(self) -> Iterator[tuple[str, Any]]:
        """(its place, a row)"""
        return self.json_rows() if self.kind == "json" else self.csv_rows()

    def texts(self) -> Iterator[str]:
        """A blank line, or a null or empty text, is the empty string."""
        for where, row in self.rows():
            text, self.column = text_of(where, row, self.column, self.wanted)
            yield text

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

    def csv_fields(self, first: str = "") -> Iterator[tuple[str, list[str]]]:
        """`first` is a line that has been read already."""
        csv.field_size_limit(MAX_RECORD)
        lines, before = chain(filter(None, [first]), iter(self.text.readline, "")), self.line
        reader = csv.reader(lines, strict=True, **self.dialect)
        try:
            for fields in reader:
                where, self.line = f"{self.name} line {self.line + 1}", before + reader.line_num
                if self.kind == "tsv" and any(map(WRITTEN_AS_CSV.fullmatch, fields)):
                    raise UserError(f"{where} has a field that is quoted as in CSV. {NO_QUOTING}")
                yield where, fields
        except csv.Error as error:
            raise UserError(
                f"{self.name} line {self.line + 1} is not valid CSV ({error}). A field that holds "
                "a quotation mark must be quoted, with that mark doubled."
            ) from None

    def read_header(self) -> list[str]:
        """In a CSV file, it also shows what is between the fields."""
        while (line := self.text.readline()) and not line.strip(",; \t\n"):
            self.line += 1
        if self.kind == "csv":
            self.dialect["delimiter"] = next((mark for mark in ",;\t" if mark in line), ",")
        where, header = next(self.csv_fields(line), ("", []))
        self.dialect["skipinitialspace"] = {name[:1] for name in header[1:]} == {" "}
        header = [name.strip() for name in header]
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise UserError(f"{where} names the column {twice[0]!r} twice")
        if self.kind == "tsv" and any(name.startswith('"') for name in header):
            raise UserError(f"{where} has a field that is quoted as in CSV. {NO_QUOTING}")
        return header

    def uneven(self, where: str, fields: list[str], first: list[str]) -> UserError:
        return UserError(
            f"{where} has {len(fields)} field(s), but the first line has {len(first)}: "
            f"{', '.join(first)[:200]}. {NO_QUOTING if self.kind == 'tsv' else ''}".strip()
        )

    def csv_rows(self) -> Iterator[tuple[str, Any]]:
        for where, fields in self.csv_fields():
            # Files joined with cat repeat the header.
            bare = [field.strip("\ufeff ") for field in fields]
            if not "".join(fields).strip() or bare == self.header:
                yield where, None
            elif len(fields) != len(self.header):
                raise self.uneven(where, fields, self.header)
            else:
                yield where, dict(zip(self.header, fields, strict=True))
