"""Files in released formats keep opening. Never regenerate tests/stored: add to it."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import xsagpt
from tests import runs
from tests.released_variants import RELEASED
from tests.runs import column, train
from xsagpt import sweep
from xsagpt.eval import report
from xsagpt.model import ATTENTION

STORED = runs.ROOT / "tests/stored"
SETTINGS = {"n_layer": 1, "n_embd": 8, "attn_mode": "diff", "n_sink": 1}
CURVES = json.loads((STORED / "curves-1.json").read_text())


def test_a_format_1_run_goes_on_as_if_never_stopped():
    shutil.copytree(STORED / "run-1", "out")
    assert len(column("out", "loss")) == 3
    train(**SETTINGS), train("fresh", **SETTINGS)
    assert column("out", "batch_hash") == column("fresh", "batch_hash")
    assert column("out", "loss") == pytest.approx(column("fresh", "loss"), abs=1e-4)


def test_a_format_1_export_and_checkpoint_give_the_recorded_loss():
    with runs.corpus() as corpus:
        tokens = torch.tensor(corpus.validation(80).astype(int))
    for name in ("run-1", "export-1"):
        loss = xsagpt.load(STORED / name)(tokens[:, :-1], tokens[:, 1:])[1]
        assert loss.item() == pytest.approx(column(STORED / "run-1", "val_loss")[-1], abs=1e-5)


@pytest.mark.parametrize("name", CURVES)
def test_settings_and_variants_of_the_release_give_its_losses(name, monkeypatch):
    for mode, variant in RELEASED.items():
        monkeypatch.setitem(ATTENTION, mode, variant)
    losses = column(train(**CURVES[name]["settings"]), "loss")
    tolerance = 2e-3 if name == "muon" else 2e-5  # processors round bfloat16 matmuls differently
    assert losses == pytest.approx(CURVES[name]["loss"], abs=tolerance)


def test_a_format_1_muon_run_goes_on_as_it_would_have():
    shutil.copytree(STORED / "muon-1", "out")
    losses = column(train(**CURVES["muon"]["settings"]), "loss")
    assert losses == pytest.approx(CURVES["muon"]["loss"], abs=2e-3)


def test_a_format_1_sweep_takes_another_seed_and_is_reported():
    shutil.copytree(STORED / "sweep-1", "out")
    before = runs.snapshot("out/attn_mode=xsa,seed=1")
    grid = {"attn_mode": ["sa", "xsa"], "seed": [1, 2, 3]}
    assert sweep.main([*runs.flags(n_layer=1, n_embd=8, max_iters=3), f"--grid={grid}"]) == 0
    assert runs.snapshot("out/attn_mode=xsa,seed=1") == before
    report.main(["out"])
    (comparison,) = json.loads(Path("out/report.json").read_text())["comparisons"]
    stored = [column(STORED / f"sweep-1/attn_mode={m},seed=1", "val_loss") for m in ("xsa", "sa")]
    assert comparison["by_seed"]["1"] == [curve[-1] for curve in stored]
    assert comparison["difference"]["seeds"] == 3
