"""What the second release wrote keeps opening. Never regenerate tests/stored: add to it."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
import torch

import xsagpt
from tests import runs
from tests.corpora import toy_data  # noqa: F401
from tests.released_variants import RELEASED
from tests.runs import column, snapshot, train
from tests.sweeps import comparisons, in_process, no_plots  # noqa: F401
from xsagpt import sweep
from xsagpt import train as trainer
from xsagpt.model import ATTENTION, GPT
from xsagpt.system.console import UserError
from xsagpt.translation import translate

STORED = runs.ROOT / "tests/stored"
CURVES = json.loads((STORED / "curves-2.json").read_text())
MUON_ROUNDING = 2e-3  # processors round bfloat16 matmuls differently
TUNED = [flag for flag in runs.flags(n_layer=1, n_embd=8, max_iters=3) if "_rate" not in flag]
TUNED += ["--tune={'learning_rate': [0.01, 0.03]}", "--tune_seeds=9", "--tune_extensions=0"]


def stored(name):
    """A copy in `out`, with the release's own code in each run."""
    folder = shutil.copytree(STORED / name, Path("out"))
    for record in folder.rglob("config.json"):
        zipfile.ZipFile(STORED / "code-2.zip").extractall(record.parent)
    return folder


def losses_of(name, **more):
    case = CURVES[name]
    assert trainer.main([*case["presets"], *runs.flags(**case["settings"], **more)]) == 0
    return column("out", "loss")


@pytest.mark.parametrize("name", CURVES)
def test_settings_and_variants_of_the_release_give_its_losses(name, monkeypatch):
    for mode, variant in RELEASED.items():
        monkeypatch.setitem(ATTENTION, mode, variant)
    # That release took shaw's table for a matrix, and trained on pairs that were also held out.
    monkeypatch.setattr(ATTENTION["shaw"], "optimizers", {"distance_keys": "muon"})
    todays = GPT.initial_std

    def initial_std(self, name, weight):
        return weight.size(1) ** -0.5 if "distance_keys" in name else todays(self, name, weight)

    monkeypatch.setattr(GPT, "initial_std", initial_std)
    if name == "translator":
        monkeypatch.setenv("XSAGPT_CACHE", "own_cache")
        monkeypatch.setattr("xsagpt.translation.pairs.Bitext.scored", (set(), set()))
    losses = losses_of(name, model_check=False)
    assert losses == pytest.approx(CURVES[name]["loss"], abs=MUON_ROUNDING)


@pytest.mark.parametrize(
    ("folder", "name"), [("modern-2", "forget+gate"), ("translator-2", "translator")]
)
def test_a_run_goes_on_as_it_would_have(folder, name):
    assert len(column(stored(folder), "loss")) == 3
    assert losses_of(name) == pytest.approx(CURVES[name]["loss"], abs=MUON_ROUNDING)


def test_a_translator_translates(capsys):
    translate.main([str(stored("translator-2")), "--text=one red dog"])
    assert capsys.readouterr().out.count("\n") == 1


def test_an_export_gives_the_recorded_loss_and_knows_an_edit(monkeypatch, capsys):
    with runs.corpus() as corpus:
        tokens = torch.tensor(corpus.validation(80).astype(int))
    loss = xsagpt.load(stored("export-2"))(tokens[:, :-1], tokens[:, 1:])[1]
    assert loss.item() == pytest.approx(column(STORED / "modern-2", "val_loss")[-1], abs=1e-5)
    assert "edit" not in capsys.readouterr().err
    halved = {"change_output": lambda self, y, own, inputs: y / 2}
    monkeypatch.setitem(ATTENTION, "gate", type("Halved", (ATTENTION["gate"],), halved))
    with pytest.raises(UserError, match="forget.gate has been edited"):
        xsagpt.load("out")


def test_a_tuned_sweep_is_kept_until_a_new_arm_needs_its_baseline(in_process):
    baseline = snapshot(stored("tuned-2") / "attn_mode=sa,seed=1")
    assert sweep.main([*TUNED, "--grid={'attn_mode': ['sa', 'gate'], 'seed': [1, 2, 3]}"]) == 0
    assert snapshot("out/attn_mode=sa,seed=1") == baseline and not list(Path("out").rglob("stale"))
    assert comparisons()[0]["difference"]["seeds"] == 3

    assert sweep.main([*TUNED, "--grid={'attn_mode': ['sa', 'xsa'], 'seed': [1]}"]) == 0
    assert [run.name for run in Path("out/stale/1").iterdir()] == ["attn_mode=sa,seed=1"]
    gate, _ = comparisons()
    assert "the training code is that of another release" in gate["verdict"]


def test_a_token_cache_is_read_and_not_written_again(own_cache):
    zipfile.ZipFile(STORED / "cache-2.zip").extractall("cache")
    before = {path: path.stat().st_ino for path in Path("cache").rglob("*.tokens")}
    batches = column(train(max_iters=3), "batch_hash")
    assert batches == column(STORED / "modern-2", "batch_hash")
    after = {path: path.stat().st_ino for path in Path("cache").rglob("*.tokens")}
    assert after.items() >= before.items() and len(after) < 1.5 * len(before)
