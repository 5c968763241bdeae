"""No held-out text is in a training batch, however it came to be in the data twice."""

import json
import random
import re
import shutil
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tests import runs
from tests.corpora import llmc
from tests.hub import fineweb, parquet
from tests.runs import as_bytes, column, corpus, train, write_jsonl
from xsagpt.corpus import shards, spans
from xsagpt.corpus.loader import Position, batches
from xsagpt.system.console import UserError

pytestmark = pytest.mark.usefixtures("own_cache")
# No word comes twice, and the halves of two words make no third.
TEXTS = ["".join(f"<{i}.{j}.{i}.{j}>" for j in range(3 + i * 7 % 20)) for i in range(300)]
WORD = re.compile(rb"(<(\d+\.\d+)\.\2>)")
REPEATED = random.Random(0).sample(TEXTS + TEXTS[:90] + TEXTS[:20], 410)
BOOK = "".join(TEXTS)


def words(rows):
    return {word for row in rows for word, _ in WORD.findall(row.astype(np.uint8).tobytes())}


def one_pass(opened):
    with closing(batches(opened, Position())) as stream:
        found = []
        while (batch := next(stream)).epoch == 0:
            found.extend(batch.tokens)
    return words(found)


def assert_apart(dataset, least=0.6, **settings):
    """Most of the text is still trained on."""
    with corpus(dataset=dataset, block_size=128, **settings) as opened:
        held, trained = words(opened.validation(10**6)), one_pass(opened)
    assert len(held) > 100 and not held & trained
    assert len(trained) > least * BOOK.count("<")


@pytest.mark.parametrize("shuffle_mb", [0.01, 0.2, 64])
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.txt", "a.bin", "nano.bin"])
def test_repeated_documents(name, shuffle_mb):
    write_jsonl("a.jsonl", REPEATED)
    Path("a.parquet").write_bytes(parquet(REPEATED))
    Path("a.txt").write_text("<|endoftext|>".join(REPEATED))
    Path("a.bin").write_bytes(llmc(as_bytes(REPEATED)))
    np.uint16([*as_bytes(REPEATED)[1:], 256]).tofile("nano.bin")  # the marker after each
    assert_apart(name, shuffle_mb=shuffle_mb)


def test_repeated_documents_on_the_hub(hub):
    hub.publish("HuggingFaceFW/fineweb", fineweb([parquet(REPEATED[i::2]) for i in (0, 1)]))
    hub.publish("some/tokens", {"a_train_1.bin": llmc(as_bytes(REPEATED))})
    assert_apart("fineweb100b")
    assert_apart("some/tokens", shuffle_mb=0.2)


@pytest.mark.parametrize("suffix", ["jsonl", "txt", "bin"])
def test_a_validation_file_that_is_part_of_the_training_file(suffix):
    Path("a").mkdir()
    for name, texts in (("train", TEXTS), ("val", TEXTS[100:130])):
        path = Path(f"a/{name}.{suffix}")
        if suffix == "jsonl":
            write_jsonl(path, texts)
        else:  # with no documents
            text = "".join(texts).encode()
            path.write_bytes(text if suffix == "txt" else np.uint16(list(text)).tobytes())
    assert_apart("a", shuffle_mb=64)


@pytest.mark.parametrize("shuffle_mb", [0.01, 64])
def test_a_file_and_its_copy(shuffle_mb):
    Path("a").mkdir()
    Path("a/book.txt").write_text(BOOK)
    Path("a/book (1).txt").write_bytes(BOOK.encode("utf-16"))
    assert_apart("a", shuffle_mb=shuffle_mb)


def test_a_book_that_is_also_inside_a_collection():
    Path("a").mkdir()
    Path("a/all.txt").write_text(BOOK)
    Path("a/last.txt").write_text("".join(TEXTS[-60:]))
    assert_apart("a", shuffle_mb=64)


def test_only_what_can_be_scored_is_read_ahead(monkeypatch):
    monkeypatch.setattr(shards, "SCORED", 0.5)
    write_jsonl("a.jsonl", REPEATED)
    with corpus(dataset="a.jsonl", val_fraction=0.5) as opened:
        assert len(opened.scored) == 1 < opened.n_shards["val"]
    assert_apart("a.jsonl", least=0.35, val_fraction=0.5)


def test_the_batches_do_not_depend_on_what_is_scored_or_where_a_run_stopped():
    write_jsonl("a.jsonl", REPEATED)
    whole = column(train("whole", dataset="a.jsonl"), "batch_hash")
    train(dataset="a.jsonl", eval_tokens=16, max_iters=3)
    assert column(train(dataset="a.jsonl", eval_tokens=4000), "batch_hash") == whole


@pytest.mark.slow
@pytest.mark.parametrize("dataset", ["a.jsonl", "some/repeats"])
def test_two_processes_leave_out_what_one_does(hub, dataset, monkeypatch):
    write_jsonl("a.jsonl", REPEATED)
    write_jsonl("test.jsonl", TEXTS[::7])
    hub.publish("some/repeats", {"train.parquet": parquet(REPEATED)})
    given = {"dataset": dataset, "shuffle_mb": 0.2, "tokens_per_step": 512}
    others = {"val_datasets": "test.jsonl"}
    runs.run_forked(partial(runs.train_command, out_dir="two", **given, **others), processes=2)
    one = train("one", **given, **others)
    assert column("two", "batch_hash") == column(one, "batch_hash")
    # Both kinds of copy matter to these batches.
    without_others = [batch.hash for batch in runs.stream(6, **given)]
    monkeypatch.setattr(shards.Corpus, "keep_out", lambda *_: None)
    unfiltered = [batch.hash for batch in runs.stream(6, **given)]
    assert len({*column(one, "batch_hash"), *without_others, *unfiltered}) == 18


def test_data_that_is_all_one_document_says_why_nothing_is_left():
    write_jsonl("a.jsonl", TEXTS[5:6] * 100)
    with pytest.raises(UserError, match="less copies of held-out text"):
        runs.stream(dataset="a.jsonl")


def test_val_datasets_stay_out_of_training_for_the_whole_run(monkeypatch):
    write_jsonl("a.jsonl", TEXTS)
    write_jsonl("test.jsonl", TEXTS[::2])
    seen, read = [], spans.Shard.read

    def record(shard, row, out):
        read(shard, row, out)
        seen.extend(out.copy())

    given = {"dataset": "a.jsonl", "tokens_per_step": 1024}
    whole = train("whole", **given, val_datasets=["test.jsonl"])
    train(**given, val_datasets=["test.jsonl"], max_iters=3)
    monkeypatch.setattr(spans.Shard, "read", record)
    assert column(train(**given), "batch_hash") == column(whole, "batch_hash")
    seen = seen[10:]  # the first are the run's own validation sequences
    numbers = {int(word[1:].split(b".")[0]) for word in words(seen)}
    assert len(numbers) > 10 and all(number % 2 for number in numbers)
    write_jsonl("test.jsonl", TEXTS[::3])
    with pytest.raises(UserError, match="test.jsonl.*has changed"):
        train(**given, max_iters=9)


def test_a_val_dataset_that_was_trained_on_cannot_be_added_later():
    write_jsonl("a.jsonl", TEXTS, "words")
    write_jsonl("test.jsonl", TEXTS[::2])
    given = {"dataset": "a.jsonl", "text_column": "words"}
    train(**given)
    with pytest.raises(UserError, match="test.jsonl.*trains on some of its text"):
        train(**given, val_datasets=["test.jsonl"])
    Path("link.jsonl").symlink_to("a.jsonl")
    shutil.copy("a.jsonl", "copy.jsonl")
    last = runs.rows(train(**given, val_datasets=["link.jsonl", "copy.jsonl"]), "val_loss")[-1]
    assert last["val_hash/link.jsonl"] == last["val_hash/copy.jsonl"] == last["val_hash"]
    assert json.loads(Path("out/config.json").read_text())["data"]["val_datasets"] == {}


def test_little_of_the_default_text_is_in_both_parts():
    with corpus(dataset="stdlib", shuffle_mb=64, block_size=64) as opened:
        held = opened.validation(256 * 64).astype(np.uint8)
        with closing(opened.shard("train", 0)) as shard:
            text = np.concatenate([span.read(a, b) for span, a, b in shard.parts])
    text = text.astype(np.uint8).tobytes()
    assert len(text) > 5e6 and sum(row.tobytes() in text for row in held) < 0.04 * len(held)
