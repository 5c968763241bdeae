"""Checkpoints: when they are saved, what they hold, and what can go wrong with them."""

import errno
import json
import math
import os
import resource
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import xsagpt
from tests import runs
from tests.launches import stored_tensors
from tests.runs import assert_same_run, saved_steps, snapshot, train
from xsagpt import train as trainer
from xsagpt.configurator import Settings
from xsagpt.model import GPT
from xsagpt.parallel.world import World
from xsagpt.runs import checkpoint, storage
from xsagpt.system import device
from xsagpt.system.console import Diverged, UserError
from xsagpt.training.run import build


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "name", ["model-0-0.safetensors", "optimizer-0-0.safetensors", "checkpoint.json"]
)
@pytest.mark.parametrize("harm", [flip, lambda path: os.truncate(path, 100), Path.unlink])
def test_a_damaged_checkpoint_is_passed_over(name, harm, capsys):
    shutil.copytree(train(checkpoint_interval=4), "whole")
    harm(Path("out/checkpoints/step-00000006", name))
    assert_same_run(train(), "whole")
    assert "step-00000006 is damaged" in capsys.readouterr().err


def test_with_no_whole_checkpoint_nothing_is_overwritten():
    flip(train() / "checkpoints/step-00000006/model-0-0.safetensors")
    before = snapshot("out")
    with pytest.raises(UserError, match="no whole checkpoint"):
        train()
    assert snapshot("out") == before


def test_a_full_disk_loses_only_the_new_checkpoint(monkeypatch):
    train(max_iters=3, keep_checkpoints=1)

    def full(tensors, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with (
        monkeypatch.context() as patch,
        pytest.raises(UserError, match="could not be saved.*No space"),
    ):
        patch.setattr(storage, "save_file", full)
        train(keep_checkpoints=1)
    assert saved_steps("out") == [3]
    assert_same_run(train(), train("whole"))


def train_with_small_files():
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))
    sys.dont_write_bytecode = True
    runs.train_command()


def test_the_writers_own_errors_are_caught():
    """A limit on file size makes real writes fail, as a full disk does."""
    train(max_iters=3)
    said = runs.run_forked(train_with_small_files, status=1)
    assert "error: step 6 could not be saved" in said
    assert saved_steps("out") == [3]


def die_while_saving():
    storage.sync = lambda path: os.kill(os.getpid(), 9)
    train()


def test_sigkill_during_a_save(capsys):
    train(max_iters=3)
    runs.run_forked(die_while_saving, status=-9)
    assert Path("out/.training").exists()
    assert_same_run(train(), train("whole"))
    assert "never finished" in capsys.readouterr().err


def test_saving_by_time():
    assert saved_steps(train(checkpoint_minutes=1e-9, keep_checkpoints=9)) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("where", ["loss", "gradient"])
def test_nan_stops_the_run_and_spares_the_checkpoints(where, monkeypatch):
    before = snapshot(train(max_iters=3) / "checkpoints")
    forward = GPT.forward

    def poisoned(self, idx, targets=None, cache=None):
        if self.config.vocab_size != 257:  # a miniature
            return forward(self, idx, targets, cache)
        loss = forward(self, idx, targets)[1]
        return None, loss * math.nan if where == "loss" else loss + (loss - loss).sqrt()

    monkeypatch.setattr(GPT, "forward", poisoned)
    with pytest.raises(Diverged, match="diverged in step 4"):
        train(checkpoint_interval=1, keep_checkpoints=1)
    assert snapshot("out/checkpoints") == before
    assert json.loads(Path("out/failure.json").read_text())["diverged"]
    assert not Path("out/.training").exists()


def test_weights_are_tied_by_identity(monkeypatch):
    assert "model/lm_head.weight" not in stored_tensors(train("tied"))
    init = GPT.__init__

    def untied(self, *args):
        init(self, *args)
        self.lm_head.weight = torch.nn.Parameter(self.lm_head.weight.detach().clone())
        self.transformer.h[1].mlp.c_fc = self.transformer.h[0].mlp.c_fc

    with monkeypatch.context() as patch:
        patch.setattr(GPT, "__init__", untied)
        train(max_iters=3)
        assert_same_run(train(), train("whole"))
    assert "model/lm_head.weight" in stored_tensors("out")
    assert "model/transformer.h.1.mlp.c_fc.weight" not in stored_tensors("out")
    with pytest.raises(UserError, match="lm_head.weight is .* there and absent in the model"):
        checkpoint.load(Path("out/checkpoints/step-00000006"), GPT(xsagpt.load("tied").config))


def test_optimiser_slots_of_any_shape_and_dtype_are_restored():
    s, world = Settings(**runs.TINY), World(torch.device("cpu"), torch.float32)
    first, second = build(s, world), build(s, world)
    p, q = (parts.model.transformer.h[0].mlp.c_fc.weight for parts in (first, second))
    slots = {"rows": torch.rand(len(p), 1), "half": torch.rand_like(p).bfloat16()}
    first.optimizer.state[p] = slots | {"step": torch.tensor(2**40 + 1), "count": 3}
    folder = checkpoint.save(first.model, first.optimizer, checkpoint.Progress(1), s, world)
    checkpoint.load(folder, second.model, second.optimizer)
    torch.testing.assert_close(second.optimizer.state[q], first.optimizer.state[p], rtol=0, atol=0)


def test_the_loss_scale_survives(monkeypatch):
    scaler = torch.amp.GradScaler
    with monkeypatch.context() as patch:
        patch.setattr(torch.amp, "GradScaler", lambda *a, **k: scaler(*a, init_scale=256, **k))
        train(dtype="float16", max_iters=3)
        train("whole", dtype="float16")
    assert_same_run(train(dtype="float16"), "whole")
    manifest = checkpoint.read_manifest(Path("out/checkpoints/step-00000006"))
    assert manifest["progress"]["scaler"]["scale"] == 256


def print_peak_memory(steps):
    train(n_embd=1024, tokens_per_step=32, eval_tokens=16, max_iters=steps)  # 400 MB of state
    print(device.peak_memory(torch.device("cpu")))


@pytest.mark.slow
def test_resuming_needs_no_more_memory():
    first, resumed = (
        int(runs.run_forked(partial(print_peak_memory, steps)).split()[-1]) for steps in (2, 4)
    )
    assert resumed < first + 50e6


def test_loading_runs_no_pickle_and_misses_no_key(monkeypatch):
    train(attn_mode="diff")
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(f"pickle.{name}", None)
    model = xsagpt.load("out")
    assert not model.training
    model.extra = torch.nn.Parameter(torch.zeros(1))
    with pytest.raises(UserError, match="extra is missing"):
        checkpoint.load(Path("out/checkpoints/step-00000006"), model)


def test_a_newer_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT", 2)
        train()
    with pytest.raises(UserError, match="format 2.*Upgrade"):
        xsagpt.load("out")


def test_only_the_best_and_the_last_are_saved_on_request(monkeypatch):
    losses = iter([5.0, 4.0, 3.0, 3.5, 3.2, 3.1])
    monkeypatch.setattr(trainer, "evaluate", lambda *_, **__: next(losses, 3.3))
    run = train(eval_interval=1, always_save_checkpoint=False, keep_checkpoints=9)
    assert saved_steps(run) == [1, 2, 6]


def test_a_run_of_no_steps_saves_its_first_weights_once():
    train(max_iters=0)
    assert saved_steps(train(max_iters=0)) == [0]
