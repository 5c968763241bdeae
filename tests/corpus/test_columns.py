"""Which column holds the text."""

import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from tests.corpus.files import index, lines, write
from tests.hub import parquet
from tests.runs import all_tokens, as_bytes, corpus, documents, write_jsonl
from xsagpt.system.console import UserError

pytestmark = pytest.mark.usefixtures("own_cache")
TEXTS = documents(60)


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
