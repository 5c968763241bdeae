"""One process: the step, the run's folder, resuming, and what can go wrong with each."""

import errno
import json
import math
import os
import pty
import resource
import shutil
import sys
import termios
import threading
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from filelock import FileLock

import xsagpt
from tests import reference, runs
from tests.runs import assert_same_run, column, rows, saved_steps, snapshot, train
from xsagpt import device
from xsagpt import model as network
from xsagpt import train as trainer
from xsagpt.configurator import Settings
from xsagpt.console import Diverged, UserError
from xsagpt.model import ATTENTION, GPT
from xsagpt.runs import checkpoint, storage
from xsagpt.training import scoring, wandb_log
from xsagpt.training.run import build
from xsagpt.world import World


def stored_tensors(run):
    return checkpoint.read_manifest(checkpoint.list_checkpoints(Path(run))[-1])["tensors"]


def test_steps_match_a_plain_float64_loop():
    run, s = train(attn_mode="xsa", grad_clip=0.5), Settings(**runs.TINY, attn_mode="xsa")
    model = GPT(s.model_config(257), s.seed).double()
    weights = dict(model.named_parameters())
    moments = {name: [0, 0] for name in weights}
    for t, (batch, row) in enumerate(zip(runs.stream(6), rows(run), strict=True), 1):
        tokens = torch.tensor(batch.tokens.astype(int))
        logits = torch.cat([reference.logits(model.config, weights, x[:-1]) for x in tokens])
        loss = F.cross_entropy(logits, tokens[:, 1:].flatten())
        grads = torch.autograd.grad(loss, list(weights.values()))
        norm = math.sqrt(sum(g.square().sum() for g in grads))
        assert (row["loss"], row["grad_norm"]) == pytest.approx((loss.item(), norm), rel=1e-4)
        assert (row["iter"], row["tokens"], row["batch_hash"]) == (t, 128 * t, batch.hash)
        for (name, p), g in zip(weights.items(), grads, strict=True):
            g, (m, v) = g * min(1, 0.5 / norm), moments[name]
            m, v = moments[name] = 0.9 * m + 0.1 * g, 0.95 * v + 0.05 * g * g
            step = m / (1 - 0.9**t) / ((v / (1 - 0.95**t)).sqrt() + 1e-8)
            p.data -= row["lr"] * (step + 0.1 * p.data * (p.dim() > 1))


def test_the_folder(capsys):
    run = train(max_iters=40, eval_interval=15, keep_checkpoints=2, milestone_interval=25)
    record = json.loads((run / "config.json").read_text())
    assert (record["format"], record["settings"]["min_lr"]) == (2, 0.001)
    assert (run / "code/model.py").read_bytes() == Path(network.__file__).read_bytes()
    assert [row["iter"] for row in rows(run, "val_loss")] == [0, 15, 30, 40]
    assert column(run, "val_loss")[-1] < column(run, "val_loss")[0] - 2
    assert saved_steps(run) == [25, 30, 40]
    assert column(run, "val_tokens") == [80] * 4
    assert json.loads((run / "finished.json").read_text()) == {"step": 40}
    assert not (run / ".training").exists()
    assert "step 10/40: loss" in capsys.readouterr().out
    before = snapshot(run)
    train(max_iters=40, eval_only=True, batch_size=1)
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(column(run, "val_loss")[-1])
    assert snapshot(run) == before


def test_a_terminal_gets_a_bar():
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    with open(theirs, "w") as terminal, redirect_stderr(terminal):
        train()
    assert "| 6/6, loss " in os.read(ours, 10**5).decode()


@pytest.mark.parametrize(
    "settings", [{"attn_mode": m} for m in ATTENTION] + [{"optimizer": "muon"}], ids=str
)
def test_stopping_and_going_on_changes_no_bit(settings):
    settings = settings | {"dropout": 0.2, "n_sink": 1}
    for steps in (2, 5, 9):
        train(max_iters=steps, **settings)
    assert_same_run("out", train("whole", max_iters=9, eval_interval=4, **settings))


def test_muon_takes_the_blocks_matrices():
    names = stored_tensors(train(optimizer="muon"))
    assert sum(name.endswith("momentum_buffer") for name in names) == 8
    assert "optimizer/transformer.wte.weight/exp_avg" in names
    assert column("out", "loss")[1:] != column(train("adamw"), "loss")[1:]


def test_a_run_moves_to_another_machine():
    train(max_iters=3)
    shutil.move("out", "moved")
    Path("renamed.jsonl").write_text(Path("corpus.jsonl").read_text(), "utf-8-sig", newline="\r\n")
    assert_same_run(train("moved", dataset="renamed.jsonl", cache_dir="new"), train("whole"))


def test_a_longer_run_says_what_changes(capsys):
    train(lr_decay_iters=None)
    train(lr_decay_iters=None, max_iters=8)
    assert "from here lr_decay_iters is 8, not 6" in capsys.readouterr().out


def test_a_run_says_when_it_repeats_its_data(capsys):
    train(tokens_per_step=8192, batch_size=128)
    assert "pass 2 over corpus.jsonl" in capsys.readouterr().err


def crash_in_step(number, monkeypatch, **settings):
    step = trainer.train_step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(trainer, "train_step", lambda *a: 1 / 0 if a[2] == number - 1 else step(*a))
        train(**settings)


def train_without(*left_out, **settings):
    given = [flag for flag in runs.flags(**settings) if flag[2:].split("=")[0] not in left_out]
    assert trainer.main(given) == 0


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


def test_eval_only_needs_weights():
    with pytest.raises(UserError, match="out_dir=mistyped holds no checkpoint"):
        train("mistyped", eval_only=True)
    assert not Path("mistyped").exists()


@pytest.mark.parametrize("where", [{}, {"out_dir": "other", "init_from": "out"}])
@pytest.mark.parametrize("count", [{}, {"eval_iters": 3}])
def test_eval_only_scores_the_runs_own_tokens_at_any_batch_size(where, count, capsys):
    train_without("eval_tokens", eval_iters=3)
    train_without("eval_tokens", eval_only=True, batch_size=1, **where, **count)
    said = capsys.readouterr().out
    assert "scored on 96 held-out tokens" in said
    assert float(said.split()[-1]) == pytest.approx(column("out", "val_loss")[-1])


def test_a_term_in_the_training_loss_stays_out_of_the_validation_loss(monkeypatch):
    plain, forward = train("plain"), GPT.forward

    def with_a_term(self, idx, targets=None, cache=None):
        logits, loss = forward(self, idx, targets, cache)
        return logits, loss if loss is None else loss + 1

    monkeypatch.setattr(GPT, "forward", with_a_term)
    run = train(model_check=False)
    assert column(run, "loss") == pytest.approx([loss + 1 for loss in column(plain, "loss")])
    assert column(run, "val_loss") == column(plain, "val_loss")


def test_the_validation_loss_in_pieces_is_the_float64_one(monkeypatch):
    monkeypatch.setattr(scoring, "head_rows", lambda *_: 24)  # so three rows of the five at a time
    monkeypatch.setattr(scoring, "WIDE_TOKENS", 7)
    s = Settings(**runs.TINY | {"batch_size": 8})
    model, tokens = xsagpt.load(train()), runs.stream(1)[0].tokens[:5]
    found = scoring.evaluate(model, tokens, s, World(torch.device("cpu"), torch.float32))
    weights, rows = dict(model.double().named_parameters()), torch.tensor(tokens.astype(int))
    logits = torch.cat([reference.logits(model.config, weights, row[:-1]) for row in rows])
    assert found == pytest.approx(F.cross_entropy(logits, rows[:, 1:].flatten()).item(), rel=1e-6)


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


def test_metrics_cut_short_get_a_notice(capsys):
    path = train() / "metrics.jsonl"
    train(max_iters=7)
    assert "cut short" not in capsys.readouterr().err
    os.truncate(path, path.read_text().index('{"iter": 4') + 20)
    train(max_iters=9)
    assert "metrics.jsonl is cut short: steps 4 to 7" in capsys.readouterr().err
    assert [row["iter"] for row in rows("out")] == [1, 2, 3, 8, 9]


def test_only_the_best_and_the_last_are_saved_on_request(monkeypatch):
    losses = iter([5.0, 4.0, 3.0, 3.5, 3.2, 3.1])
    monkeypatch.setattr(trainer, "evaluate", lambda *_, **__: next(losses, 3.3))
    run = train(eval_interval=1, always_save_checkpoint=False, keep_checkpoints=9)
    assert saved_steps(run) == [1, 2, 6]


def test_a_run_of_no_steps_saves_its_first_weights_once():
    train(max_iters=0)
    assert saved_steps(train(max_iters=0)) == [0]


def test_deterministic_holds_for_the_run_and_changes_nothing_on_a_cpu(monkeypatch):
    step, seen = trainer.train_step, set()

    def watched(*args):
        flags = torch.are_deterministic_algorithms_enabled(), torch._inductor.config.deterministic
        cublas = os.environ["CUBLAS_WORKSPACE_CONFIG"]
        seen.add((*flags, torch.backends.cuda.cudnn_sdp_enabled(), cublas))
        return step(*args)

    with monkeypatch.context() as patch:
        patch.setattr(trainer, "train_step", watched)
        train(deterministic=True, attn_mode="local")
    assert seen == {(True, True, False, ":4096:8")}
    assert not torch.are_deterministic_algorithms_enabled()
    assert_same_run("out", train("plain", attn_mode="local"))
