"""Tokenizers, and files as people save them."""

import bz2
import glob
import gzip
import json
import lzma
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.corpora import llmc
from tests.hub import parquet
from tests.runs import all_tokens, as_bytes, corpus, documents, stream, write_jsonl
from xsagpt import tokenizer as tokenizers
from xsagpt.console import UserError
from xsagpt.corpus import formats
from xsagpt.tokenizer import Tokenizer

TEXTS = documents(40)
BOOK = "\n\n".join(TEXTS)
LINES = "".join(json.dumps({"id": "x", "text": t}, ensure_ascii=False) + "\n" for t in TEXTS)


@pytest.mark.parametrize("name", tokenizers.VOCAB_SIZES)
def test_any_text_comes_back(name, vocabulary):
    tokenizer = Tokenizer(name)

    @given(st.text())
    def round_trip(text):
        ids = tokenizer.encode(text + "<|endoftext|>")
        assert tokenizer.decode(ids) == text + "<|endoftext|>"
        assert ids.max() < tokenizer.eot

    round_trip()
    for text in (" " * 10**6 + "a", "ab" * 10**5):
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_gpt2_ids_and_cuts_that_change_no_token(vocabulary, monkeypatch):
    tokenizer = Tokenizer("gpt2")
    assert tokenizer.encode("Hello world\n").tolist() == [15496, 995, 198]
    whole = tokenizer.encoding.encode_ordinary(BOOK)
    Path("book.txt").write_text(BOOK)
    assert all_tokens("book.txt", tokenizer="gpt2") == [50256, *whole]
    monkeypatch.setattr(tokenizers, "PIECE", 20)
    assert tokenizer.encode(BOOK).tolist() == whole


SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "gz": lambda text: gzip.compress(text.encode()),
    "bz2": lambda text: bz2.compress(text.encode()),
    "zst": lambda text: pyarrow.compress(text.encode(), "zstd", asbytes=True),
    "xz": lambda text: lzma.compress(text.encode()),
}


@pytest.mark.parametrize("way", SAVED)
def test_every_way_of_saving_gives_the_same_tokens(way):
    packed = f".{way}" if way in ("gz", "bz2", "xz", "zst") else ""
    folder = Path("my data [v2] é")
    folder.mkdir()
    for name, text, expected in (("A.TXT", BOOK, [BOOK]), ("b.jsonl", LINES, TEXTS)):
        (folder / (name + packed)).write_bytes(SAVED[way](text))
        assert all_tokens(folder / (name + packed)) == as_bytes(expected)
    assert all_tokens(f"{glob.escape(str(folder))}/*") == as_bytes([BOOK, *TEXTS])


def test_parquet_json_arrays_globs_and_other_columns():
    Path("a.parquet").write_bytes(parquet(TEXTS, column="Content"))
    Path("b.json").write_text(
        json.dumps([{"id": "a", "content": text} for text in TEXTS], indent=2)
    )
    write_jsonl("c.jsonl", TEXTS, "whatever")
    for dataset in ("a.parquet", "b.json", "c.js*"):
        assert all_tokens(dataset) == as_bytes(TEXTS)
    Path("d.jsonl").write_text('{"title": "ab", "abstract": "cd"}\n')
    with pytest.raises(UserError, match="d.jsonl.*title, abstract.*text_column"):
        all_tokens("d.jsonl")
    assert all_tokens("d.jsonl", text_column="abstract") == as_bytes(["cd"])


def test_bad_records_are_counted():
    Path("a.jsonl").write_text(
        '{"text": "a\\ud800b"}\n\n{"text": null}\n{"text": ""}\n{"text": "c"}'
    )
    assert all_tokens("a.jsonl") == as_bytes(["a\ufffdb", "c"])
    with corpus(dataset="a.jsonl") as opened:
        assert "3 empty record(s) skipped, 1 lone surrogate(s) replaced" in opened.describe()


@pytest.mark.parametrize(("depth", "message"), [(600, "--text_column"), (10**5, "not valid JSON")])
def test_deeply_nested_json_gets_one_line(depth, message):
    Path("a.jsonl").write_text('{"a": "b", "c": ' + '{"c": ' * depth + "1" + "}" * (depth + 1))
    with pytest.raises(UserError, match=f"a.jsonl line 1 .*{message}"):
        stream(dataset="a.jsonl")


def test_a_header_is_never_read_as_tokens():
    tokens = list(range(200)) * 3
    for folder, content in (("llmc", llmc(tokens)), ("nano", np.uint16(tokens).tobytes())):
        Path(folder).mkdir()
        Path(folder, "train.bin").write_bytes(content)
        Path(folder, "input.txt").write_text("the raw text is not read")
        assert all_tokens(folder) == tokens


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.bin", np.uint16([1, 257] * 99).tobytes(), "token id 257"),
        ("a.bin", np.uint32([1, 2] * 99).tobytes(), "must be uint16"),
        ("a.bin", llmc([1] * 99, version=2), "version 2"),
        ("a.bin", llmc([1] * 99)[:-2], "cut short"),
        ("a.bin", b"\1" * 99, "cut short"),
        ("a.txt", b"too short", "too short"),
        ("a.txt", b"", "no text"),
        ("a.txt", "déjà vu".encode("cp1252"), "not valid UTF-8"),
        ("a.txt", BOOK.encode("utf-16-le"), "NUL bytes"),
        ("a.txt.gz", gzip.compress(BOOK.encode())[:-50], "cut short"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "b', "line 2, column 10"),
        ("a.jsonl", b'{"text": "a"}\n{"text": 5}', "line 2 holds a int"),
        ("a.jsonl", b'{"text": "' + b"a" * 2000 + b'"}', "limit of 1,000 characters"),
        ("a.jsonl", b'{"id": "a"}\n{"id": "b", "text": "c"}', "line 2.*only 'id'"),
        ("a.txt", gzip.compress(BOOK.encode()), "end its name in .gz"),
        ("a.txt.gz", BOOK.encode(), "another format than its suffix says"),
        ("a.parquet", parquet(TEXTS)[:-9], "damaged"),
        ("a.xlsx", b"PK", "JSONL, CSV, parquet or text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_files_are_refused_by_name(name, content, message, monkeypatch):
    monkeypatch.setattr(formats, "MAX_RECORD", 1000)
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        stream(dataset=name)
