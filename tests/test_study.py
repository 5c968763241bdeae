"""Sweeps, statistics and reports."""

import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from matplotlib.backends.backend_agg import RendererAgg
from scipy.stats import ttest_rel

from tests import runs
from tests.runs import snapshot, train
from tests.sweeps import (
    DRAW,
    PAIR,
    comparisons,
    in_process,  # noqa: F401
    no_plots,  # noqa: F401
    run_sweep,
)
from xsagpt import sweep
from xsagpt.arguments import PRESETS
from xsagpt.console import Diverged, SettingError, UserError
from xsagpt.eval import report, similarity
from xsagpt.measure.models import keep_with_run
from xsagpt.study import figures, stats, worker
from xsagpt.study.grid import expand, folder_name
from xsagpt.study.stop_file import StopFile
from xsagpt.weights.load import SavedModel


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


def verdict(*options):
    (comparison,) = comparisons(*options)
    return comparison["verdict"]


def plain_pair(seeds=(1,), **xsa):
    for seed in seeds:
        train(f"out/sa{seed}", seed=seed)
        train(f"out/xsa{seed}", seed=seed, attn_mode="xsa", **xsa)


def test_a_finished_runs_results_are_never_overwritten(in_process, capsys):
    run_sweep(PAIR)
    sa, xsa = (Path(f"out/attn_mode={mode},seed=1337") for mode in ("sa", "xsa"))
    shutil.rmtree(sa / "checkpoints")
    before = snapshot("out")
    assert run_sweep(PAIR) == 0
    with pytest.raises(UserError, match="finished at step 6, but its checkpoints are gone"):
        train(sa)
    runs.write_jsonl("other.jsonl", runs.documents(200, seed=1))
    with pytest.raises(UserError, match="dataset is corpus.jsonl.* there and other.jsonl"):
        run_sweep(PAIR, dataset="other.jsonl")
    assert snapshot("out") == before
    assert comparisons()[0]["difference"]["seeds"] == 1

    with pytest.raises(UserError, match="learning_rate, min_lr would have no effect"):
        train(xsa, attn_mode="xsa", learning_rate=0.5)
    assert json.loads((xsa / "config.json").read_text())["settings"]["learning_rate"] == 0.01

    results = (train("alone", checkpoint_interval=4) / "metrics.jsonl").read_bytes()
    shutil.rmtree("alone/checkpoints/step-00000006")
    train("alone", learning_rate=0.5)
    assert Path("alone/metrics.finished-1.jsonl").read_bytes() == results


def test_other_validation_tokens_give_no_verdict(in_process, capsys):
    grid = {"batch_size": [2, 4]}
    run_sweep(grid, eval_tokens=None, eval_iters=2)
    assert "cells validate on 64 to 128 tokens" in capsys.readouterr().err
    assert "different validation tokens" in verdict()
    shutil.rmtree("out")
    run_sweep({"eval_tokens": [80, 81]})  # the same five sequences
    assert "one seed" in verdict()


def test_lengths_compare_only_if_the_grid_varies_them(in_process):
    run_sweep(PAIR)
    run_sweep({"attn_mode": ["xsa"]}, max_iters=9)
    assert "step 9 against step 6" in verdict()
    run_sweep(PAIR)  # max_iters is lowered again
    assert "step 9 against step 6" in verdict()
    shutil.rmtree("out")
    run_sweep({"arm": {"short": {}, "long": {"max_iters": 9}}})
    assert "one seed" in verdict()
    train("out/arm=long,seed=1337", max_iters=12)
    assert "step 12 against step 6" in verdict()


def test_the_same_length_by_another_schedule_gives_no_verdict():
    train("out/xsa1", seed=1, attn_mode="xsa", max_iters=3, lr_decay_iters=3)
    plain_pair()
    assert "lr_decay_iters was changed at step 3 in one arm only" in verdict()


def test_a_diverged_plain_run_gives_no_verdict():
    plain_pair()
    train("out/sa2", seed=2)
    with pytest.raises(Diverged):
        train("out/xsa2", seed=2, attn_mode="xsa", learning_rate=1e30)
    assert verdict() == "can't tell: xsa diverged in seed 2"


def test_a_run_that_was_ever_unchecked_gets_no_verdict():
    train("out/xsa1", seed=1, attn_mode="xsa", max_iters=3, model_check=False)
    plain_pair()
    assert verdict() == "can't tell: xsa was trained with model_check=False"


def test_scores_accumulate_and_like_is_compared_with_like():
    def score(run, task, shots, value, prompt="a"):
        samples = {task: [{"prompt_hash": f"{prompt}{shots}", "target_hash": "t"}]}
        harness = {"config": {"limit": None}, "n-shot": {task: shots}, "samples": samples}
        result = {"scores": {f"{task} acc": {"score": value}}, "lm_eval": harness}
        keep_with_run(SavedModel(f"out/{run}1"), "tasks", result)

    plain_pair()
    score("sa", "piqa", 0, 50), score("xsa", "piqa", 0, 52), score("xsa", "piqa", 3, 70)
    score("sa", "boolq", 3, 60), score("xsa", "boolq", 3, 61)
    score("sa", "own", 0, 10), score("xsa", "own", 0, 90, prompt="b")
    similarity.main(["out/sa1", "--samples=2"]), similarity.main(["out/xsa1", "--samples=3"])
    (c,) = comparisons()
    differences = {name: m["mean"] for name, m in c["measured"].items()}
    assert differences.pop("bits per byte") == pytest.approx(c["difference"]["mean"] / np.log(2))
    assert differences == {"piqa acc": 2, "boolq acc (3-shot)": 1}
    assert "piqa acc (3-shot), own acc, cos_y_v" in c["notes"][0]


def test_damage_to_one_cell_is_named_and_blocks_no_other(in_process, capsys):
    grid = PAIR | {"seed": [1, 2, 3]}
    run_sweep(PAIR | {"seed": [1, 2]})
    os.truncate("out/attn_mode=sa,seed=1/config.json", 100)
    os.truncate("out/attn_mode=sa,seed=2/metrics.jsonl", 700)
    notes = "\n".join(comparisons()[0]["notes"])
    assert "seed=1/config.json cannot be read" in notes
    assert "seed 2 is left out; sa: its metrics.jsonl is cut short" in notes
    capsys.readouterr()
    assert run_sweep(grid) == 1
    said = capsys.readouterr()
    assert "5 of 6 cell(s)" in said.out and "attn_mode=sa,seed=1: its config.json" in said.out
    assert "attn_mode=sa,seed=2: its metrics.jsonl is cut short" in said.err
    (c,) = comparisons()
    assert list(c["by_seed"]) == ["2", "3"]
    assert any("seed=2: its metrics.jsonl was cut short, and lacks" in n for n in c["notes"])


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


def test_labels_stay_text(in_process, monkeypatch):
    drawn = []
    monkeypatch.setattr(figures, "draw", DRAW)
    monkeypatch.setattr(RendererAgg, "draw_text", lambda *a, **k: drawn.append((a[4], k["ismath"])))
    run_sweep({"arm": {"$a_b_c$": {}, "_q|k norm": {"bias": True}}, "$x^$": {"$\\no$": {}}})
    assert comparisons()[0]["arm"] == "_q|k norm"
    assert {"$a_b_c$", "_q|k norm", "$x^$", "$\\no$"} <= {text for text, _ in drawn}
    assert not any(math for _, math in drawn)
    page = Path("out/report.md").read_text()
    assert "| `_q\\|k` norm, " in page
    assert "`$a_b_c$'s` loss" in page and "![margins.png]" in page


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


def test_a_closed_pipe_costs_no_file(in_process, monkeypatch):
    def closed(text):
        raise BrokenPipeError

    run_sweep(PAIR)
    monkeypatch.setattr(figures, "draw", DRAW)
    with monkeypatch.context() as patch, pytest.raises(BrokenPipeError):
        patch.setattr(sys.stdout, "write", closed)
        report.main(["out"])
    assert all(Path("out", name).exists() for name in ("report.md", "report.json", "curves.png"))


def test_a_slurm_array_task_trains_one_cell(in_process, monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "1")
    assert run_sweep(PAIR) == 0
    assert [path.name for path in Path("out").glob("attn*")] == ["attn_mode=xsa,seed=1337"]
    assert comparisons()[0]["verdict"] == "can't tell: there is no finished pair"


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


STUDIES = {path.stem for path in PRESETS.glob("study/*_*.py")} - {"verdict_shifted"}  # a size


@pytest.mark.parametrize("study", sorted(STUDIES))
def test_the_shipped_studies_list_their_cells(study, capsys):
    assert sweep.main([f"config/study/{study}.py", "--dry_run", "--n_layer=4"]) == 0
    assert re.search(r"\| 1 +\| \w+=.*,seed=\d.*\| new", capsys.readouterr().out)


@pytest.mark.slow
def test_the_variant_in_the_docs_needs_one_file(tmp_path):
    """In a copy of the project it is trained, cached, probed and exported."""
    ignored = shutil.ignore_patterns(".*", "out", "__pycache__", "*.bin")
    clone = shutil.copytree(runs.ROOT, tmp_path / "clone", ignore=ignored)
    idea = (clone / "docs/new-variant.md").read_text().split("```python\n")[1].split("```")[0]
    (clone / "ideas/alibi.py").write_text(idea)
    tests = ["tests/test_model.py", "tests/test_eval.py", "tests/test_pretrained.py"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    said = runs.execute(
        [sys.executable, "-m", "pytest", "-v", "-k", "alibi", *tests], cwd=clone, env=env
    )
    for name in ("cached_equals_uncached", "every_measurement", "an_export_gives", "finite_diff"):
        assert any(name in line and "PASSED" in line for line in said.splitlines())
