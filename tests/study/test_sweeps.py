"""Grids, and training their cells."""

import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.stats import ttest_rel

from tests import runs
from tests.runs import snapshot, train
from tests.sweeps import PAIR, comparisons, in_process, no_plots, run_sweep  # noqa: F401
from xsagpt import sweep
from xsagpt.eval import similarity
from xsagpt.settings.arguments import PRESETS
from xsagpt.study import worker
from xsagpt.study.grid import expand, folder_name
from xsagpt.study.stop_file import StopFile
from xsagpt.system.console import SettingError, UserError


@pytest.mark.slow
def test_a_sweep_is_interrupted_and_continued_and_survives_bad_cells():
    arms = {
        "a": {},
        "b": {"max_iters": 300},
        "wild": {"learning_rate": 1e30},
        "c": {"text_column": "no"},
    }
    Path("base.py").write_text("".join(f"{k} = {v!r}\n" for k, v in runs.TINY.items()))
    command = [*runs.command("sweep.py"), "base.py", f"--grid={ {'arm': arms} }", "--jobs=2"]
    with runs.background(command) as process:
        runs.wait_for(lambda: runs.rows("out/arm=b,seed=1337"))
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 128 + signal.SIGTERM
    assert 0 < runs.saved_steps("out/arm=b,seed=1337")[-1] < 300
    said = runs.execute(command, status=1)
    assert "2 of 4 cell(s) are finished" in said
    assert "arm=wild,seed=1337: diverged" in said
    assert "arm=c,seed=1337: failed (" in said
    runs.assert_same_run("out/arm=b,seed=1337", train("alone", max_iters=300))


@pytest.mark.slow
def test_adding_seeds_and_reporting(in_process, capsys):
    assert run_sweep(PAIR | {"n_sink": [0, 1], "seed": [1]}, eval_interval=2) == 0
    assert comparisons()[0]["difference"]["half_width"] is None
    before = snapshot("out/attn_mode=sa,n_sink=0,seed=1")
    assert run_sweep({"seed": [1, 2, 3], "n_sink": [0, 1]} | PAIR, eval_interval=2) == 0
    assert snapshot("out/attn_mode=sa,n_sink=0,seed=1") == before
    similarity.main([f"out/attn_mode={mode},n_sink=1,seed=2" for mode in ("sa", "xsa")])
    capsys.readouterr()
    _, c = comparisons()
    sa, xsa = (
        [runs.column(f"out/attn_mode={mode},n_sink=1,seed={n}", "val_loss")[-1] for n in (1, 2, 3)]
        for mode in ("sa", "xsa")
    )
    low, high = ttest_rel(xsa, sa).confidence_interval()
    assert c["difference"]["mean"] == pytest.approx((low + high) / 2)
    assert c["difference"]["half_width"] == pytest.approx((high - low) / 2)
    assert (c["condition"], c["notes"]) == ({"n_sink": "1"}, [])
    assert (c["tokens_to_baseline"] is None) == (c["loss"] > c["baseline_loss"])
    assert c["measured"]["cos_out_v"]["mean"] == pytest.approx(
        -c["measured"]["cos_y_v"]["baseline"], abs=1e-5
    )
    assert c["sentence"] in capsys.readouterr().out
    with pytest.raises(UserError, match="learning_rate is 0.01 there and 0.02 now"):
        run_sweep(PAIR | {"n_sink": [0, 1], "seed": [1]}, learning_rate=0.02)


@given(st.lists(st.text("a é/%,=", min_size=1, max_size=200), min_size=2, max_size=4, unique=True))
@example(["my text", "mytext"])
@example(["x" * 400 + "1", "x" * 400 + "2"])
def test_every_value_gets_a_folder_of_its_own(values):
    cells = expand({"wandb_project": values}, [], {})
    assert [cell.labels["wandb_project"] for cell in cells] == values
    assert len({cell.folder for cell in cells}) == len(values)
    assert all(c.folder.parent.name == "out" and len(c.folder.name) <= 255 for c in cells)
    assert folder_name({"attn_mode": "xsa+gate", "seed": "1"}) == "attn_mode=xsa+gate,seed=1"


def test_a_batch_size_that_is_asked_for_is_used():
    preset = ("", {"batch_size": 4, "larger_batch_size": 8})
    cells = expand({"arm": {"a": {}, "b": {"batch_size": 2}}}, [preset], {})
    assert [cell.settings.larger_batch_size for cell in cells] == [8, None]


def test_a_grid_in_json(capsys):
    assert (
        sweep.main([*runs.flags(), "--dry_run", '--grid={"bias": [true], "min_lr": [null]}']) == 0
    )
    assert "bias=True,min_lr=None,seed=1337" in capsys.readouterr().out


def test_one_stop_file_stops_every_job(monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "7")
    root = Path()
    first, second = StopFile(root), StopFile(root)
    monkeypatch.delenv("SLURM_ARRAY_JOB_ID")
    by_hand = StopFile(root)
    assert not (first.seen() or second.seen() or by_hand.seen())
    Path("STOP").touch()
    assert first.seen() and second.seen() and by_hand.seen()
    assert not StopFile(root).seen()  # the same command goes on
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "7")
    assert StopFile(root).seen()  # a task that was still queued


@pytest.mark.slow
def test_a_cell_does_not_outlive_a_sweep_that_is_killed_as_it_starts():
    command = [
        *runs.command("sweep.py"),
        *runs.flags(max_iters=10**6),
        f"--grid={PAIR}",
        "--jobs=1",
    ]
    with runs.background(command) as process:
        runs.wait_for(lambda: any(worker.__name__ in p.cmdline() for p in runs.family(process)))
        family = runs.family(process)
        process.kill()
        try:
            runs.wait_for(lambda: runs.gone(family))
        finally:
            runs.signal_all(family, 9)


def test_a_slurm_array_task_trains_one_cell(in_process, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "1")
    assert run_sweep(PAIR) == 0
    assert [path.name for path in Path("out").glob("attn*")] == ["attn_mode=xsa,seed=1337"]
    assert comparisons()[0]["verdict"] == "no verdict: there is no finished pair"


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"attn_mod": ["sa"]}, "mean attn_mode"),
        ({"seed": 3}, "needs a list"),
        ({"learning_rate": [1e-3, "0.001"]}, "twice"),
        ({"attn_mode": ["sa", "diff"], "n_head": [1]}, "cell attn_mode=diff.*odd"),
        ("[1]", "not a dictionary"),
    ],
)
def test_a_bad_grid_is_refused_before_any_cell(grid, message):
    with pytest.raises(SettingError, match=message):
        run_sweep(grid)
    assert not Path("out").exists()


STUDIES = {path.stem for path in PRESETS.glob("study/*_*.py")} - {"verdict_shifted", "verdict_size"}


@pytest.mark.parametrize("study", sorted(STUDIES))
def test_the_shipped_studies_list_their_cells(study, capsys):
    assert sweep.main([f"config/study/{study}.py", "--dry_run", "--n_layer=4"]) == 0
    assert re.search(r"\| 1 +\| \w+=.*,seed=\d.*\| new", capsys.readouterr().out)


@pytest.mark.slow
def test_the_variant_in_the_docs_needs_one_file(tmp_path):
    """In a copy of the project it is trained, cached, probed and exported."""
    ignored = shutil.ignore_patterns(".*", "out", "__pycache__", "*.bin")
    clone = shutil.copytree(runs.ROOT, tmp_path / "clone", ignore=ignored)
    blocks = (clone / "docs/new-variant.md").read_text().split("```")
    (idea,) = (block for block in blocks if "class Alibi(" in block)
    (clone / "ideas/alibi.py").write_text(idea.removeprefix("python\n"))
    tests = ["tests"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    said = runs.execute(
        [sys.executable, "-m", "pytest", "-v", "-k", "alibi", *tests], cwd=clone, env=env
    )
    for name in ("cached_equals_uncached", "every_measurement", "an_export_gives", "finite_diff"):
        assert any(name in line and "PASSED" in line for line in said.splitlines())
