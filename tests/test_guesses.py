"""Which column and which files are read, and that a run says so."""

import csv
import gzip
import io
import json
import pickle
import random
import shutil
import struct
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import runs
from tests.runs import all_tokens, as_bytes, column, corpus, documents, train, write_jsonl
from xsagpt.configurator import Settings
from xsagpt.console import UserError
from xsagpt.corpus.formats import Records, tsv_kind
from xsagpt.corpus.hub import quiet_datasets
from xsagpt.corpus.index import open_index, pin_revision
from xsagpt.corpus.splits import named_splits
from xsagpt.weights.nanogpt import character_tokenizer

pytestmark = pytest.mark.usefixtures("own_cache")
TEXTS = documents(60)
STORED = runs.ROOT / "tests/stored"


def index(dataset, began_with=None, **settings):
    s = Settings(**runs.TINY | settings | {"dataset": dataset})
    return open_index(s, pin_revision(s), began_with)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def buffered(text):
    return io.BufferedReader(io.BytesIO(text.encode()))


def chat(text):
    return {"id": "record-1", "messages": [{"role": "user", "content": text}]}


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("row", "listed"),
    [
        (chat, r"id, messages \(not text\)"),
        (lambda text: {"system": "Be kind. " * 99, "turns": [text]}, r"system, turns \(not"),
        (lambda text: {"name": "a b", "text": [text]}, r"name, text \(not text\)"),
        (lambda text: {"origin": "web", "input_ids": list(text.encode())}, "origin, input_ids"),
        (lambda text: {"code": "en", "page": {"words": text}}, "code, page"),
        (lambda text: {"code": "en", "description": text}, "code, description"),
        (lambda text: {"doc_id": "a-1", "score": 0.5}, "doc_id, score"),
    ],
)
def test_a_column_that_is_not_the_text_is_refused(row, listed, suffix):
    rows = [row(text) for text in TEXTS]
    write({"a.jsonl": lines(rows)})
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    with pytest.raises(UserError, match=f"a.{suffix} has no one clear.*Its columns: {listed}"):
        index(f"a.{suffix}")


def test_binary_text_is_refused_and_a_fair_guess_is_named():
    pq.write_table(pa.table({"who": ["me"], "text": [b"x"]}), "a.parquet")
    with pytest.raises(UserError, match=r"Its columns: who, text \(not text\)"):
        index("a.parquet")
    assert index("a.parquet", text_column="who").files[0].found == "who"
    write({"b.jsonl": lines({"sentence": t, "vector": [0.5] * 999, "tags": ["a"]} for t in TEXTS)})
    with corpus(dataset="b.jsonl") as opened:
        assert "b.jsonl: column 'sentence'" in opened.describe()


def test_a_guess_on_the_hub_is_judged_too(hub, capsys):
    hub.publish("some/stories", {"train.txt": b"one<|endoftext|>two"})
    index("some/stories")
    assert "--document_separator='<|endoftext|>'" in capsys.readouterr().err
    assert all_tokens("some/stories", document_separator="<|endoftext|>") == as_bytes(
        ["one", "two"]
    )
    hub.publish("some/chat", {"train.jsonl": lines(map(chat, TEXTS)).encode()})
    with pytest.raises(UserError, match="train.jsonl in some/chat.*id, messages"):
        index("some/chat")


ARTICLES = [f"{a}{b}_{b}{a}.txt" for a in "abcdefg" for b in "hijk"]


@pytest.mark.parametrize(
    ("trained", "val", "test"),
    [
        ("pre-train/corpus/train.txt", "pre-train/corpus/val.txt", "pre-train/corpus/test.txt"),
        ("pre-train/train.txt b/train.txt", "pre-train/val.txt b/val.txt", ""),
        ("my_train_train.bin", "my_train_val.bin", ""),
        ("web.chunk.00.jsonl web.chunk.01.jsonl", "web.val.jsonl", "web.test.jsonl.gz"),
        ("train.txt", "dev.txt", ""),
        ("corpus.train", "corpus.dev", "corpus.test.gz"),
        ("shard_00.parquet shard_01.parquet", "c4_validation.parquet", ""),
        ("web.chunk.00.txt web.chunk.01.txt Val_Kilmer.txt", "web.val.txt", ""),
        ("Training/a.txt", "held-out/a.txt", "Testing/Train.txt"),
        ("books.txt news.txt wiki.txt", "valid.txt books_eval.txt", ""),
        ("train/Val_Kilmer.txt train/Blood_test.txt", "validation/data-00000.arrow", ""),
        ("storiesTrain.txt", "storiesValid.txt", ""),
        ("train.txt more.txt", "val_small.txt", ""),
        (" ".join([*ARTICLES, "Train.txt Val_Kilmer.txt Kilmer.txt Test_cricket.txt"]), "", ""),
        ("Valérie.txt interval.txt contest.txt", "", ""),
        ("val/a.txt val/b.txt", "", ""),
        ("val.txt test.txt", "", ""),
    ],
)
def test_names_of_splits(trained, val, test):
    expected = {name: None for name in trained.split()}
    expected |= dict.fromkeys(val.split(), "val") | dict.fromkeys(test.split(), "test")
    found = named_splits([f"/home/test/{name}" for name in expected])
    assert [split if split in ("val", "test") else None for split in found] == [*expected.values()]


def test_a_run_names_its_files_and_never_trains_on_those_held_out(capsys):
    Path("web").mkdir()
    write_jsonl("web/web.chunk.00.jsonl", TEXTS, "content")
    write_jsonl("web/web.val.jsonl", ["Z" * 500], "content")
    train(dataset="web", max_iters=1)
    said = capsys.readouterr().out
    assert "training text, from web: web.chunk.00.jsonl: column 'content'" in said
    assert "of the data: web.val.jsonl: column 'content'" in said
    assert not any(ord("Z") in batch.tokens for batch in runs.stream(100, dataset="web"))
    assert {file.split for file in index("web", named_splits=False).files} == {"train"}


@pytest.mark.parametrize("odd", ["Val_Kilmer.txt", "Validation.txt"])
def test_val_fraction_is_honoured_among_articles(odd):
    names = [*ARTICLES, "Train.txt", odd]
    write({f"wiki/{name}": name.ljust(200, ".") for name in names})
    with corpus(dataset="wiki", val_fraction=0.3) as opened:
        assert opened.validation(10**6)[:, 1:].size == pytest.approx(0.3 * 200 * 30, rel=0.15)


def test_val_fraction_beside_named_splits_is_said_to_be_unused(capsys):
    write({"a/train.txt": "a" * 999, "a/val.txt": "b" * 99})
    assert not index("a", val_fraction=0.5).top_up
    assert "val_fraction=0.5 is not used" in capsys.readouterr().err


def test_copies_are_noticed_in_any_format(capsys):
    write({"a/web.jsonl": lines({"text": text} for text in TEXTS)})
    Path("a/web.jsonl.gz").write_bytes(gzip.compress(Path("a/web.jsonl").read_bytes()))
    index("a")
    assert "web.jsonl and web.jsonl.gz hold the same text" in capsys.readouterr().err
    Path("a/web.jsonl.gz").unlink()
    pq.write_table(pa.table({"text": TEXTS[:50]}), "a/part.parquet")
    index("a")
    assert "part.parquet and web.jsonl begin with the same text" in capsys.readouterr().err


def test_a_separator_is_noticed_and_can_be_split_at(capsys):
    write({"a.txt": "".join(f"{text}\n<|endoftext|> \n" for text in TEXTS) + "  \n"})
    index("a.txt")
    assert "--document_separator='<|endoftext|>'" in capsys.readouterr().err
    assert all_tokens("a.txt", document_separator="<|endoftext|>") == as_bytes(TEXTS)
    write({"b.txt": "\n\n".join(TEXTS)})
    typed = index("b.txt", document_separator=r"\n\n")
    assert typed.fingerprint == index("a.txt", document_separator="<|endoftext|>").fingerprint
    assert not capsys.readouterr().err
    index("b.txt", document_separator="###")
    assert "splits nothing in b.txt" in capsys.readouterr().err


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


def test_csv_tsv_and_save_to_disk_are_the_same_data_as_jsonl():
    texts = [*TEXTS, 'say "NA", or\tnull', "NA"]
    write_jsonl("a.jsonl", texts)
    for name, dialect in (("a.csv", "excel"), ("a.tsv", "excel-tab")):
        with open(name, "w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file, dialect).writerows([("id", " Text"), *enumerate(texts), ("", "")])
    write({"b.csv": 'id, text\n1, "a, b"\n2, c'})
    assert all_tokens("b.csv") == as_bytes(["a, b", "c"])
    datasets = quiet_datasets()
    splits = {"train": {"text": texts}, "validation": {"text": ["held out"]}}
    saved = datasets.DatasetDict({k: datasets.Dataset.from_dict(v) for k, v in splits.items()})
    saved.save_to_disk("saved")
    datasets.load_from_disk("saved").map(lambda row: {"text": "left behind"})
    assert {index(name).fingerprint for name in ("a.jsonl", "a.csv", "a.tsv", "saved/train")} == {
        index("a.jsonl").fingerprint
    }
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
def test_in_a_tsv_file_with_no_quoting_a_quotation_mark_is_text(texts):
    write({"a.tsv": unquoted(texts)})
    write_jsonl("a.jsonl", texts)
    assert index("a.tsv").fingerprint == index("a.jsonl").fingerprint


@given(st.lists(st.text('ab "\n,', max_size=8), min_size=1, max_size=4), st.booleans())
def test_a_tsv_file_from_a_csv_writer_is_read_as_quoted(texts, quote_all):
    texts = [f"x{text}" for text in texts] + ["def f():\n\treturn 1"]
    with open("a.tsv", "w", newline="") as file:
        writer = csv.writer(file, "excel-tab", quoting=int(quote_all))
        writer.writerows([("id", "text"), *enumerate(texts)])
    with open("a.tsv", "rb") as raw:
        assert list(Records(raw, "a.tsv", tsv_kind(Path("a.tsv")))) == texts


@pytest.mark.parametrize("stray", ["\tmore", "\nmore"])
def test_rows_that_a_quotation_swallows_in_an_uneven_tsv_file_get_a_notice(stray, capsys):
    write({"a.tsv": unquoted([QUOTES[0] + stray, *QUOTES[1:]])})
    for _ in ("scanned", "from the cache"):
        index("a.tsv")
        assert "a.tsv line 2 opens a quotation" in capsys.readouterr().err
    write({"code.tsv": unquoted(['"def f():\n\tx = 1\n\n\t\treturn x"'])})
    index("code.tsv")
    assert "quotation" not in capsys.readouterr().err


def test_merged_rows_in_the_cache_serve_only_the_run_that_began_with_them(monkeypatch, capsys):
    write({"a.tsv": unquoted(QUOTES * 30)})
    with monkeypatch.context() as earlier:
        earlier.setattr("xsagpt.corpus.index.RULES", 2)
        merged = index("a.tsv").fingerprint
        assert all_tokens("a.tsv").count(256) == 60
    assert all_tokens("a.tsv") == as_bytes(QUOTES * 30)
    assert index("a.tsv", began_with=merged).fingerprint == merged != index("a.tsv").fingerprint
    assert "began under earlier rules" in capsys.readouterr().err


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
        ("a.csv", b"id;text\n1;a", "line 1 is one column, 'id;text'.*commas"),
        ("a.csv", b"My report\ntext\na", "line 1 is one column, 'My report'"),
        ("a.csv", b"My report,\nid,text\n1,a", "The first line must name the columns"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,c,d', "line 4 has 3 field"),
        ("a.csv", b'id,text\n1,a\n2,"b\n3,c', "line 3 is not valid CSV"),
        ("a.tsv", b'id\ttext\n1\t"a\n2\tb\tc', "line 2 is not valid TSV.*as many tabs"),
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


def test_a_meta_pkl_with_no_alphabet_says_what_to_set():
    Path("meta.pkl").write_bytes(pickle.dumps({"vocab_size": 65}))
    with pytest.raises(UserError, match="meta.pkl holds vocab_size, but no table.*Set tokenizer"):
        character_tokenizer(".")


def test_weights_are_not_trained_on_the_ids_of_another_alphabet():
    for name, alphabet in (("one", "abc"), ("other", "cba")):
        Path(name).mkdir()
        Path(name, "meta.pkl").write_bytes(pickle.dumps({"itos": dict(enumerate(alphabet))}))
        np.uint16([0, 1, 2] * 200).tofile(f"{name}/train.bin")
    train("characters", dataset="one", tokenizer=None, max_iters=0)
    train("bytes", max_iters=0)
    for weights, tokenizer in (("characters", "'abc'"), ("bytes", "is bytes")):
        with pytest.raises(UserError, match=f"other stand for .*'cba'.*{tokenizer}"):
            train(init_from=weights, dataset="other", tokenizer=None)


def misread_by_the_release():
    Path("web").mkdir()
    write_jsonl("web/web.chunk.00.jsonl", TEXTS)
    write_jsonl("web/web.val.jsonl", documents(20, seed=1))
    write({"chat.jsonl": lines(chat("a") | {"id": f"record-{i}"} for i in range(200))})


@pytest.mark.parametrize("dataset", ["web", "chat.jsonl"])
def test_a_run_begun_before_a_fix_keeps_its_batches_and_says_so(dataset, capsys):
    misread_by_the_release()
    shutil.copytree(STORED / f"misread-1/{Path(dataset).stem}", "out")
    released = json.loads((STORED / "misread-1/batches.json").read_text())[dataset]
    train(dataset=dataset, n_layer=1, n_embd=8)
    assert column("out", "batch_hash") == released
    assert "began under earlier rules" in capsys.readouterr().err
