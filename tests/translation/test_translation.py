"""Translation as a user meets it: the data, a run, a sweep and BLEU."""

import csv
import gzip
import json
import random
from functools import partial
from itertools import chain
from pathlib import Path

import datasets
import numpy as np
import pytest
import sacrebleu
import torch

from tests import runs
from tests.corpora import (
    as_rows,
    toy,
    toy_data,  # noqa: F401
    write_rows,
)
from xsagpt import sample, sweep
from xsagpt.eval import bleu, report
from xsagpt.parallel.world import World
from xsagpt.study import scores
from xsagpt.study.results import read_runs
from xsagpt.system.console import SettingError, UserError
from xsagpt.training.resolve import settle
from xsagpt.translation import model as network
from xsagpt.translation import train, translate
from xsagpt.translation.batches import Pairs
from xsagpt.translation.pairs import Bitext
from xsagpt.translation.saved import SavedTranslator
from xsagpt.translation.settings import TranslationSettings
from xsagpt.translation.task import Translation

SETTINGS = {"languages": "en,de", "dataset": "toy", "tokenizer": "bpe-330", "shuffle_mb": 64}


def write_lines(stem, pairs, end="\n", encoding="utf-8"):
    Path(stem).parent.mkdir(exist_ok=True)
    for language, side in zip(("en", "de"), zip(*pairs, strict=True), strict=True):
        Path(f"{stem}.{language}").write_bytes(end.join(side).encode(encoding))


def write_tsv(path, rows):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("".join("\t".join(row) + "\n" for row in rows))


def read(dataset, split="train", **settings):
    s = TranslationSettings(dataset=dataset, languages=("en", "de"), **settings)
    return list(Bitext(s, None).dealt(split))


def opened(**settings):
    s = settle(runs.TINY | SETTINGS | {"languages": ("en", "de")} | settings)
    return Translation(
        Pairs(s, None, None, own=False), s, World(torch.device("cpu"), torch.float32)
    )


def trained(out_dir="out", **settings):
    assert train.main(runs.flags(out_dir=out_dir, **SETTINGS | settings)) == 0
    return Path(out_dir)


def test_every_form_of_the_data_gives_the_same_pairs():
    pairs = toy(600, 0)
    for folder in ("lines", "windows", "packed", "parquet", "saved"):
        write_lines(f"{folder}/dev", toy(20, 1))
    write_lines("lines/train", [(a.replace(" ", "\r", 1), b) for a, b in pairs])
    write_lines("windows/train", pairs, "\r\n", "utf-16")
    Path("packed/train.jsonl.gz").write_bytes(gzip.compress(Path("toy/train.jsonl").read_bytes()))
    datasets.Dataset.from_list(as_rows(pairs)).to_parquet("parquet/train-00000.parquet")
    datasets.Dataset.from_list(as_rows(pairs)).save_to_disk("saved/train")
    for folder in ("toy", "lines", "windows", "packed", "parquet", "saved"):
        assert read(folder) == pairs
        assert read(folder, "val") == toy(20, 1)
    write_lines("windows/test", toy(30, 2))
    assert opened(dataset="windows").data.fingerprint == opened().data.fingerprint


def test_pairs_in_tsv_with_any_other_columns():
    pairs = [('"One, he said.', '"Eins'), *toy(9, 0), ('two."', 'zwei"')]
    forms = {
        "plain/train.tsv": pairs,
        "named/train.tsv": [("id", "DE", " en")] + [("7", de, en) for en, de in pairs],
        "sides/train.tsv": [("source", "target"), *pairs],
        "backwards/train.de-en.tsv": [(de, en) for en, de in pairs],
    }
    for name, rows in forms.items():
        write_tsv(name, rows)
        write_tsv(Path(name).with_name("val.tsv"), toy(3, 1))
        assert read(str(Path(name).parent)) == pairs
    before = opened(dataset="backwards").data.fingerprint
    Path("backwards/train.de-en.tsv").rename("backwards/train.en-de.tsv")
    assert opened(dataset="backwards").data.fingerprint != before
    write_tsv("toy/train.tsv", pairs)
    assert read("toy") == toy(600, 0) + pairs
    with open("toy/train.csv", "w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([("en", "de"), *pairs])
    assert read("toy") == toy(600, 0) + pairs + pairs


@pytest.mark.parametrize("language", ["en", "de"])
def test_blank_lines_may_end_one_of_two_aligned_files(language):
    write_lines("lines/train", pairs := toy(9, 0))
    write_lines("lines/val", toy(3, 1))
    with open(f"lines/train.{language}", "a") as file:
        file.write("\n\n \n")
    assert read("lines") == pairs


def test_a_lone_surrogate_in_a_pair_is_replaced_and_counted(capsys):
    write_rows("toy/train.jsonl", [("a\ud800b", "rot")])
    assert read("toy") == [("a\ufffdb", "rot")]
    assert "1 lone surrogate(s) replaced in train.jsonl" in capsys.readouterr().err


def test_a_huge_line_is_counted_as_too_long_and_teaches_the_bpe_nothing(own_cache):
    clean = opened().data.bpe.content
    huge = "".join(random.Random(0).choices("abcdefgh", k=300_000))
    write_rows("toy/train.jsonl", [*toy(600, 0), ("red", huge)])
    data = opened()
    assert data.data.bpe.content == clean
    assert "leaving out 0 with an empty side and 1 longer" in data.describe()


@pytest.mark.parametrize("named", [True, False])
def test_no_training_pair_shares_a_side_with_one_that_is_scored(named):
    pairs = [(f"source {i}", f"target {i}") for i in range(200)]
    others = [(en, "reworded") for en, _ in pairs[:100]] + [
        (en + "!", de) for en, de in pairs[100:]
    ]
    write_rows("d/train.jsonl", pairs + others)
    write_rows("d/test.jsonl", pairs[95:105])
    if named:
        write_rows("d/val.jsonl", pairs[:10] + pairs[-10:])
    s = TranslationSettings(
        dataset="d", languages=("en", "de"), val_fraction=None if named else 0.1
    )
    train, val, test = (list(Bitext(s, None).pairs(split)) for split in ("train", "val", "test"))
    assert len(val) >= 20 and len(test) == 10
    scored = set(chain(*val, *test))
    assert train == [pair for pair in pairs + others if not scored & set(pair)]


def test_pairs_come_from_the_hub(hub):
    files = {f"{name}.jsonl": Path(f"toy/{name}.jsonl").read_bytes() for name in ("train", "test")}
    files["validation.jsonl"] = Path("toy/validation.jsonl").read_bytes()
    hub.publish("some/pairs", files)
    ours, theirs = trained("local"), trained("hub", dataset="some/pairs")
    runs.assert_same_run(ours, theirs)


def test_with_no_validation_split_whole_sources_are_held_out():
    write_lines("corpus", pairs := toy(600, 0))
    Path("corpus.jsonl").unlink()
    kept, held = (read("corpus", split, val_fraction=0.1) for split in ("train", "val"))
    assert sorted(kept + held) == sorted(pairs)
    assert 20 < len(held) < 120
    assert not set(kept) & set(held)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train.en": "a\nb\nc\n", "train.de": "a\nb\n"}, "train.en has 3 lines and .*train.de 2"),
        ({"train.en": "a\nb\n", "train.de": "a\n\n\n"}, "train.en has 2 lines and .*train.de 1"),
        ({"train.tsv": "a b,c d\n"}, "line 1 has no tab"),
        ({"train.tsv": "a b\tc\nd\te\tf\n"}, "line 2 has 3 field"),
        ({"train.tsv": '"a b\tc\nd\ne"\tf\n'}, "line 2 has 1 field.*no quoting"),
        ({"train.tsv": "17\ta b\tc\n18\td\te\n"}, "has the columns 17, a b, c"),
        ({"train.tsv": "German\tEnglish\na b\tc d\n"}, "has the columns German, English"),
        ({"train.tsv": "My pairs\t2016\nde\ten\na b\tc d\n"}, "line 2 names the columns"),
        ({"train.tsv": "My pairs\t\na b\tc d\n"}, "has the columns My pairs"),
        ({"train.tsv": "en\tfr\na\tb\n"}, "with en and de among them"),
        ({"train.tsv": "en\tde\ten\na\tb\tc\n"}, "'en' twice"),
        ({"train.en": "a\rb\r", "train.de": "a\rb\r"}, "CR alone"),
        ({"train.en": "a\n"}, "no train.de to go with it"),
        ({"corpus.jsonl": "", "newstest.jsonl": ""}, "newstest.jsonl could be test data"),
        ({"train.jsonl": '{"translation": {"en": "a", "fr": "b"}}'}, "line 1 has no text in de"),
        ({"train.txt": "a\tb"}, "holds no sentence pairs"),
        ({"train.en": "\n", "train.de": "a\n"}, "too few usable pairs"),
    ],
)
def test_bad_data_is_refused_with_its_cause(files, message):
    Path("bad").mkdir()
    for name, text in files.items():
        Path("bad", name).write_text(text)
    with pytest.raises(UserError, match=message):
        trained(dataset="bad")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"languages": "en"}, "must be two"),
        ({"tokenizer": "gpt2"}, "learns its own"),
        ({"attn_mode": "forget"}, "needs a causal mask"),
        ({"val_datasets": "x"}, "not available in translation"),
        ({"languages": "()", "tokenizer": "bytes", "label_smoothing": 0.1}, "needs `languages`"),
    ],
)
def test_settings_that_do_not_apply_are_refused(settings, message):
    with pytest.raises(SettingError, match=message):
        runs.train(**SETTINGS | settings)


def test_a_pass_has_each_usable_pair_once_and_a_batch_follows_from_seed_and_step():
    pairs = [(en + ".", de + ".") for en, de in toy(600, 0)]  # so that none is also scored
    write_rows("toy/train.jsonl", [("", "rot"), ("red", None), *pairs, ("dog " * 16, "Hund")])
    data = opened()
    assert "600 pairs, leaving out 2 with an empty side and 1 longer" in data.describe()
    loader = data.batches(0, None)
    batches = [next(loader) for _ in range(100)]
    first, second = ([b for b in batches if b.epoch == epoch] for epoch in (0, 1))
    rows = [row.tolist() for b in first for row in b.tokens if row[0, 0] != network.PAD]
    assert sorted(tuple(map(data.data.bpe.decode, row)) for row in rows) == sorted(pairs)
    for batch in batches:
        used = batch.tokens[:, 0, 0] != network.PAD
        assert used.sum() * (batch.tokens.shape[2] - 1) <= 128
    assert not {b.hash for b in first} & {b.hash for b in second}
    assert next(opened(batch_size=1).batches(57, None)).hash == batches[57].hash
    assert next(opened(seed=2).batches(57, None)).hash != batches[57].hash


def test_a_run_resumes_bit_for_bit_with_its_own_vocabulary_and_refuses_other_pairs(own_cache):
    settings = {"dropout": 0.1, "label_smoothing": 0.1, "attn_mode": "local", "optimizer": "muon"}
    whole = trained("whole", **settings)
    trained("parts", max_iters=3, **settings)
    runs.assert_same_run(whole, trained("parts", cache_dir="elsewhere", **settings))
    assert not list(Path("elsewhere").rglob("*.bpe-330.json"))
    write_rows("toy/train.jsonl", toy(600, 7))
    with pytest.raises(UserError, match="holds another experiment: dataset"):
        trained("parts", max_iters=9, **settings)
    with pytest.raises(UserError, match="is a translator"):
        sample.main(["whole"])
    with pytest.raises(UserError, match="is a language model"):
        translate.main([str(runs.train("lm")), "--text=dog"])


@pytest.mark.parametrize("layout", [{"parallel": "ddp"}, {"parallel": "fsdp"}])
@pytest.mark.slow
def test_two_processes_train_as_one_does(layout):
    settings = SETTINGS | {"attn_mode": "local", "value_residual": True}
    alone = trained("alone", **settings | {"batch_size": 8})
    settings |= layout | {"activation_checkpointing": True}
    runs.run_forked(partial(runs.train_command, out_dir="two", **settings), processes=2)
    assert runs.column("two", "batch_hash") == runs.column(alone, "batch_hash")
    for key in ("loss", "val_loss", "grad_norm"):
        assert runs.column("two", key) == pytest.approx(runs.column(alone, key), rel=1e-4)


@pytest.mark.slow
def test_a_toy_language_is_learned_translated_and_scored(capsys):
    size = {"n_embd": 32, "n_head": 4, "tokens_per_step": 256, "batch_size": 16, "seed": 1}
    recipe = {"max_iters": 300, "lr_decay_iters": 300, "optimizer": "muon", "learning_rate": 0.02}
    trained(attn_mode="local", pos_emb="learned", **size, **recipe)
    trained("fixed", attn_mode="local", local_window="fixed", attn_layers="0,1")
    Path("in.txt").write_text("red dog two\n\nsnow five\n")
    capsys.readouterr()
    translate.main(["out", "--file=in.txt"])
    assert capsys.readouterr().out == "zwei Hund rot\n\nfünf 雪\n"

    bleu.main(["out", "fixed", "out/checkpoints/step-00000300", "--json=bleu.json"])
    found = json.loads(Path("bleu.json").read_text())
    references = [[de for _, de in toy(30, 2)]]
    assert found["bleu"] == sacrebleu.corpus_bleu(found["hypotheses"], references).score > 90
    assert "case:mixed" in found["signature"]
    good, bad, same = found["models"].values()
    assert bad["bleu"] < 10 and bad["p"] < 0.01 and same["p"] == 1
    assert bad["windows"] == {"0": [10.0, 10.0], "1": [10.0, 10.0]}
    assert list(good["windows"]) == ["0"]
    assert min(good["precisions"][:6]) > 80 and good["precisions"][6:] == [0, 0]


def test_each_test_set_gets_its_own_score_and_shards_are_one_set(monkeypatch, capsys):
    trained(max_iters=0)
    first, second = toy(6, 3), toy(8, 4)
    known = dict(first)
    monkeypatch.setattr(
        SavedTranslator, "translate", lambda _, texts: [known.get(text, "?") for text in texts]
    )
    write_lines("sets/test_2016", first)
    write_rows("sets/test-00000-of-00002.jsonl", second[:5])
    write_rows("sets/test-00001-of-00002.jsonl", second[5:])
    bleu.main(["out", "--dataset=sets", "--json=bleu.json"])
    found = json.loads(Path("bleu.json").read_text())["sets"]
    assert {name: round(own["bleu"]) for name, own in found.items()} == {
        "test": 0,
        "test_2016": 100,
    }
    said = capsys.readouterr().out
    assert "test: 8 test pairs" in said and "test_2016: 6 test pairs" in said
    assert len([label for label, _ in scores.read(Path("out"), 0) if "BLEU" in label]) == 2


def test_translate_names_what_it_cannot_do(monkeypatch, capsys):
    trained(max_iters=0)
    for flags, error, message in (
        (["--file=absent.en"], UserError, "absent.en does not exist"),
        (["--file=toy"], UserError, "toy is a folder"),
        (["--text=\udcff"], UserError, "not valid UTF-8"),
        (["--text=dog\n" + "red dog " * 40], UserError, "line 2, are too long"),
        (["--text=dog", "--beam=10000000000"], UserError, "does not fit in the memory"),
        (["--text=dog", "--length_penalty=100"], SettingError, "at most 10"),
    ):
        with pytest.raises(error, match=message):
            translate.main(["out", *flags])
    capsys.readouterr()
    translate.main(command := ["out", "--text=dog\nred dog\ntwo"])
    together = capsys.readouterr().out
    monkeypatch.setattr("xsagpt.system.device.capacity", lambda _: 100_000)  # one sentence's beams
    translate.main(command)
    assert capsys.readouterr().out == together
    with pytest.raises(UserError, match="beam=99 does not fit in the memory"):
        translate.main([*command, "--beam=99"])


@pytest.mark.slow
def test_a_sweep_is_scored_and_reported_until_the_translator_is_edited(monkeypatch):
    grid = json.dumps({"attn_mode": ["sa", "local"], "seed": [1, 2]})
    assert sweep.main([*runs.flags(out_dir="out", **SETTINGS), f"--grid={grid}"]) == 0
    bleu.main(["out", "--beam=2", "--json=bleu.json"])
    found = json.loads(Path("bleu.json").read_text())
    assert sorted(chain(*found["arms"].values())) == sorted(found["models"])
    report.main(["out"])
    hashes = [run.hashes for run in read_runs(Path("out"))]
    assert hashes[0] == hashes[1] != hashes[2] == hashes[3]  # a seed's arms saw the same batches
    assert "BLEU (30 test pairs, beam 2)" in Path("out/report.md").read_text()
    (comparison,) = json.loads(Path("out/report.json").read_text())["comparisons"]
    finals = np.array([run.final for run in read_runs(Path("out"))]).reshape(2, 2)
    assert f"{abs((finals[:, 1] - finals[:, 0]).mean()):.4f}" in comparison["sentence"]

    monkeypatch.setattr("xsagpt.runs.identity.KNOWN", {})
    monkeypatch.setattr(network, "Sentence", partial(blind, network.Sentence))
    assert all(run.trouble.startswith("stale") for run in read_runs(Path("out")))


def blind(sentence, lengths):
    return sentence(lengths.clamp_max(3))
