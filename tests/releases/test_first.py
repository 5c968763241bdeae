"""Files in released formats keep opening. Never regenerate tests/stored: add to it."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

import xsagpt
from tests import runs
from tests.released_variants import RELEASED
from tests.runs import column, train
from tests.sweeps import in_process, no_plots  # noqa: F401
from xsagpt import sweep
from xsagpt.checks import fingerprint
from xsagpt.configurator import Settings
from xsagpt.eval import report
from xsagpt.model import ATTENTION, GPT, GPTConfig
from xsagpt.runs import upgrade
from xsagpt.system.console import UserError
from xsagpt.system.files import file_digest
from xsagpt.weights import backfill

STORED = runs.ROOT / "tests/stored"
SETTINGS = {"n_layer": 1, "n_embd": 8, "attn_mode": "diff", "n_sink": 1}
CURVES = json.loads((STORED / "curves-1.json").read_text())
del CURVES["old_windowed"], CURVES["old_forward"]  # they used names that the docs do not show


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


def test_a_format_1_sweep_takes_another_seed_and_is_reported(in_process):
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


def test_the_releases_fingerprints_still_hold():
    """They also pin how fingerprints are taken: every run's own would go stale with these."""
    table = upgrade.released()
    small = [entry for entry in table["variants"] if "n_layer" not in entry["settings"]]
    for entry in (*small, *table["options"].values()):
        trials = [trial | {"start": "0.3.0"} for trial in upgrade.trials_of(entry)]
        assert {"disturbed", "extreme"} <= {trial["kind"] for trial in trials}
        stored = {"shapes": None, "trials": trials}
        assert fingerprint.difference(stored, GPTConfig()) is None, entry["settings"]


def test_a_released_run_of_an_edited_variant_is_stale(monkeypatch):
    shutil.copytree(STORED / "sweep-1", "out")
    monkeypatch.setitem(ATTENTION, "xsa", RELEASED["old_after_xsa"])
    xsagpt.load("out/attn_mode=sa,seed=1")
    with pytest.raises(UserError, match="xsa has been edited"):
        xsagpt.load("out/attn_mode=xsa,seed=1")
    report.main(["out"])
    assert "xsa is stale" in Path("out/report.md").read_text()


def test_a_released_runs_own_code_is_run_only_on_request(capsys):
    run = shutil.copytree(STORED / "sweep-1/attn_mode=xsa,seed=1", Path("out"))
    (run / "model.py").write_text(
        "open('ran', 'w').close()\n"
        "from xsagpt.model import ATTENTION, GPT, GPTConfig\n"
        "class Mine(ATTENTION['sa']): ...\n"
        "ATTENTION = {'xsa': Mine}\n"
    )
    record = json.loads((run / "config.json").read_text())
    record["model_digest"] = file_digest(run / "model.py")
    record["settings"] = asdict(Settings()) | record["settings"]  # for the GPTConfig it borrows
    (run / "config.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match="has no fingerprint.*xsagpt fingerprint out"):
        xsagpt.load(run)
    assert not Path("ran").exists()
    backfill.main(["out"])  # the borrowed GPT builds today's xsa, so they compute the same
    assert Path("ran").exists() and "computes what it was trained with" in capsys.readouterr().out
    xsagpt.load(run)


def test_a_released_sweep_without_checkpoints_or_spaces_is_left_alone():
    cell = shutil.copytree(
        STORED / "sweep-1/attn_mode=sa,seed=1", Path("out/wandb_project=mytext,seed=1")
    )
    shutil.rmtree(cell / "checkpoints")
    record = json.loads((cell / "config.json").read_text())
    record["settings"]["wandb_project"] = "my text"
    (cell / "config.json").write_text(json.dumps(record))
    before = runs.snapshot(cell)
    flags = runs.flags(n_layer=1, n_embd=8, max_iters=3, seed=1)
    assert sweep.main([*flags, "--grid={'wandb_project': ['my text']}"]) == 0
    assert runs.snapshot(cell) == before and len(list(Path("out").glob("wandb*"))) == 1


def test_a_variant_that_sees_the_future_gets_no_verdict(in_process, monkeypatch):
    class Leaky(ATTENTION["sa"]):
        def attend(self, q, k, v, inputs):
            return self.softmax(q, k, v) + v.mean(2, keepdim=True)

    monkeypatch.setitem(ATTENTION, "leaky", Leaky)
    shutil.copytree(STORED / "sweep-1", "out")
    for path in Path("out").glob("attn_mode=xsa*/config.json"):  # as if the release had trained it
        path.write_text(path.read_text().replace('"xsa"', '"leaky"'))
        config = GPTConfig(n_layer=1, n_head=2, n_embd=8, block_size=16, attn_mode="leaky")
        taken = {"config": asdict(config), "fingerprint": fingerprint.take(GPT, config)}
        path.with_name("code.json").write_text(json.dumps(taken))
    report.main(["out"])
    assert "xsa fails the model check" in Path("out/report.md").read_text()
    assert sweep.main([*runs.flags(out_dir="new"), "--grid={'attn_mode': ['sa', 'leaky']}"]) == 1
    assert [path.name for path in Path("new").glob("*leaky*/*")] == ["failure.json"]
