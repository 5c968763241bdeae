"""Which column and which files are read, and that a run says so."""

import csv
import io
import json
import pickle
import random
import shlex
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
from xsagpt.corpus.formats import Records
from xsagpt.corpus.hub import quiet_datasets
from xsagpt.corpus.index import open_index, pin_revision
from xsagpt.corpus.splits import UNCLEAR, named_splits
from xsagpt.weights.nanogpt import character_tokenizer

pytestmark = pytest.mark.usefixtures("own_cache")
TEXTS = documents(60)
STORED = runs.ROOT / "tests/stored"


def index(dataset, **settings):
    s = Settings(**runs.TINY | settings | {"dataset": dataset})
    return open_index(s, pin_revision(s))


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
        (lambda text: {"article": "A title", "paragraph": text}, "article, paragraph"),
        (lambda text: {"doc_id": "a-1", "score": 0.5}, "doc_id, score"),
    ],
)
def test_a_column_that_is_not_the_text_is_refused(row, listed, suffix):
    rows = [row(text) for text in TEXTS]
    write({"a.jsonl": lines(rows)})
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    with pytest.raises(UserError, match=f"a.{suffix}.*Its columns: {listed}.*--text_column"):
        index(f"a.{suffix}")


def test_binary_text_is_refused_and_the_only_column_is_named():
    pq.write_table(pa.table({"who": ["me"], "text": [b"x"]}), "a.parquet")
    with pytest.raises(UserError, match=r"Its columns: who, text \(not text\)"):
        index("a.parquet")
    assert index("a.parquet", text_column="who").files[0].found == "who"
    write({"b.jsonl": lines({"sentence": t} for t in TEXTS)})
    with corpus(dataset="b.jsonl") as opened:
        assert "b.jsonl: column 'sentence'" in opened.describe()


def test_the_same_rules_hold_on_the_hub(hub):
    hub.publish("some/stories", {"train.txt": b"one<|endoftext|>two"})
    assert all_tokens("some/stories") == as_bytes(["one", "two"])
    hub.publish("some/late", {"train-0.txt": b"one", "train-1.txt": b"two<|endoftext|>three"})
    with pytest.raises(UserError, match="train-1.txt holds.*--document_separator"):
        all_tokens("some/late")
    pq.write_table(pa.table({"title": TEXTS, "votes": range(60)}), "a.parquet")
    hub.publish("some/titles", {"train.parquet": Path("a.parquet").read_bytes()})
    with pytest.raises(UserError, match="train.parquet.*--text_column"):
        index("some/titles")
    assert all_tokens("some/titles", text_column="title") == as_bytes(TEXTS)
    hub.publish("some/ids", {"train.bin": np.uint16(range(999)).tobytes()})
    with pytest.raises(UserError, match="train.bin in some/ids holds bare ids"):
        index("some/ids", tokenizer="gpt2")
    hub.publish("some/chat", {"train.jsonl": lines(map(chat, TEXTS)).encode()})
    with pytest.raises(UserError, match="train.jsonl.*id, messages"):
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
        ("shard_00.parquet shard_01.parquet", "validation-00-of-01.parquet", ""),
        ("Training/a.txt", "held-out/a.txt", "Testing/Train.txt"),
        ("books.txt news.txt wiki.txt", "valid.txt", ""),
        ("train/Val_Kilmer.txt train/Blood_test.txt", "validation/data-00000.arrow", ""),
        ("storiesTrain.txt", "storiesValid.txt", ""),
        ("train.txt train_more.txt", "val_small.txt", ""),
        (" ".join([*ARTICLES, "Train.txt Train_station.txt"]), "", ""),
        ("Valérie.txt interval.txt contest.txt", "", ""),
        ("val/a.txt val/b.txt", "", ""),
        ("", "val.txt", "test.txt"),
    ],
)
def test_names_of_splits(trained, val, test):
    expected = {name: None for name in trained.split()}
    expected |= dict.fromkeys(val.split(), "val") | dict.fromkeys(test.split(), "test")
    found = named_splits([f"/home/test/{name}" for name in expected])
    assert [None if split == "train" else split for split in found] == [*expected.values()]


@pytest.mark.parametrize("odd", ["Val_Kilmer.txt", "wiki.test.txt", "c4_validation.txt"])
def test_a_name_that_may_be_a_title_stops_the_run(odd):
    assert named_splits([*ARTICLES, odd])[-1] == UNCLEAR
    write({f"wiki/{name}": name * 20 for name in [*ARTICLES, odd]})
    with pytest.raises(UserError, match=f"{odd} may or may not.*--named_splits=False"):
        index("wiki")
    assert len(index("wiki", named_splits=False).files) == len(ARTICLES) + 1


def test_a_folder_of_val_and_test_alone_is_not_trained_on():
    write({"a/val.txt": "a" * 999, "a/test.txt": "b" * 999})
    with pytest.raises(UserError, match="no text to train on.*--named_splits=False"):
        index("a")


@pytest.mark.parametrize("stray", ["labels.bin", "val.csv", "notes.txt"])
def test_a_folder_of_mixed_kinds_is_refused_with_a_pattern_that_works(stray):
    write({f"my [data]/{stray}": "text\nab\n", "my [data]/train.jsonl": lines(TEXTS)})
    with pytest.raises(UserError, match=f"several kinds.*{stray}") as refusal:
        index("my [data]")
    (pattern,) = shlex.split(str(refusal.value).partition("--dataset=")[2])
    assert all_tokens(pattern) == as_bytes(TEXTS)


@pytest.mark.parametrize("dataset", [".", "**/*.jsonl"])
def test_runs_below_the_data_are_not_read(dataset):
    train(dataset=dataset, max_iters=2)
    train("elsewhere", dataset=dataset, max_iters=2)
    runs.assert_same_run(train(dataset=dataset), train("plain"))


def test_bare_ids_need_their_tokenizer_named():
    np.uint16(random.Random(0).choices(range(257), k=2000)).tofile("ids.bin")
    with pytest.raises(UserError, match="ids.bin holds bare ids.*--tokenizer=gpt2"):
        train(dataset="ids.bin", tokenizer=None)
    assert column(train(dataset="ids.bin", max_iters=1), "loss")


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


def test_val_fraction_is_honoured_among_articles():
    names = [*ARTICLES, "Train.txt", "Validation.txt"]
    write({f"wiki/{name}": name.ljust(200, ".") for name in names})
    with corpus(dataset="wiki", val_fraction=0.3) as opened:
        assert opened.validation(10**6)[:, 1:].size == pytest.approx(0.3 * 200 * 30, rel=0.15)


def test_val_fraction_beside_named_splits_is_said_to_be_unused():
    write({"a/train.txt": "a" * 999, "a/val.txt": "b" * 99})
    with corpus(dataset="a", val_fraction=0.5) as opened:
        assert set(opened.validation(10**6).ravel()) <= {ord("b"), 256}
        assert "val_fraction=0.5 is not used" in opened.describe()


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
    assert "keeps the batches of the release that began it" in capsys.readouterr().out
