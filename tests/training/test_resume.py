"""Going on with a run, changing it half-way, and starting from another's weights."""

import json
import shutil
from pathlib import Path

import pytest
from filelock import FileLock

import xsagpt
from tests import runs
from tests.launches import crash_in_step, train_without
from tests.runs import assert_same_run, column, snapshot, train
from xsagpt.model import ATTENTION
from xsagpt.system.console import UserError


@pytest.mark.parametrize(
    "settings", [{"attn_mode": m} for m in ATTENTION] + [{"optimizer": "muon"}], ids=str
)
def test_stopping_and_going_on_changes_no_bit(settings):
    settings = settings | {"dropout": 0.2, "n_sink": 1}
    for steps in (2, 5, 9):
        train(max_iters=steps, **settings)
    assert_same_run("out", train("whole", max_iters=9, eval_interval=4, **settings))


def test_a_run_moves_to_another_machine():
    train(max_iters=3)
    shutil.move("out", "moved")
    Path("renamed.jsonl").write_text(Path("corpus.jsonl").read_text(), "utf-8-sig", newline="\r\n")
    assert_same_run(train("moved", dataset="renamed.jsonl", cache_dir="new"), train("whole"))


def test_a_longer_run_says_what_changes(capsys):
    train(lr_decay_iters=None)
    train(lr_decay_iters=None, max_iters=8)
    assert "from here lr_decay_iters is 8, not 6" in capsys.readouterr().out


def test_no_step_is_taken_at_a_rate_of_zero():
    settings = {"min_lr": 0, "lr_decay_iters": 6}
    before = snapshot(train(**settings))
    with pytest.raises(UserError, match="changes nothing. Give --lr_decay_iters=12"):
        train(**settings, max_iters=12)
    assert snapshot("out") == before
    train(min_lr=0, lr_decay_iters=12, max_iters=12)
    assert min(column("out", "lr")) > 0
    assert column("out", "val_loss")[-1] < column("out", "val_loss")[-2]


def test_wsd_extended_before_its_decay_ends_as_the_longer_run(monkeypatch):
    settings = {"schedule": "wsd", "decay_fraction": 0.3, "min_lr": 0, "lr_decay_iters": None}
    crash_in_step(5, monkeypatch, checkpoint_interval=4, max_iters=8, **settings)
    assert_same_run(train(max_iters=12, **settings), train("whole", max_iters=12, **settings))


def test_the_default_warm_up_fits_the_run_and_follows_its_length():
    train_without("warmup_iters", "lr_decay_iters", max_iters=3, learning_rate=3e-5)
    assert column("out", "lr")[0] == pytest.approx(3e-5)
    train_without("warmup_iters", "lr_decay_iters", max_iters=10, learning_rate=3e-5)
    train_without("warmup_iters", max_iters=12, lr_decay_iters=20, learning_rate=3e-5)
    assert json.loads(Path("out/config.json").read_text())["settings"]["warmup_iters"] == 2


def test_a_run_that_began_with_2000_steps_of_warm_up_keeps_them():
    train(warmup_iters=2000, max_iters=3)
    train_without("warmup_iters")
    assert column("out", "lr") == pytest.approx([0.01 * t / 2001 for t in range(1, 7)])


@pytest.mark.parametrize("name", ["learning_rate", "weight_decay", "min_lr", "lr_decay_iters"])
def test_a_forgotten_flag_does_not_change_the_recipe(name):
    settings = {"weight_decay": 0.5, "min_lr": 0.002}
    before = snapshot(train(max_iters=3, **settings))
    with pytest.raises(UserError, match=f"has {name}=.*leaves out"):
        train_without(name, **settings)
    assert snapshot("out") == before


def test_an_interrupted_run_is_not_finished_by_lowering_max_iters(monkeypatch):
    crash_in_step(5, monkeypatch, eval_interval=4, final_eval_tokens=160)
    before = snapshot("out")
    for steps in (2, 4):
        with pytest.raises(UserError, match="already at step 4 of 6"):
            train(max_iters=steps, final_eval_tokens=160)
    assert snapshot("out") == before
    assert column(train(max_iters=5, final_eval_tokens=160), "val_tokens")[-1] == 160


def test_none_takes_a_window_off_and_is_no_silent_way_to_keep_a_cap():
    train("first", window=4, logit_cap=15.0)
    assert xsagpt.load(train("kept", init_from="first", head_dim=None)).config.window == 4
    assert xsagpt.load(train(init_from="first", window=None)).config.window is None
    with pytest.raises(UserError, match="logit_cap=None, but the weights"):
        train("other", init_from="first", logit_cap=None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"attn_mode": "xsa"}, "attn_mode is sa there and xsa now"),
        ({"seed": 1}, "seed is 1337 there and 1 now"),
        ({"tokens_per_step": 64}, "tokens_per_step is 128 there and 64 now"),
        ({"tokenizer": "gpt2"}, "tokenizer is bytes there and gpt2 now"),
        ({"dataset": "other.jsonl"}, "dataset is corpus.jsonl.* there and other.jsonl.* now"),
        ({"init_from": "scratch"}, "would overwrite"),
    ],
)
def test_another_experiment_is_refused(change, message):
    runs.write_jsonl("other.jsonl", runs.documents(200, seed=1))
    before = snapshot(train())
    with pytest.raises(UserError, match=message):
        train(max_iters=9, **change)
    assert snapshot("out") == before


def test_a_folder_in_use_or_not_ours_is_refused(monkeypatch):
    monkeypatch.setattr("xsagpt.runs.folder.LOCK_SECONDS", 0)
    with FileLock("out/.lock"), pytest.raises(UserError, match="another job"):
        train()
    Path("model.py").write_text("precious")
    with pytest.raises(UserError, match="holds model.py"):
        train(".")
    assert Path("model.py").read_text() == "precious"
    with pytest.raises(UserError, match="no checkpoint"):
        train(init_from="resume")


def test_starting_from_another_runs_weights():
    train("first", attn_mode="xsa", max_iters=30)
    train("same", init_from="first", max_iters=1)
    assert column("same", "val_loss")[0] == column("first", "val_loss")[-1]
    longer = {"init_from": "first", "block_size": 32, "rope_base": 5e4}
    train(**longer, max_iters=3)
    train("whole", **longer)
    with pytest.raises(
        UserError, match="attn_mode=sa, but the weights of first have attn_mode=xsa"
    ):
        train("other", init_from="first", attn_mode="sa")
    shutil.rmtree("first")
    assert_same_run(train(**longer), "whole")
    config = xsagpt.load("out").config
    assert (config.attn_mode, config.block_size, config.rope_base) == ("xsa", 32, 5e4)
