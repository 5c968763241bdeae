"""A result belongs to the code and the weights that made it."""

import json
import os
import pickle
import shutil
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import xsagpt
from tests import runs
from tests.runs import column, snapshot, train
from tests.sweeps import PAIR, comparisons, in_process, no_plots, run_sweep  # noqa: F401
from xsagpt import sample
from xsagpt.checks import fingerprint
from xsagpt.eval import similarity
from xsagpt.model import ATTENTION, GPT, Attention, GPTConfig
from xsagpt.runs import identity
from xsagpt.source import code
from xsagpt.system.console import UserError
from xsagpt.weights import export

CONFIG = {"n_layer": 6, "n_head": 2, "n_embd": 16, "block_size": 640, "attn_mode": "own"}


class Own(Attention):
    """A variant with a place for each kind of edit, which `edit` turns on."""

    edit = ""

    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.last = layer == 5
        self.gate = nn.Parameter(torch.zeros(()))
        self.scale = nn.Parameter(torch.full((), 3.0 if self.edit == "initial value" else 1.0))
        if self.edit == "frozen weight":
            self.scale.requires_grad_(False)

    def attend(self, q, k, v, inputs):
        gate = self.gate.sin() if self.edit == "gate" else self.gate.tanh()
        if self.edit == "backward pass":
            k = k.detach()
        if self.edit == "long backward pass" and k.size(2) > 512:
            k = k.detach()
        if self.edit == "clamp":
            q = q.clamp(-10, 10)
        y = self.softmax(q, k, v) * self.scale
        if self.edit == "long lengths":
            y = y * (torch.arange(y.size(2)) < 630)[:, None]
        if self.edit == "last layer" and self.last:
            y = y * 1.01
        if self.edit == "evaluation" and not self.training:
            y = y * 1.01
        return y * (1 + gate) if self.edit == "rearranged" else y + y * gate


def edited(edit):
    return type("Own", (Own,), {"edit": edit})


@pytest.mark.parametrize(
    "edit",
    [
        "gate",
        "initial value",
        "frozen weight",
        "backward pass",
        "long backward pass",
        "clamp",
        "long lengths",
        "last layer",
        "evaluation",
        "rearranged",
    ],
)
def test_an_edit_is_judged_by_what_it_computes(edit, monkeypatch):
    monkeypatch.setitem(ATTENTION, "own", Own)
    record = json.loads(json.dumps({"code": identity.identify(GPTConfig(**CONFIG))}))
    monkeypatch.setitem(ATTENTION, "own", edited(edit))
    expected = "current" if edit in ("rearranged", "initial value") else "stale"
    assert identity.examine(record, Path()).state == expected


def test_a_fingerprint_leaves_the_random_state_alone():
    before = torch.get_rng_state()
    fingerprint.take(GPT, GPTConfig(n_layer=1, n_head=2, n_embd=8, block_size=8, dropout=0.1))
    assert torch.get_rng_state().equal(before)


def test_an_idea_that_cannot_run_around_zero_has_a_fingerprint_all_the_same(monkeypatch):
    class Rooted(Attention):
        def __init__(self, config, layer):
            super().__init__(config, layer)
            self.squares = nn.Parameter(torch.full((config.head_size,), 9.0))

        def change_output(self, y, own, inputs):
            return y * self.squares.sqrt()

    monkeypatch.setitem(ATTENTION, "own", Rooted)
    trials = fingerprint.take(GPT, GPTConfig(**CONFIG | {"block_size": 8}))["trials"]
    assert (trials[0]["kind"], trials[0]["start"]) == ("disturbed", "rounded")


def test_a_fixed_variant_is_stale_and_retrained(in_process, monkeypatch, capsys):
    monkeypatch.setitem(ATTENTION, "xsa", Own)
    run_sweep(PAIR)
    baseline, old = snapshot("out/attn_mode=sa,seed=1337"), comparisons()[0]["loss"]
    monkeypatch.setitem(ATTENTION, "xsa", edited("backward pass"))
    (c,) = comparisons()
    assert "xsa is stale" in c["verdict"] and "loss" not in c
    capsys.readouterr()
    assert run_sweep(PAIR) == 0
    assert "attn_mode=xsa,seed=1337 is stale" in capsys.readouterr().out
    assert snapshot("out/attn_mode=sa,seed=1337") == baseline
    assert column("out/stale/1/attn_mode=xsa,seed=1337", "val_loss")[-1] == old
    assert comparisons()[0]["loss"] != old


def test_old_weights_are_not_used_with_new_code(monkeypatch, capsys):
    monkeypatch.setitem(ATTENTION, "xsa", Own)
    train("runs/sa"), train("runs/xsa", attn_mode="xsa", max_iters=3)
    Path("runs/xsa/code/model.py").write_text("raise SystemExit('a folder has had its code run')")
    monkeypatch.setitem(ATTENTION, "xsa", edited("gate"))
    before = snapshot("runs")
    for use in (
        lambda: xsagpt.load("runs/xsa"),
        lambda: xsagpt.load("runs/xsa/checkpoints/step-00000003"),
        lambda: sample.main(["runs/xsa"]),
        lambda: similarity.main(["runs/sa", "runs/xsa"]),
        lambda: export.main(["runs/xsa", "again"]),
        lambda: train("runs/xsa", attn_mode="xsa"),
        lambda: train("runs/xsa", attn_mode="xsa", eval_only=True),
        lambda: train("new", attn_mode="xsa", init_from="runs/xsa", eval_only=True),
    ):
        with pytest.raises(UserError, match="trained with other code.*XSAGPT_CODE"):
            use()
    assert snapshot("runs") == before

    monkeypatch.setenv("XSAGPT_CODE", "current")
    train("runs/xsa", attn_mode="xsa")
    assert "using today's, as asked" in capsys.readouterr().err
    monkeypatch.delenv("XSAGPT_CODE")
    xsagpt.load("runs/xsa")
    with pytest.raises(UserError, match="other code"):
        xsagpt.load("runs/xsa/checkpoints/step-00000003")
    os.rename("runs", "out")
    assert "changed in mid-run" in comparisons()[0]["verdict"]


def test_a_removed_field_costs_only_the_runs_that_it_changed():
    config = GPTConfig(n_layer=1, n_head=2, n_embd=8, block_size=8)
    for base, state in ((config.rope_base, "current"), (7.0, "stale")):
        then = identity.identify(GPTConfig(**asdict(config) | {"rope_base": base}))
        then["config"]["removed"], then["shared"] = then["config"].pop("rope_base"), {}
        assert identity.examine({"code": then}, Path()).state == state


def test_the_copy_is_one_folder_of_what_was_imported(monkeypatch):
    imported = code.RUNNING["model.py"]
    assert imported == (runs.ROOT / "model.py").read_bytes()
    run = train(attn_mode="conv", max_iters=1)
    assert not list(run.glob("*.py")) and len(list(run.glob("code/idea_conv_*.py"))) == 1
    monkeypatch.setitem(code.RUNNING, "model.py", imported + b"# as the next launch found it\n")
    train(attn_mode="conv", max_iters=2), train(attn_mode="conv", max_iters=3)
    copies = {path.parent.name: path.read_bytes() for path in run.rglob("model.py")}
    assert copies == {"code": imported, "from-step-1": code.RUNNING["model.py"]}


def test_a_finished_run_takes_no_other_recipe():
    before = snapshot(train(max_iters=1))
    with pytest.raises(UserError, match="finished, so the new grad_clip would have no effect"):
        train(max_iters=1, grad_clip=0.1)
    assert snapshot("out") == before


def test_a_run_cannot_change_where_it_began():
    train("a"), train("b", seed=1)
    train(init_from="a", max_iters=3)
    with pytest.raises(UserError, match="init_from is a there and b now"):
        train(init_from="b")
    with pytest.raises(UserError, match="init_from is scratch there and b now"):
        train("a", init_from="b")
    train(init_from=Path("a").absolute())
    assert json.loads(Path("out/config.json").read_text())["settings"]["init_from"] == "a"


def test_ids_of_another_alphabet_are_refused():
    for name, alphabet in (("first", "abc"), ("second", "abd")):
        Path(name).mkdir()
        Path(name, "meta.pkl").write_bytes(pickle.dumps({"itos": dict(enumerate(alphabet))}))
        for split, ids in (("train", [0, 1, 2]), ("val", [2, 1, 0])):
            np.uint16(ids * 300).tofile(f"{name}/{split}.bin")
    train("a", dataset="first", tokenizer=None, max_iters=1)
    with pytest.raises(UserError, match="characters 'abd'.*tokenizer of a is the characters 'abc'"):
        train(dataset="second", tokenizer=None, init_from="a")
    train(dataset="first", tokenizer=None, init_from="a", max_iters=1)


def test_sampling_says_which_step_and_takes_nanogpts_flags(capsys):
    settings = {"always_save_checkpoint": False, "eval_interval": 3, "seed": 10**20}
    train(**settings, max_iters=3)
    train(**settings, learning_rate=3)  # which spoils it
    capsys.readouterr()
    options = ["--max_new_tokens=5", f"--seed={10**20}"]
    sample.main(["--out_dir=out", *options])
    said = capsys.readouterr()
    assert "step 6. For the best, step 3, give out/checkpoints/step-00000003" in said.err
    sample.main(["out", *options])
    assert capsys.readouterr().out == said.out


@pytest.mark.slow
def test_editing_model_py_while_a_sweep_runs(tmp_path):
    ignored = shutil.ignore_patterns(".*", "out", "__pycache__", "tests", "docs")
    clone = shutil.copytree(runs.ROOT, tmp_path / "clone", ignore=ignored)
    env, source = os.environ | {"PYTHONPATH": str(clone)}, (clone / "model.py").read_text()
    edit = "\nclass Edited(Attention): ...\nATTENTION['xsa'] = Edited\n"
    command = [sys.executable, clone / "sweep.py", *runs.flags(), f"--grid={PAIR}", "--jobs=1"]
    with runs.background(command, env=env) as process:
        runs.wait_for(lambda: Path("out/sweep.json").exists())
        (clone / "model.py").write_text(source + edit)
        assert process.wait(200) == 0
    run = Path("out/attn_mode=xsa,seed=1337")
    assert (run / "code/model.py").read_text() == source
    runs.assert_same_run(run, train("alone", attn_mode="xsa"))

    score = [sys.executable, clone / "train.py", *runs.flags(out_dir=run, attn_mode="xsa")]
    score.append("--eval_only")
    assert f"XSAGPT_CODE={run} " in runs.execute(score, status=1, env=env)
    said = runs.execute(score, env=env | {"XSAGPT_CODE": f"{run}/model.py"})
    assert f"val_loss {column(run, 'val_loss')[-1]}" in said
