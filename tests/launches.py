"""Runs that crash or leave out a flag, and what their checkpoints hold."""

from pathlib import Path

import pytest

from tests import runs
from tests.runs import train
from xsagpt import train as trainer
from xsagpt.runs import checkpoint


def stored_tensors(run):
    return checkpoint.read_manifest(checkpoint.list_checkpoints(Path(run))[-1])["tensors"]


def crash_in_step(number, monkeypatch, **settings):
    step = trainer.train_step
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(trainer, "train_step", lambda *a: 1 / 0 if a[2] == number - 1 else step(*a))
        train(**settings)


def train_without(*left_out, **settings):
    given = [flag for flag in runs.flags(**settings) if flag[2:].split("=")[0] not in left_out]
    assert trainer.main(given) == 0
