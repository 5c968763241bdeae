"""Each arm at its own best values."""

import json
import math
from contextlib import ExitStack
from pathlib import Path

import pytest
from filelock import FileLock

from tests import runs
from tests.sweeps import (  # noqa: F401
    DRAW,
    PAIR,
    SMALL,
    bowl,
    comparisons,
    in_process,
    judge,
    no_plots,
    run_sweep,
    simulate,
)
from xsagpt import sweep
from xsagpt.study import figures, launch
from xsagpt.system.console import SettingError, UserError
from xsagpt.system.files import digest

pytestmark = pytest.mark.usefixtures("in_process")


RATES = {"learning_rate": [0.01, 0.02, 0.04]}


TUNE = {"tune": RATES, "tune_seeds": [1000001]}  # one seed, to halve the runs


@pytest.mark.slow
def test_each_arm_is_judged_at_its_own_best(simulate, monkeypatch):
    trained, grid = simulate(bowl), PAIR | {"seed": [1, 2]}
    assert run_sweep(grid, **TUNE, **SMALL) == 0
    trials = [folder.name for folder in trained if folder.parent.name == "tune"]
    rates = (0.01, 0.02, 0.04, 0.08, 0.16)
    assert trials == [
        f"attn_mode={m},learning_rate={r},seed=1000001" for r in rates for m in ("sa", "xsa")
    ]
    monkeypatch.setattr(figures, "draw", DRAW)
    (c,) = comparisons()
    assert c["tuned"] == {"arm": {"learning_rate": 0.08}, "baseline": {"learning_rate": 0.02}}
    assert (c["verdict"], c["notes"], list(c["by_seed"])) == ("better", [], ["1", "2"])
    assert "xsa is better than sa: its validation loss differs by -0.09" in c["sentence"]
    assert b"Type3" not in Path("out/tuning.pdf").read_bytes()

    trained.clear()
    assert run_sweep(grid, **TUNE, **SMALL) == 0 and not trained
    assert run_sweep(grid, **TUNE, tune_extensions=0, **SMALL) == 0
    assert [folder.name for folder in trained] == [f"attn_mode=xsa,seed={n}" for n in (1, 2)]
    assert runs.column("out/stale/1/attn_mode=xsa,seed=1", "val_loss")[-1] == 2.901
    monkeypatch.setattr(figures, "draw", lambda *_: [])
    assert "xsa is best at learning_rate=0.04, the highest tried" in comparisons()[0]["notes"][0]
    with pytest.raises(UserError, match="tunes learning_rate, and this one tunes nothing"):
        run_sweep(PAIR | {"seed": [3]}, **SMALL)
    with pytest.raises(UserError, match="beta2 is 0.95 there"):
        run_sweep(grid, **TUNE, beta2=0.9, **SMALL)


def test_a_trial_that_crashes_has_not_lost(simulate, capsys):
    def loss(s):
        if s.learning_rate == 0.04:
            raise UserError("out of memory")
        return bowl(s)

    trained = simulate(loss)
    assert run_sweep({"attn_mode": ["sa"]}, **TUNE, **SMALL) == 1
    assert all(folder.parent.name == "tune" for folder in trained)
    assert "learning_rate=0.04,seed=1000001 is not finished: out of" in capsys.readouterr().out
    simulate(lambda s: math.inf if s.attn_mode == "xsa" else bowl(s))
    assert run_sweep(PAIR, **TUNE, tune_extensions=0, **SMALL) == 1
    assert "xsa diverged" in comparisons()[0]["verdict"]


def test_tasks_of_an_array_share_the_trials(simulate, monkeypatch):
    trained, taken = simulate(bowl), "attn_mode=sa,learning_rate=0.01,seed=1000001"
    grid = {"attn_mode": ["sa", "gate"]}
    with ExitStack() as another_task:
        another_task.enter_context(FileLock(Path("out/tune/.claims", digest(taken))))
        monkeypatch.setattr(launch, "pause", another_task.close)  # it dies while this one waits
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "1")
        assert run_sweep(grid, **TUNE, **SMALL) == 0
    assert [folder.name for folder in trained[5:]] == [taken, "attn_mode=gate,seed=1337"]
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "0")
    assert run_sweep(grid, **TUNE, **SMALL) == 0
    assert [folder.name for folder in trained[7:]] == ["attn_mode=sa,seed=1337"]


@pytest.mark.slow
def test_a_tuned_sweep_is_stopped_and_continued_under_torchrun():
    settings = (
        runs.TINY
        | SMALL
        | {"tokens_per_step": 64, "max_iters": 3, "tune_extensions": 1, "tune_seeds": [7]}
    )
    settings |= {"tune": {"weight_decay": [0.1, 0.2]}, "grid": {"attn_mode": ["xsa"]}}
    Path("base.py").write_text("".join(f"{k} = {v!r}\n" for k, v in settings.items()))
    Path("out").mkdir(), Path("out/STOP").touch()
    assert sweep.main(["base.py"]) > 128
    assert "1 of 1 cell(s) are finished" in runs.execute([*runs.command("sweep.py", 2), "base.py"])
    trials = {
        json.loads((run / "config.json").read_text())["settings"]["weight_decay"]: runs.column(
            run, "val_loss"
        )[-1]
        for run in Path("out/tune").glob("attn*")
    }
    record = json.loads(Path("out/attn_mode=xsa,seed=1337/config.json").read_text())
    assert len(trials) == 3 and record["processes"] == 2
    assert record["settings"]["weight_decay"] == min(trials, key=trials.get)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tune": {"learning_rat": [1, 2]}}, "mean learning_rate"),
        ({"tune": {"optimizer": ["adamw", "muon"]}}, "Make each value an arm"),
        ({"tune": {"learning_rate": 0.1}}, "two values or more"),
        ({"tune": {"beta2": [0.9, 1.0]}}, "must be below 1"),
        ({"tune": {"block_size": [8, 16]}}, "different validation tokens"),
        ({"tune": {"n_sink": [1, 2]}}, "cannot also be in the grid"),
        ({"tune": RATES, "tune_seeds": [1337]}, "both choose the best values and judge"),
    ],
)
def test_bad_tuning_is_refused_before_any_trial(settings, message):
    with pytest.raises(SettingError, match=message):
        run_sweep(PAIR | {"n_sink": [0]}, **settings)
    assert not Path("out").exists()
