"""Choosing a device, and the commands that try a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from scripts import gpu_check
from tests import runs
from xsagpt.system import device as devices


def test_the_rehearsal_says_at_once_what_it_lacks():
    command = [sys.executable, runs.ROOT / "tests/rehearsal/needs.py"]
    done = subprocess.run(command, env={"PATH": ""}, capture_output=True, text=True)
    lacking = "gcc" if sys.platform == "linux" else "Linux"
    assert done.returncode == 1 and f"the rehearsal needs {lacking}" in done.stderr


def test_a_mac_takes_its_gpu_only_when_asked(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    assert [devices.choose_device(name).type for name in ("auto", "mps")] == ["cpu", "mps"]
    assert not devices.can_compile(torch.device("mps"))


def test_gpu_check_takes_every_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    command = gpu_check.commands(gpu_check.Options(), Path(), "run")["1p4b"]
    assert "--nproc_per_node=8" in command


def test_gpu_check_does_not_pass_without_a_gpu():
    command = [sys.executable, runs.ROOT / "scripts/gpu_check.py"]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=hidden, capture_output=True, text=True)
    assert done.returncode == 1 and "device=cuda is not available" in done.stderr


def test_one_thread_gives_the_others_back_even_after_an_error():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with pytest.raises(KeyError), devices.one_thread():
            inside = torch.get_num_threads()
            raise KeyError
        assert (inside, torch.get_num_threads()) == (1, 3)
    finally:
        torch.set_num_threads(before)
