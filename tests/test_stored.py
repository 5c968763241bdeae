"""Files in released formats keep opening. Never regenerate tests/stored: add to it."""

import shutil

import pytest
import torch

import xsagpt
from tests import runs
from tests.runs import column, train

STORED = runs.ROOT / "tests/stored"
SETTINGS = {"n_layer": 1, "n_embd": 8, "attn_mode": "diff", "n_sink": 1}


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
