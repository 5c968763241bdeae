"""Sweeps, statistics and reports."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import ttest_rel

from tests import runs
from tests.runs import snapshot, train
from xsagpt import sweep
from xsagpt.arguments import PRESETS
from xsagpt.console import SettingError, UserError
from xsagpt.eval import report, similarity
from xsagpt.study import launch, stats

PAIR = {"attn_mode": ["sa", "xsa"]}


@pytest.fixture
def in_process(monkeypatch):
    """Cells trained one by one, as under torchrun: no process to start for each."""
    monkeypatch.setattr(
        launch, "side_by_side", lambda cells, _: launch.one_by_one(cells, sweep.train.train)
    )


def run_sweep(grid, **settings):
    Path("base.py").write_text("".join(f"{k} = {v!r}\n" for k, v in (runs.TINY | settings).items()))
    return sweep.main(["base.py", f"--grid={grid}"])


def comparisons(*options):
    report.main(["out", *options])
    return json.loads(Path("out/report.json").read_text())["comparisons"]


@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_the_interval_covers_95_percent(seeds):
    rng, covered = np.random.default_rng(seeds), 0
    for shared, a, b in rng.normal(size=(2000, 3, seeds)).tolist():
        arm, baseline = np.add(shared, a) * 0.1 + 0.03, np.add(shared, b) * 0.1
        d = stats.difference(arm.tolist(), baseline.tolist())
        covered += abs(d.mean - 0.03) <= d.half_width
    assert covered / 2000 == pytest.approx(0.95, abs=0.015)
    assert d.p == pytest.approx(ttest_rel(arm, baseline).pvalue)


def test_verdicts_allow_for_the_number_of_comparisons():
    assert stats.holm([0.04, 0.01, 0.03]) == pytest.approx([0.06, 0.03, 0.06])
    ps = np.random.default_rng(0).uniform(size=(4000, 6))
    assert np.mean([min(stats.holm(row)) < 0.05 for row in ps]) == pytest.approx(0.05, abs=0.012)
    d = stats.Difference(3, -0.5, 2.5, 0.5, 1.0)
    assert stats.verdict(d, 0.5, 1) == "can't tell: about 34 seeds would"  # the textbook figure
    assert stats.verdict(d, 0.04, 1) == "better"
    assert "one seed" in stats.verdict(stats.difference([1.0], [9.0]), 1.0, 1)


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
    assert "6 of 6 pairs saw the same batch" in capsys.readouterr().out
    assert "![margins.png]" in Path("out/report.md").read_text()
    with pytest.raises(UserError, match="learning_rate is 0.01 there and 0.02 now"):
        run_sweep(PAIR | {"n_sink": [0, 1], "seed": [1]}, learning_rate=0.02)


def test_the_report_hides_nothing(in_process):
    arms = {
        "base": {},
        "same": {},
        "batch": {"tokens_per_step": 64},
        "wild": {"learning_rate": 1e30},
    }
    assert run_sweep({"arm": arms, "seed": [1, 2, 3]}) == 1
    for seed in (1, 2):  # as if only the third had diverged
        shutil.rmtree(f"out/arm=wild,seed={seed}")
        shutil.copytree(f"out/arm=same,seed={seed}", f"out/arm=wild,seed={seed}")
    same, batch, wild = comparisons()
    assert (same["difference"]["mean"], same["tokens_to_baseline"]) == (0, 6 * 128)
    assert same["verdict"].startswith("can't tell")
    assert "seed 1 is not paired: its batches differ" in batch["notes"]
    assert "differs from the baseline in tokens_per_step (64 against 128)" in batch["notes"]
    assert wild["verdict"] == "can't tell: wild diverged in seed 3"


def test_a_closed_pipe_costs_no_file(in_process, monkeypatch):
    def closed(text):
        raise BrokenPipeError

    run_sweep(PAIR)
    with monkeypatch.context() as patch, pytest.raises(BrokenPipeError):
        patch.setattr(sys.stdout, "write", closed)
        report.main(["out"])
    assert all(Path("out", name).exists() for name in ("report.md", "report.json", "curves.png"))


def test_a_slurm_array_task_trains_one_cell(in_process, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "1")
    assert run_sweep(PAIR) == 0
    assert [path.name for path in Path("out").glob("attn*")] == ["attn_mode=xsa,seed=1337"]
    assert comparisons()[0]["verdict"] == "can't tell: no finished pair"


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


@pytest.mark.parametrize("study", sorted(path.stem for path in PRESETS.glob("study/*_*.py")))
def test_the_shipped_studies_list_their_cells(study, capsys):
    assert sweep.main([f"config/study/{study}.py", "--dry_run", "--n_layer=1"]) == 0
    assert "attn_mode=xsa" in capsys.readouterr().out


def test_the_variant_in_the_docs_needs_one_class_and_one_line(tmp_path):
    """In a copy of the project it is trained, cached, probed and exported."""
    ignored = shutil.ignore_patterns(".*", "out", "__pycache__", "*.bin")
    clone = shutil.copytree(runs.ROOT, tmp_path / "clone", ignore=ignored)
    new_class, new_line = (
        part.split("```")[0]
        for part in (clone / "docs/new-variant.md").read_text().split("```python\n")[1:3]
    )
    head = "ATTENTION: dict[str, type[Attention]] = {\n"
    source = (clone / "model.py").read_text()
    (clone / "model.py").write_text(source.replace(head, new_class + head + new_line))
    tests = ["tests/test_model.py", "tests/test_eval.py", "tests/test_pretrained.py"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    said = runs.execute(
        [sys.executable, "-m", "pytest", "-v", "-k", "gated", *tests], cwd=clone, env=env
    )
    for name in ("cached_equals_uncached", "every_measurement", "an_export_gives", "finite_diff"):
        assert any(name in line and "PASSED" in line for line in said.splitlines())
