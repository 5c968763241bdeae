"""What a run prints and logs, with wandb or without."""

import os
import re
import sys
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.launches import crash_in_step
from tests.runs import assert_same_run, rows, saved_steps, train
from tests.terminal import Terminal
from xsagpt.training import wandb_log


def test_a_terminal_gets_a_bar_and_is_told_of_each_wait():
    with Terminal() as terminal:
        train(norm_eps=2e-5)  # which no other test has, so that the check is not remembered
    assert re.search(r"\| 6/6 in [\d:]+, loss .* left", terminal.shown)
    for wait in ("checking the network", "tokenising", "evaluation", "saving", "trained weights"):
        assert wait in terminal.shown


def test_a_log_gets_only_plain_lines(capsys):
    train()
    said = "".join(capsys.readouterr())
    assert "step 1/6: loss" in said and not set(said) & set("\r\x1b")


def test_a_run_says_when_it_repeats_its_data(capsys):
    train(tokens_per_step=8192, batch_size=128)
    assert "pass 2 over corpus.jsonl" in capsys.readouterr().err


def test_dying_between_saves_leaves_one_row_a_step_and_one_wandb_run(monkeypatch):
    settings = {"max_iters": 16, "checkpoint_interval": 10}
    crash_in_step(15, monkeypatch, **settings, wandb_log=True)
    with open("out/metrics.jsonl", "a") as file:
        file.write('{"iter": 15, "tok')
    assert_same_run(train(**settings, wandb_log=True), train("whole", **settings))
    logs = list(Path("out/wandb").glob("offline-run-*/*.wandb"))
    assert len({path.name for path in logs}) == 1
    assert any(b"grad_norm" in path.read_bytes() for path in logs)


@pytest.mark.parametrize("fault", ["init", "log", "finish", "hang"])
def test_no_fault_of_wandb_stops_a_run(fault, monkeypatch, capsys):
    released = threading.Event()

    def call(name, /, *args, **options):
        if name == fault:
            raise BrokenPipeError
        if name == "log" and fault == "hang":
            released.wait()
        return wandb

    wandb = SimpleNamespace(step=0, __spec__="a stand-in")
    for name in ("init", "log", "finish", "teardown"):
        setattr(wandb, name, partial(call, name))
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setattr(wandb_log, "PATIENCE", 0.1 if fault == "hang" else 60)
    assert saved_steps(train(wandb_log=True)) == [6]
    released.set()
    assert capsys.readouterr().err.count("notice: wandb") == 1


def test_metrics_cut_short_get_a_notice(capsys):
    path = train() / "metrics.jsonl"
    train(max_iters=7)
    assert "cut short" not in capsys.readouterr().err
    os.truncate(path, path.read_text().index('{"iter": 4') + 20)
    train(max_iters=9)
    assert "metrics.jsonl is cut short: steps 4 to 7" in capsys.readouterr().err
    assert [row["iter"] for row in rows("out")] == [1, 2, 3, 8, 9]
