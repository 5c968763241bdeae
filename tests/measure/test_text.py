"""No measurement reads text that one of its runs was trained on."""

import random
import shutil
from pathlib import Path

import pytest

from tests.runs import stream, train, write_jsonl
from tests.vocabularies import byte_level, saved
from xsagpt.eval import outliers, positions
from xsagpt.measure.text import held_out
from xsagpt.system.console import UserError
from xsagpt.weights.load import SavedModel


def write_noise(path, seed):
    """No 16 bytes of it occur twice."""
    rng = random.Random(seed)
    Path(path).parent.mkdir(exist_ok=True)
    write_jsonl(path, texts := [rng.randbytes(40).hex() for _ in range(100)])
    return texts


def as_text(row):
    return bytes(token for token in row.tolist() if token < 256).decode()


@pytest.fixture
def trained_on():
    """The text of two epochs of the run `out`, which has settings of its own for holding out."""
    write_noise("text/a.jsonl", 0), write_noise("text/b.jsonl", 1)
    train(max_iters=0, **(data := {"dataset": "text", "val_fraction": 0.03}))
    batches = stream(600, **data)
    assert batches[-1].epoch >= 2
    return " ".join(as_text(row) for batch in batches for row in batch.tokens)


def test_any_spelling_of_a_runs_data_gives_its_own_held_out_text(trained_on):
    shutil.copytree("text", "copy")
    run, spellings = (
        SavedModel("out"),
        (None, "text/", "./text", str(Path("text").absolute()), "copy"),
    )
    first, *others = (held_out([run], name, 16, 16)[run] for name in spellings)
    assert all(rows.equal(first) for rows in others)
    assert len(first) == 16 and not any(as_text(row) in trained_on for row in first)


@pytest.mark.parametrize("flags", [[], ["--dataset=text"], ["--dataset=text/"]])
def test_positions_scores_held_out_text(trained_on, flags, monkeypatch):
    scored = []
    monkeypatch.setattr(positions, "losses", lambda _, rows: scored.extend(rows) or [1.0] * 16)
    positions.main(["out", *flags])
    assert len(scored) > 8 and not any(as_text(row)[:9] in trained_on for row in scored)


def test_positions_reads_all_of_other_documents(monkeypatch):
    train(max_iters=0)
    books, scored = write_noise("books.jsonl", 2), []
    monkeypatch.setattr(positions, "losses", lambda _, rows: scored.extend(rows) or [1.0] * 16)
    positions.main(["out", "--dataset=books.jsonl", "--samples=100"])
    assert sorted(map(as_text, scored)) == sorted(book[:16] for book in books)


def test_text_that_one_of_the_runs_was_trained_on_is_refused(trained_on):
    Path("part.jsonl").write_text("".join(Path("text/b.jsonl").read_text().splitlines(True)[:20]))
    for part in ("text/a.jsonl", "part.jsonl"):
        with pytest.raises(UserError, match=f"out was trained on some of {part}"):
            positions.main(["out", f"--dataset={part}"])
    train("half", dataset="text", val_fraction=0.5, max_iters=0)
    with pytest.raises(UserError, match="half and out held out different parts of text"):
        outliers.main(["half", "out"])


def test_text_that_was_kept_out_of_training_can_be_named(monkeypatch):
    kept_out, scored = write_noise("text/train.jsonl", 0)[:30], []
    write_jsonl("text/val.jsonl", kept_out)
    train(dataset="text", max_iters=0)
    monkeypatch.setattr(positions, "losses", lambda _, rows: scored.extend(rows) or [1.0] * 16)
    positions.main(["out", "--dataset=text/val.jsonl", "--samples=30"])
    assert sorted(map(as_text, scored)) == sorted(text[:16] for text in kept_out)


def test_losses_of_different_tokenizers_are_not_set_side_by_side():
    saved(byte_level())
    train("bytes", max_iters=0), train("merged", tokenizer="tokenizer.json", max_iters=0)
    with pytest.raises(UserError, match="different tokenizers"):
        positions.main(["bytes", "merged"])


@pytest.mark.usefixtures("own_cache")
def test_a_runs_own_cache_dir_is_used():
    write_noise("other.jsonl", 3)
    train(cache_dir="mine", max_iters=0)
    outliers.main(["out"]), outliers.main(["out", "--dataset=other.jsonl"])
    assert not list(Path("cache").rglob("*.tokens"))
    assert Path(SavedModel("out").codec.cache_dir).samefile("mine")
