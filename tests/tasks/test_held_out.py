"""The last evaluation: more text, its parts, other corpora, and bits per byte."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch

import xsagpt
from tests import runs
from tests.hub import fineweb, parquet
from tests.runs import column, rows, train
from tests.vocabularies import byte_fallback, letters, saved
from xsagpt.settings.arguments import convert
from xsagpt.system.console import UserError
from xsagpt.tasks import held_out as validation


def reference_loss(run, tokens, **settings):
    with runs.corpus(**settings) as corpus:
        held_out = torch.tensor(corpus.validation(tokens).astype(int))
    with torch.no_grad():
        logits = xsagpt.load(run).double()(held_out[:, :-1])[0]
    return -logits.log_softmax(-1).gather(-1, held_out[:, 1:, None]).mean().item()


def test_the_last_step_scores_more_text_and_the_curve_does_not_jump(capsys):
    run = train(final_eval_tokens=16 * 45)
    last = rows(run, "val_loss")[-1]
    assert column(run, "val_tokens") == [80, 720] and len(last["val_parts"]) == 32
    assert last["val_loss"] == pytest.approx(reference_loss(run, 720), abs=1e-5)
    assert last["curve_loss"] == pytest.approx(reference_loss(run, 80), abs=1e-5)
    assert last["val_bpb"] == pytest.approx(last["val_loss"] / math.log(2))
    train(final_eval_tokens=720, eval_only=True)
    assert f"val_loss {last['val_loss']}" in capsys.readouterr().out


def test_parts_are_stretches_of_the_text():
    with runs.corpus(val_fraction=0.05) as corpus:
        sequences = corpus.validation(10**6)
        order = np.concatenate(validation.stretches(corpus, len(sequences)))
    assert sorted(order) == list(range(len(sequences)))
    follows = sequences[order][1:, 0] == sequences[order][:-1, -1]  # neighbours share a token
    assert follows.mean() > 0.9


def test_bits_per_byte_counts_the_bytes_of_the_text(vocabulary):
    with runs.corpus(tokenizer="gpt2-4k") as corpus:
        ids = corpus.tokenizer.encode("the café under 雪")
        sequences = np.array([[0, *ids, corpus.tokenizer.eot]])
        size = validation.bytes_per_token(corpus, sequences) * (len(ids) + 1)
    assert size == pytest.approx(len("the café under 雪".encode()) + 1)


@pytest.mark.parametrize("unknown", ["<unk>", None])
def test_text_that_the_tokenizer_loses_has_no_bits_per_byte(unknown, capsys):
    runs.write_jsonl("a.jsonl", ["ab雪" * n for n in range(10, 200)])  # 雪 is 3 bytes of the 5
    saved(letters("ab", unknown))
    run = train(dataset="a.jsonl", tokenizer="tokenizer.json", max_iters=0)
    assert "does not know 60.0% of the bytes" in capsys.readouterr().err
    assert column(run, "val_loss") and not column(run, "val_bpb")


def test_loss_of_text_is_seen_on_the_hub_and_prepared_data_still_needs_no_network(hub, capsys):
    hub.publish("HuggingFaceFW/fineweb", fineweb([parquet(["ab雪" * n for n in range(10, 200)])]))
    saved(letters("ab"))
    given = {"dataset": "fineweb100b", "tokenizer": "tokenizer.json", "max_iters": 0}
    assert not column(train(**given), "val_bpb")
    assert "does not know 60.0% of the bytes" in capsys.readouterr().err
    hub.fault = lambda _: 500
    run = train("offline", **given, data_timeout=1)
    assert "the tokenizer may lose some" in capsys.readouterr().err
    assert column(run, "val_loss") and not column(run, "val_bpb")


def test_a_tokenizer_that_falls_back_on_bytes_loses_nothing():
    runs.write_jsonl("a.jsonl", ["Zoë 🙂\n\tthe  cat " * n for n in range(10, 200)])
    saved(byte_fallback())
    assert column(train(dataset="a.jsonl", tokenizer="tokenizer.json", max_iters=0), "val_bpb")


def test_other_corpora_are_scored_also_on_a_finished_run(capsys):
    runs.write_jsonl("my books.jsonl", [text.upper() for text in runs.documents(100, seed=1)])
    before = rows(train(), "val_loss")[-1]
    for _ in range(2):
        train(val_datasets=["my books.jsonl", "corpus.jsonl"])
    _, kept, last = rows("out", "val_loss")
    assert kept == before and before.items() <= last.items()
    expected = reference_loss("out", 80, dataset="my books.jsonl")
    assert last["val_loss/my books.jsonl"] == pytest.approx(expected, abs=1e-5)
    assert last["val_loss/corpus.jsonl"] == pytest.approx(last["val_loss"], abs=1e-5)
    assert f"loss {expected:.4f} on 80 tokens of my books.jsonl" in capsys.readouterr().out
    assert convert("", "a,b", tuple[str, ...]) == convert("", "[a, b]", tuple[str, ...])


def test_a_file_named_for_validation_is_scored_whole():
    Path("val.txt").write_text("some held-out words. " * 16)
    last = rows(train(val_datasets=["val.txt"], final_eval_tokens=1000), "val_loss")[-1]
    assert last["val_tokens/val.txt"] == 21 * 16


def test_a_corpus_that_cannot_be_scored_is_refused_before_training():
    with pytest.raises(UserError, match="val_datasets has missing.txt.*matches no file"):
        train(val_datasets=["missing.txt"])
    assert not Path("out/metrics.jsonl").exists()
