"""One process: the step, and the run's folder."""

import json
import math
import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests import reference, runs
from tests.launches import stored_tensors
from tests.runs import assert_same_run, column, rows, saved_steps, snapshot, train
from xsagpt import model as network
from xsagpt import train as trainer
from xsagpt.configurator import Settings
from xsagpt.model import GPT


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


def test_muon_takes_the_blocks_matrices():
    names = stored_tensors(train(optimizer="muon"))
    assert sum(name.endswith("momentum_buffer") for name in names) == 8
    assert "optimizer/transformer.wte.weight/exp_avg" in names
    assert column("out", "loss")[1:] != column(train("adamw"), "loss")[1:]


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
