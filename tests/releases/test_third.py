"""What 0.3.0 wrote keeps opening. Never regenerate tests/stored: add to it."""

import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

import pytest
import torch

import xsagpt
from tests import runs
from tests.runs import column, snapshot
from xsagpt import train as trainer
from xsagpt.checks import fingerprint
from xsagpt.model import ATTENTION, GPT, GPTConfig
from xsagpt.runs import identity
from xsagpt.runs.record import read_config
from xsagpt.system.console import UserError

STORED = runs.ROOT / "tests/stored"
CURVES = json.loads((STORED / "curves-3.json").read_text())
MUON_ROUNDING = 2e-3  # processors round bfloat16 matmuls differently


def unpack(name):
    with tarfile.open(STORED / f"{name}-3.tar.xz") as archive:
        archive.extractall(filter="data")


def flags(name, **more):
    return [*CURVES[name]["presets"], *runs.flags(**CURVES[name]["settings"], **more)]


@pytest.mark.parametrize("name", ["shifted", "shaw"])
def test_a_run_goes_on_as_it_would_have(name):
    unpack("runs")
    before = column(shutil.move(f"{name}-3", "out"), "loss")
    assert trainer.main(flags(name)) == 0
    assert len(before) == 4 and column("out", "loss")[:4] == before
    assert column("out", "batch_hash") == CURVES[name]["batch_hash"]
    assert column("out", "loss") == pytest.approx(CURVES[name]["loss"], abs=MUON_ROUNDING)
    assert column("out", "val_loss")[-1] == pytest.approx(
        CURVES[name]["val_loss"], abs=MUON_ROUNDING
    )


def test_runs_and_an_export_are_read_and_not_rewritten():
    unpack("runs")
    before = [snapshot(name) for name in ("shifted-3", "shaw-3", "export-3")]
    tokens = torch.tensor([CURVES["export"]["tokens"]])
    loss = xsagpt.load("export-3")(tokens[:, :-1], tokens[:, 1:])[1]
    assert loss.item() == pytest.approx(CURVES["export"]["loss"], abs=1e-4)
    for name in ("shifted", "shaw"):  # each was stopped before its fifth batch
        batch = torch.tensor(runs.stream(5)[-1].tokens.astype(int))
        loss = xsagpt.load(f"{name}-3")(batch[:, :-1], batch[:, 1:])[1]
        assert loss.item() == pytest.approx(CURVES[name]["loss"][4], abs=MUON_ROUNDING)
    assert [snapshot(name) for name in ("shifted-3", "shaw-3", "export-3")] == before


def test_the_runs_of_a_verdict_are_not_stale():
    unpack("verdict")
    folders = [path.parent for path in Path("out").rglob("finished.json")]
    states = {identity.examine_result(read_config(run), run).state for run in folders}
    assert len(folders) > 10 and states == {"current"}


def test_a_weight_that_is_now_drawn_otherwise_leaves_its_fingerprint_alone(monkeypatch):
    class Dynamic(ATTENTION["sa"]):
        """0.3.0 took this weight for a c_proj, and began it at 0."""

        def __init__(self, config, layer):
            super().__init__(config, layer)
            self.dynamic_proj = torch.nn.Linear(config.n_embd, config.n_embd, bias=False)

        def change_qkv(self, q, k, v, inputs):
            return q, k, v * self.dynamic_proj(inputs.x).view_as(v)

    monkeypatch.setitem(ATTENTION, "own", Dynamic)
    config = GPTConfig(n_layer=2, n_head=2, n_embd=8, vocab_size=9, init="fan_in", attn_mode="own")
    trial = {"kind": "disturbed", "start": "0.3.0", "sizes": {}, "length": 8, "dtype": "float64"}
    as_released = [1.298482291, 0.860147432, 0.49616713, 3.605677242, 3.146001301, -0.111081483]
    assert fingerprint.run_trial(GPT, config, trial) == pytest.approx(as_released, abs=1e-6)


def test_an_edit_to_its_idea_is_still_seen():
    unpack("runs")
    run, source = Path("shifted-3"), Path("tilt.py").read_text()
    assert identity.examine_result(read_config(run), run).state == "current"
    Path("tilt.py").write_text(source + "    init_std = {}\n")  # which changes no trained weight
    ATTENTION.forget_edited()
    assert identity.examine(read_config(run), run).state == "current"
    assert identity.examine_result(read_config(run), run).state == "stale"
    Path("tilt.py").write_text(source.replace("v + mixed", "v - mixed"))
    ATTENTION.forget_edited()
    with pytest.raises(UserError, match="XSAGPT_CODE=shifted-3 brings back its ideas' files"):
        xsagpt.load(run)


@pytest.mark.slow
def test_its_own_copy_of_an_idea_runs_over_todays_network():
    unpack("runs")
    Path("tilt.py").unlink()
    shutil.move("shifted-3", "out")
    command = [sys.executable, "-m", "xsagpt", "train", *flags("shifted")]
    runs.execute(command, env=os.environ | {"XSAGPT_CODE": "out/model.py"})
    assert column("out", "loss") == pytest.approx(CURVES["shifted"]["loss"], abs=MUON_ROUNDING)
    score = f"import torch, xsagpt; t = torch.tensor([{CURVES['export']['tokens']}])\n"
    score += "print(xsagpt.load('export-3')(t[:, :-1], t[:, 1:])[1].item())"
    said = runs.execute([sys.executable, "-c", score], env=os.environ | {"XSAGPT_CODE": "export-3"})
    assert float(said.split()[-1]) == pytest.approx(CURVES["export"]["loss"], abs=1e-4)
