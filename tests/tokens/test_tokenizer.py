"""Other people's tokenizers, and ids past 65,536."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import example, given
from hypothesis import strategies as st

import xsagpt
from tests import runs
from tests.corpora import llmc
from tests.runs import all_tokens, column, documents, train, write_jsonl
from tests.vocabularies import byte_fallback, byte_level, saved, sentencepiece, wide
from xsagpt import sample
from xsagpt.system.console import SettingError, UserError
from xsagpt.tokens import tokenizer as ours
from xsagpt.tokens import tokenizer_files
from xsagpt.tokens.tokenizer import Tokenizer, identify
from xsagpt.weights import export
from xsagpt.weights.load import SavedModel

TEXTS = documents(30)
OWN = {"tokenizer": "tokenizer.json"}


def as_a_new_process():
    tokenizer_files.CONTENTS.clear()
    tokenizer_files.learn_once.cache_clear()
    tokenizer_files.from_hub.cache_clear()


def ids_of(theirs, text):
    return theirs.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize(
    ("make", "begins"),
    [(byte_level, "<|endoftext|>"), (sentencepiece, "<s>"), (wide, "<|end_of_text|>")],
)
def test_the_ids_are_the_librarys_however_the_text_is_cut(make, begins, monkeypatch):
    theirs = saved(make())
    eot, book = theirs.token_to_id(begins), "\n\n".join(TEXTS)
    write_jsonl("a.jsonl", TEXTS)
    assert all_tokens("a.jsonl", **OWN) == [i for t in TEXTS for i in (eot, *ids_of(theirs, t))]
    Path("book.txt").write_text(book)
    assert all_tokens("book.txt", **OWN) == [eot, *ids_of(theirs, book)]
    monkeypatch.setattr(ours, "PIECE", 40)
    assert Tokenizer(identify("tokenizer.json")).encode(book).tolist() == ids_of(theirs, book)


def test_any_text_comes_back_whole_whatever_the_file_asks_for():
    theirs = byte_level()
    theirs.enable_truncation(4)
    theirs.enable_padding(length=99)
    theirs.model.dropout = 0.5
    saved(theirs)
    tokenizer = Tokenizer(identify("tokenizer.json"))

    @given(st.text())
    def round_trip(text):
        ids = tokenizer.encode(text := f"the cat {text}<|endoftext|>").tolist()
        assert tokenizer.decode(ids) == "".join(tokenizer.decode_stream([0], ids)) == text
        assert tokenizer.decode_bytes(ids) == text.encode()
        assert tokenizer.eot not in ids
        assert ids == tokenizer.encode(text).tolist()

    round_trip()
    assert tokenizer.ends == {0, 1}


@pytest.mark.parametrize("make", [sentencepiece, byte_fallback, wide])
def test_each_token_knows_its_bytes(make):
    """Bits per byte depend on it."""
    saved(make())
    tokenizer, text = Tokenizer(identify("tokenizer.json")), " the café sat on 雪"
    assert tokenizer.decode_bytes(tokenizer.encode(text, continued=True)) == text.encode()


def test_bytes_that_are_no_text_are_sampled_as_replacement_characters():
    theirs = saved(byte_fallback())
    tokenizer = Tokenizer(identify("tokenizer.json"))

    @given(st.binary())
    @example(b"A\xff")
    @example("🙂".encode() + "🙂".encode()[:2])
    def stream(raw):
        ids = [theirs.token_to_id(f"<0x{byte:02X}>") for byte in raw]
        ids += tokenizer.encode(" cat", continued=True).tolist()
        said = "".join(tokenizer.decode_stream(tokenizer.start, ids))
        assert said == raw.decode(errors="replace") + " cat"

    stream()


def test_a_tokenizer_with_no_end_of_text_is_given_one(capsys):
    size = saved(byte_level(special=())).get_vocab_size()
    train(**OWN, max_iters=1)
    assert f"{size + 1} ids, and <|endoftext|> before each document" in capsys.readouterr().out
    assert identify("out") == identify("tokenizer.json")


def test_a_run_keeps_its_tokenizer_and_knows_it_by_content(hub, capsys):
    theirs = saved(byte_level())
    hub.publish("some/model", {"tokenizer.json": Path("tokenizer.json").read_bytes()})
    saved(theirs, "elsewhere/laid out.json", pretty=True)
    train(tokenizer="some/model", max_iters=2)
    train(tokenizer="elsewhere/laid out.json", max_iters=4)
    saved(byte_level(size=290))
    with pytest.raises(UserError, match="tokenizer.json is not what it began with.*=out"):
        train(**OWN)
    Path("tokenizer.json").unlink()
    as_a_new_process()
    train(**OWN)
    assert "uses its own copy" in capsys.readouterr().err
    runs.assert_same_run("out", train("whole", tokenizer="out"))

    shutil.copytree("out/checkpoints/step-00000006", "alone")
    shutil.rmtree("out")
    as_a_new_process()
    sample.main(["alone", "--max_new_tokens=1"])
    saved(byte_level(size=290), "alone/tokenizer.json")
    as_a_new_process()
    with pytest.raises(UserError, match="missing or has been changed"):
        sample.main(["alone"])


def test_a_tokenizer_that_cannot_be_used_is_refused(hub):
    Path("vocab.json").write_text('{"a": 0}')
    for setting, message in {
        "gpt-2": "Did you mean gpt2",
        "my/tokenizer.json": "nor a tokenizer.json that exists",
        "vocab.json": "vocab.json is no tokenizer.json",
        "no/such": "no/such does not exist on this machine",
        ".": "a folder with no tokenizer.json",
    }.items():
        with pytest.raises((UserError, SettingError), match=message):
            train(tokenizer=setting)
    saved(byte_level()), saved(sentencepiece(), "out/tokenizer.json")
    with pytest.raises(UserError, match="out/tokenizer.json is not this run's"):
        train(**OWN)


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_sampling_and_an_export_agree_with_transformers(make, capsys):
    saved(make())
    Path("a.txt").write_text("the cat sat on a hill " * 300)
    train(**OWN, dataset="a.txt", max_iters=60, lr_decay_iters=60, learning_rate=0.03)
    export.main(["out", "exported"])
    capsys.readouterr()
    sample.main(["out", "--start=on a hill the", "--temperature=0", "--max_new_tokens=4"])
    said = capsys.readouterr().out.strip()
    assert said.startswith("on a hill the cat sat")
    model = transformers.AutoModelForCausalLM.from_pretrained("exported", trust_remote_code=True)
    theirs = transformers.AutoTokenizer.from_pretrained("exported", trust_remote_code=True)
    ids = model.generate(**theirs("on a hill the", return_tensors="pt"), max_new_tokens=4)
    assert theirs.decode(ids[0], skip_special_tokens=True) == said
    model.save_pretrained("again"), theirs.save_pretrained("again")
    as_a_new_process()
    assert Tokenizer(SavedModel("again").tokenizer).decode(ids[0]).endswith(said)


def test_documents_are_masked_at_the_tokenizers_own_end_of_text():
    saved(byte_level())
    model = xsagpt.load(train(**OWN, document_mask=True, max_iters=1))
    last = model.config.vocab_size - 1
    for boundary, hidden in ((0, True), (last, False)):
        logits = model(torch.tensor([[7, boundary, 9], [8, boundary, 9]]))[0][:, -1]
        assert torch.allclose(logits[0], logits[1], atol=1e-6) == hidden


def test_ids_past_65536_are_the_same_from_text_and_from_32_bit_files(hub):
    saved(wide())
    tokens = all_tokens("corpus.jsonl", **OWN)
    assert min(tokens) > 2**16
    Path("llmc.bin").write_bytes(llmc(tokens, version=7))
    np.uint32(tokens).tofile("bare.bin")
    hub.publish("some/tokens", {"a_train_1.bin": llmc(tokens, version=7)})
    for dataset in ("corpus.jsonl", "llmc.bin", "bare.bin", "some/tokens"):
        assert all_tokens(dataset, **OWN) == tokens
        with runs.corpus(dataset=dataset, **OWN) as opened:
            assert set(opened.validation(99).flat) <= set(tokens)
    assert set(runs.stream(1, dataset="bare.bin", **OWN)[0].tokens.flat) <= set(tokens)
    train(**OWN, dataset="llmc.bin", n_layer=1, max_iters=5, learning_rate=0.1)
    assert column("out", "val_loss")[-1] < column("out", "val_loss")[0] - 1

    with pytest.raises(UserError, match="llmc.bin, read as uint32, holds the token id"):
        all_tokens("llmc.bin")
    for dtype, message in ((np.uint16, "read as uint32, holds"), (np.int64, "64-bit integers")):
        dtype(range(100, 900)).tofile("other.bin")
        with pytest.raises(UserError, match=message):
            all_tokens("other.bin", **OWN)
    Path("small.bin").write_bytes(llmc(list(range(257)), version=7))
    assert all_tokens("small.bin") == list(range(257))


def test_without_gpt2s_vocabulary_the_error_says_what_to_put_where(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hf"))
    where = f"vocab.json .* to {tmp_path}/cache/gpt2/vocab.json"
    with pytest.raises(UserError, match=where):
        train(tokenizer="gpt2")
    hub.publish("openai-community/gpt2", {"vocab.json": b'{"a": 0}'})
    with pytest.raises(UserError, match=f"is not GPT-2's vocabulary.*{where}"):
        train(tokenizer="gpt2")
    del hub.heads["openai-community/gpt2"]


def test_the_vocabulary_comes_from_the_hub_and_is_cached(hub, vocab_file):
    hub.publish("openai-community/gpt2", {"vocab.json": vocab_file.read_bytes()})
    assert Tokenizer("gpt2").encode(" the").tolist() == [262]
    del hub.heads["openai-community/gpt2"]
    hub.counts.clear()
    assert Tokenizer("gpt2-4k").encode(" the").tolist() == [262]
    assert not hub.counts
