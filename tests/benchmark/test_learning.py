"""The benchmark of the time to a loss. No test here is timed."""

import json
import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import runs
from xsagpt import bench, train
from xsagpt.benchmark import learning
from xsagpt.benchmark.race import Result


@given(needed=st.floats(3, 3000), first=st.integers(2, 4000))
def test_the_steps_to_a_loss_are_found_from_above_or_below(needed, first):
    def run(steps):
        return {1: 99.0, steps: 9 - math.log(steps)}

    target = 9 - math.log(needed)
    curves = learning.bracket(run, target, first, 4500)
    assert learning.steps_to(target, learning.final_losses(curves)) == pytest.approx(needed)


def test_a_loss_that_is_not_reached_is_not_extrapolated():
    curves = learning.bracket(lambda steps: {steps: 5 + 1 / steps}, 5.0, 10, 40)
    assert [max(curve) for curve in curves] == [10, 15, 23, 35]
    assert learning.steps_to(5.0, learning.final_losses(curves)) is None


@pytest.mark.slow
def test_the_suite_trains_as_train_py_does(monkeypatch):
    def race(setups, *_):
        for setup in setups.values():
            setup()()
        return {name: Result([i + 1.0]) for i, name in enumerate(setups)}

    monkeypatch.setattr(bench, "race", race)
    flags = [flag for flag in runs.flags(max_iters=40) if "lr_decay_iters" not in flag]
    bench.main([*flags, "--suite=loss", "--first_steps=26", "--json=b.json", "--loss_plot=b.png"])
    found = json.loads(Path("b.json").read_text())["loss"]
    train.main([*flags, "--out_dir=plain"])
    assert found["target"] == runs.column("plain", "val_loss")[-1]
    modern = found["contenders"]["base/modern.py"]
    finals = {int(n): loss for curve in modern["runs"] for n, loss in curve.items()}
    short, long = sorted(map(int, (next(iter(curve)) for curve in modern["runs"][-2:])))
    assert finals[short] > found["target"] >= finals[long]
    assert 2 * short < modern["seconds_to_target"] <= 2 * long
    assert Path("b.png").stat().st_size > 10_000


@pytest.mark.parametrize("size", ["sa_124m", "xsa_1p4b", "diff_2p7b", "cpu_small", "demo"])
def test_the_recipe_lies_over_any_size(size, capsys):
    assert train.main([size, "base/modern.py", "--dry_run=True", "--n_layer=2"]) == 0
    assert "estimated memory" in capsys.readouterr().out
