"""Which files are read, and which of them are held out."""

import shlex
from pathlib import Path

import pytest

from tests import runs
from tests.corpus.files import index, lines, write
from tests.runs import all_tokens, as_bytes, corpus, documents, train, write_jsonl
from xsagpt.corpus.splits import UNCLEAR, named_splits
from xsagpt.system.console import UserError

pytestmark = pytest.mark.usefixtures("own_cache")
TEXTS = documents(60)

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
