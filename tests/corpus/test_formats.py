"""Files as people save them."""

import bz2
import csv
import glob
import gzip
import io
import json
import lzma
import random
import struct
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow as pa
import pyarrow.feather
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.corpora import llmc
from tests.corpus.files import index, lines, write
from tests.hub import parquet
from tests.runs import all_tokens, as_bytes, corpus, documents, stream, write_jsonl
from xsagpt.corpus import formats
from xsagpt.corpus.formats import Records
from xsagpt.corpus.hub import quiet_datasets
from xsagpt.system.console import UserError

pytestmark = pytest.mark.usefixtures("own_cache")
TEXTS = documents(60)
BOOK = "\n\n".join(TEXTS)
LINES = "".join(json.dumps({"id": "x", "text": t}, ensure_ascii=False) + "\n" for t in TEXTS)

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
        ("a.jsonl", b'{"by": "a"}\n{"by": "b", "text": "c"}', "line 2.*only 'by'"),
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


def buffered(text):
    return io.BufferedReader(io.BytesIO(text.encode()))


def test_text_is_split_at_end_of_text_or_at_a_separator_that_is_named():
    write({"a.txt": "".join(f"{text}\n<|endoftext|> \n" for text in TEXTS) + "  \n"})
    assert all_tokens("a.txt") == as_bytes(TEXTS)
    write({"b.txt": "\n\n".join(TEXTS)})
    assert index("b.txt", document_separator=r"\n\n").fingerprint == index("a.txt").fingerprint
    for dataset in ("b.txt", "corpus.jsonl"):
        with pytest.raises(UserError, match=f"'###' splits no text file of {dataset}"):
            index(dataset, document_separator="###")


@given(st.integers(0, 2**32), st.sampled_from(["\n\n", "<eos>", "\n=\n"]))
def test_separated_text_is_split_as_python_splits_it_from_any_mark(seed, separator):
    pieces = ["a", "é" * 1021, "\n", "<", "=", separator]
    text = "".join(random.Random(seed).choices(pieces, k=40))
    expected = [part.strip("\n") for part in text.split(separator)]
    records, found, mark = Records(buffered(text), "a", "text", separator=separator), [], None
    for _ in expected:  # a new reader for each document
        found += islice(records, 1)
        mark, records = records.mark(), Records(buffered(text), "a", "text", separator=separator)
        records.seek(mark)
    assert found == (expected if expected[-1] else expected[:-1])


def test_csv_and_save_to_disk_are_the_same_data_as_jsonl():
    texts = [*TEXTS, 'say "NA", or\tnull', "NA"]
    write_jsonl("a.jsonl", texts)
    for name, mark in (("a.csv", ","), ("tabs.csv", "\t"), ("semicolons.csv", ";")):
        with open(name, "w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file, delimiter=mark).writerows(
                [("id", " Text"), *enumerate(texts), ("", "")]
            )
    write({"b.csv": 'id, text\n1, "a, b"\n2, c'})
    assert all_tokens("b.csv") == as_bytes(["a, b", "c"])
    datasets = quiet_datasets()
    splits = {"train": {"text": texts}, "validation": {"text": ["held out"]}}
    saved = datasets.DatasetDict({k: datasets.Dataset.from_dict(v) for k, v in splits.items()})
    saved.save_to_disk("saved")
    datasets.load_from_disk("saved").map(lambda row: {"text": "left behind"})
    names = "a.csv", "tabs.csv", "semicolons.csv", "saved/train"
    assert {index(name).fingerprint for name in names} == {index("a.jsonl").fingerprint}
    assert all_tokens("a.csv", cache_dir="a") == as_bytes(texts)
    assert all_tokens("saved", cache_dir="b") == as_bytes([*texts, "held out"])
    assert [file.split for file in index("saved").files] == ["train", "val"]


QUOTES = ['"I will go, she said.', "Second row.", 'Third row, and then I stop."', "Fourth."]


def unquoted(texts, header="id\ttext"):
    return "\n".join([header, *(f"{i}\t{text}" for i, text in enumerate(texts))]) + "\n"


@pytest.mark.parametrize(
    "texts",
    [QUOTES, QUOTES[:2], ['"No," she said.', '"Yes"', 'a 5" nail'], ['"Go on."', "He went on."]],
)
def test_in_a_tsv_file_a_quotation_mark_is_text(texts):
    write({"a.tsv": unquoted(texts)})
    write_jsonl("a.jsonl", texts)
    assert index("a.tsv").fingerprint == index("a.jsonl").fingerprint


def test_a_feather_file_is_read_across_its_batches():
    pyarrow.feather.write_feather(pa.table({"text": TEXTS}), "a.arrow", chunksize=7)
    assert all_tokens("a.arrow") == as_bytes(TEXTS)


def test_zstd_as_pzstd_writes_it():
    text = lines({"text": text} for text in TEXTS).encode()
    frames = [pa.compress(part, "zstd", asbytes=True) for part in (text[:999], text[999:])]
    sized = [struct.pack("<3I", 0x184D2A50, 4, len(frame)) + frame for frame in frames]
    Path("a.jsonl.zst").write_bytes(b"".join(sized))
    assert all_tokens("a.jsonl.zst") == as_bytes(TEXTS)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.bin", np.uint32([128000, 955, 70000] * 99).tobytes(), "32- or 64-bit"),
        ("a.bin", np.int64([199999, 955] * 99).tobytes(), "32- or 64-bit"),
        ("a.json", b'[\n{"text": "a"},\n{"text": "b"}\n {"text": "c"}]', "line 4, column 2"),
        ("a.json", b'[\n{"text": "a"},\n{"text": 5}]', "item 2 holds a int"),
        ("a.csv", b"My report\ntext\na", "Its columns: My report"),
        ("a.csv", b"My report,\nid,text\n1,a", "Its columns: My report"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,c,d', "line 4 has 3 field"),
        ("a.csv", b'id,text\n1,a\n2,"b\n3,c', "line 3 is not valid CSV"),
        ("a.tsv", b'id\ttext\n1\t"a\nb"', "line 3 has 1 field.*end its name in .csv"),
        ("a.tsv", b'id\ttext\n1\t"say ""a"""', "line 2 .* quoted as in CSV"),
        ("a.tsv", b'"id"\t"text"\n1\t"a"', "line 1 .* quoted as in CSV"),
        ("a.jsonl.zst", bytes.fromhex("28b52ffd 00a8 090000 0a"), "zstd -d --long=31"),  # 2 GB
        ("a.arrow", b"id,text\n1,a", "in another format"),
        ("a.feather", b"ARROW1", "ends in .arrow"),
        ("a.csv", b"text,text\na,b", "'text' twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_cause_and_its_place_are_named(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        index(name)
