"""The benchmark of the time to a loss. No test here is timed."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import runs
from xsagpt import bench, train
from xsagpt.benchmark import learning
from xsagpt.benchmark.race import Result
from xsagpt.system.console import SettingError


@given(needed=st.floats(3, 3000), first=st.integers(2, 4000))
def test_the_steps_to_a_loss_are_found_from_above_or_below(needed, first):
    def run(steps):
        return {1: 99.0, steps: 9 - math.log(steps)}

    target = 9 - math.log(needed)
    curves = learning.bracket(run, target, first, 4500)
    assert learning.steps_to(target, learning.final_losses(curves)) == pytest.approx(needed)


def test_a_loss_that_is_not_reached_is_not_extrapolated():
    curves = learning.bracket(lambda steps: {steps: 5 + 1 / steps}, 5.0, 10, 40)
    assert [max(curve) for curve in curves] == [10, 15, 23, 35, 40]
    assert learning.steps_to(5.0, learning.final_losses(curves)) is None


def test_the_standings_keep_steps_and_seconds_apart_and_hide_no_seed():
    def entrant(lead):
        return SimpleNamespace(run=lambda steps, seed: {steps: 9 - math.log(steps * lead(seed))})

    entrants = {
        "theirs": entrant(lambda seed: 1),
        "ours": entrant(lambda seed: 1 + seed),
        "lucky": entrant(lambda seed: seed / 1.1),
    }
    heats = [learning.heat(entrants, seed, 100, 600) for seed in (1, 2, 4)]
    timed = {"theirs": Result([2.0, 4.0]), "ours": Result([1.0, 2.0]), "lucky": Result([1.0, 2.0])}
    *_, ours, lucky = learning.standings(heats, timed).splitlines()
    assert [cell.strip() for cell in ours.split("|")[1:-1]] == [
        *("ours", "300, 200, 120", "3.000 (2.00-5.00)", "0.500 (0.50-0.50)"),
        *("300.0", "6.000 (4.00-10.00)"),
    ]
    assert "not reached, 330, 165" in lucky and lucky.count("(") == 1


@pytest.mark.parametrize("flag", ["--target=nanochat", "--seeds=1,1"])
def test_a_race_that_cannot_be_run_is_refused(flag):
    with pytest.raises(SettingError, match=flag[2:6]):
        bench.main(["--suite=loss", flag])


@pytest.mark.slow
def test_the_suite_trains_as_train_py_does(monkeypatch):
    def race(setups, *_):
        for setup in setups.values():
            setup()()
        return {name: Result([i + 1.0]) for i, name in enumerate(setups)}

    monkeypatch.setattr(bench, "race", race)
    flags = [flag for flag in runs.flags(max_iters=40) if "lr_decay_iters" not in flag]
    race_flags = ["--suite=loss", "--first_steps=26", "--seeds=5,6"]
    bench.main([*flags, *race_flags, "--json=b.json", "--loss_plot=b.png"])
    other, found = json.loads(Path("b.json").read_text())["loss"]["seeds"]
    train.main([*flags, "--seed=6", "--out_dir=plain"])
    assert found["target"] == runs.column("plain", "val_loss")[-1] != other["target"]
    modern = found["runs"]["base/modern.py"]
    finals = {int(n): loss for curve in modern for n, loss in curve.items()}
    short, long = sorted(map(int, (next(iter(curve)) for curve in modern[-2:])))
    assert finals[short] > found["target"] >= finals[long]
    assert short < found["steps"]["base/modern.py"] <= long
    assert Path("b.png").stat().st_size > 10_000


@pytest.mark.parametrize("size", ["sa_124m", "xsa_1p4b", "diff_2p7b", "cpu_small", "demo"])
@pytest.mark.parametrize("recipe", ["base/modern.py", "base/fast.py"])
def test_the_recipe_lies_over_any_size(size, recipe, capsys):
    assert train.main([size, recipe, "--dry_run=True", "--n_layer=2"]) == 0
    assert "estimated memory" in capsys.readouterr().out
