"""Tuned sweeps, the report over sizes, and the command that gives a verdict."""

import csv
import json
import math
import re
import shutil
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock
from scipy.stats import ttest_1samp

from tests import runs
from tests.models import lively, tokens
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
    sweep_of,
)
from xsagpt import plots, sweep
from xsagpt.checks.check import Unsound
from xsagpt.console import SettingError, UserError
from xsagpt.eval import positions, similarity, tasks
from xsagpt.files import digest
from xsagpt.model import ATTENTION
from xsagpt.study import figures, launch, sentences
from xsagpt.verdict import command as verdict

pytestmark = pytest.mark.usefixtures("in_process")
RATES = {"learning_rate": [0.01, 0.02, 0.04]}
TUNE = {"tune": RATES, "tune_seeds": [1000001]}  # one seed, to halve the runs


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
    assert "xsa is better than sa: its validation loss is lower by 0.0985" in c["sentence"]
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


@pytest.mark.slow
def test_a_variant_that_is_better_per_step_but_slower_is_called_that(simulate, monkeypatch):
    def loss(s):
        worth = s.max_iters / (0.8 if s.attn_mode == "xsa" else 1)
        return 2 + worth**-0.3 + 1e-4 * s.seed * (s.attn_mode == "xsa")

    simulate(loss, seconds=lambda s: 2.0 if s.attn_mode == "xsa" else 1.0)
    assert run_sweep(PAIR | {"max_iters": [4, 1, 2], "seed": [1, 2]}, **SMALL) == 0
    monkeypatch.setattr(figures, "draw", DRAW)
    assert "better than sa per step, but slower" in comparisons()[0]["sentence"]
    (found,) = json.loads(Path("out/report.json").read_text())["scaling"]
    shares = {name: share["value"] for name, share in found["shares"].items()}
    assert shares == pytest.approx({"tokens": 0.8, "flops": 0.8, "seconds": 1.6}, rel=2e-3)
    assert "the margin shrinks" in found["sentence"]
    assert found["sentence"].endswith("xsa is better per step, but slower by the clock.")
    assert Path("out/scaling.pdf").exists()

    monkeypatch.setattr(figures, "draw", lambda *_: [])
    shutil.rmtree("out/attn_mode=sa,max_iters=4,seed=1")
    comparisons()
    assert "fewer than two seeds in common" in Path("out/report.md").read_text()


@pytest.mark.parametrize(
    ("smallest", "largest", "slope", "finding"),
    [
        ("worse", "better", -0.02, "the margin changes sign, to a gain"),
        ("better", "worse", 0.02, "the margin changes sign, to a loss"),
        ("worse", "can't tell: more seeds", -0.02, "the size works in diff's favour"),
        ("better", "can't tell: more seeds", 0.02, "the size works against diff"),
        ("can't tell: more seeds", "better", -0.02, "the margin grows"),
        ("can't tell: more seeds", "worse", 0.02, "the deficit grows"),
        ("worse", "worse", -0.02, "the deficit shrinks"),
        ("worse", "better", -0.005, "these runs can't tell"),
    ],
)
def test_a_trend_claims_no_more_than_the_verdicts_at_its_ends(smallest, largest, slope, finding):
    ends = [SimpleNamespace(arm="diff", verdict=said) for said in (smallest, largest)]
    series = SimpleNamespace(comparisons=ends, trend=SimpleNamespace(mean=slope, half_width=0.01))
    assert sentences.margin(series).startswith(finding)


def test_csv_and_latex_keep_labels_as_text(simulate):
    simulate(lambda s: 3 - s.bias * s.seed / 7)
    run_sweep({"arm": {"50%_a&b": {}, "=1+1, {x}": {"bias": True}}, "seed": [1, 2]}, **SMALL)
    (c,) = comparisons()
    with open("out/report.csv", newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["arm"], row["baseline"]) == ("'=1+1, {x}", "50%_a&b")
    assert float(row["half_width"]) == c["overall"]["half_width"]
    latex = Path("out/report.tex").read_text()
    assert r"50\%\_a\&b's loss" in latex and r"=1+1, \{x\} & 2 &" in latex
    assert r"$-$0.2143 $\pm$" in latex


def test_no_legend_lies_over_data():
    with plots.panels("plot.png", 2) as axes:
        for i in range(12):
            axes[i % 2].plot([0, 1], [i, -i], label=f"the arm with number {i}")
    (legend,) = (figure := axes[0].figure).legends
    figure.draw_without_rendering()
    box = legend.get_window_extent()
    assert len(legend.texts) == 12 and not any(box.overlaps(ax.get_tightbbox()) for ax in axes)
    assert 0 <= box.x0 < box.x1 <= figure.bbox.x1


def test_many_arms_keep_their_colours_apart_and_the_labels_whole():
    with plots.panels("plot.png", 3, also_pdf=True) as axes:
        for i in range(20):
            axes[0].plot([0, 1], [i, -i], color=plots.colour(i), label=f"the arm with number {i}")
        axes[0].set(ylabel="validation loss (band: all seeds)")
    (figure := axes[0].figure).draw_without_rendering()
    assert axes[0].yaxis.label.get_window_extent().y1 <= figure.bbox.y1
    assert len({line.get_color() for line in axes[0].lines}) == 20


def test_a_sweep_is_measured_arm_by_arm(capsys):
    run_sweep(PAIR | {"seed": [1, 2, 3]}, **SMALL)
    shutil.rmtree("out/attn_mode=xsa,seed=3/checkpoints")
    similarity.main(["out", "--json=heads.json", "--samples=2"])
    said, heads = capsys.readouterr(), json.loads(Path("heads.json").read_text())
    values = [sum(heads[f"attn_mode=sa,seed={n}"]["cos_y_v"]["0"]) / 2 for n in (1, 2, 3)]
    low, high = ttest_1samp(values, 0).confidence_interval()
    assert f"{(low + high) / 2:.3f} ± {(high - low) / 2:.3f}" in said.out
    assert "attn_mode=xsa,seed=3 is left out" in said.err


def test_task_scores_are_shown_by_arm():
    scores = {
        run: {"piqa": {"score": n, "chance": 50}} for run, n in (("a", 51), ("b", 53), ("c", 9))
    }
    shown = tasks.show(scores, {"sa": ["a", "b"], "xsa": ["c"]})
    assert "| 52.00 ± 12.71 | 9.00 |" in shown  # t is 12.71 at one degree of freedom


def test_measuring_past_block_size(monkeypatch):
    class Scaled(ATTENTION["sa"]):
        def change_output(self, y, own, inputs):
            return y / self.config.block_size

    def losses(run, *flags):
        positions.main([run, "--dataset=corpus.jsonl", "--samples=1", "--json=l.json", *flags])
        return json.loads(Path("l.json").read_text())[run]

    monkeypatch.setitem(ATTENTION, "scaled", Scaled)
    (
        runs.train("rope"),
        runs.train("learned", pos_emb="learned"),
        runs.train("scaled", attn_mode="scaled"),
    )
    runs.write_jsonl("corpus.jsonl", ["the cat sat on the mat " * 9] * 20)
    longer = losses("rope", "--block_size=40")
    assert len(longer) == 40 and longer[:16] == pytest.approx(losses("rope"), abs=1e-5)
    with pytest.raises(UserError, match="give --block_size=40"):
        losses("rope", "--length=40")
    for run, reason in (("learned", "learned only"), ("scaled", "computes something else")):
        with pytest.raises(UserError, match=reason):
            losses(run, "--block_size=40")


def test_the_next_idea_reuses_the_baseline(simulate, capsys, monkeypatch):
    trained = simulate(bowl)
    assert judge("gate") == 0
    said = capsys.readouterr().out
    paragraph = said.splitlines()[-1]
    assert "column 'text'" in said and "different times" not in paragraph
    assert paragraph.startswith("The verdict is that gate is worse than sa")
    assert "both were best at learning_rate=0.02" in paragraph and "modern recipe" in paragraph
    assert Path(re.search(r"plot: (.*verdict.png)", said)[1]).exists()
    assert json.loads((trained[-1] / "config.json").read_text())["settings"]["optimizer"] == "muon"
    trained.clear()
    monkeypatch.setattr(figures, "draw_verdict", lambda *_: None)
    assert judge("gate,window=2", "--dataset=./corpus.jsonl") == 0
    assert len(trained) == 8 and all("gate,window" in folder.name for folder in trained)
    said = capsys.readouterr().out
    report = json.loads(Path(re.search(r"report: (.*)md", said)[1] + "json").read_text())
    assert [c["arm"] for c in report["comparisons"]] == ["gate,window=2"]
    assert "trained at different times" in report["paragraph"]


def test_the_options_of_a_verdict(capsys):
    paper = sweep_of("xsa", [], {}, recipe="paper", ladder=True)
    assert {(c.settings.optimizer, c.settings.tokenizer) for c in paper.cells} == {
        ("adamw", "bytes")
    }
    assert sorted({cell.settings.n_embd for cell in paper.cells}) == [48, 64, 96]
    for arguments, message in (
        ([], "name the attention"),
        (["sa"], "is the baseline"),
        (["gat"], "gate"),
        (["sa,window=2", "--window=4"], "for one arm"),
        (["gate", "--seeds=1"], "no interval"),
        (["gate", "--seed=5"], "give --seeds=N"),
        (["gate", "--grid", "{}"], "For a grid, use sweep.py"),
        (["gate", "--max_iters=0"], "max_iters=0 trains nothing"),
        (["gate,max_iters=0"], "max_iters=0 trains nothing"),
        (["gate", "base/124m", "--max_iters=0"], "max_iters=0 trains nothing"),
        (["gate", "base/124m", "--block_size=0"], "block_size"),
        (["gate", "--eval_only"], "eval_only=True trains nothing"),
        (["gate", "--learning_rate=0"], "must be positive"),
        (["gate", "--init_from=resume"], "cannot start the runs"),
        (["gate", "--ladder", "--block_size=0"], "must be positive"),
        (["gate", "--languages=en,de"], "For translation"),
        (["gate,out_dir=elsewhere"], "cannot be given for one arm"),
        (["gate", "--widths=40,64,96"], "multiple of 16"),
    ):
        with pytest.raises(SettingError, match=message):
            verdict.main(arguments)
    assert not Path("out").exists()


def test_a_placebo_only_rounds_and_a_leak_is_refused():
    Path("controls.py").write_text(
        "from xsagpt.model import Attention\nclass Leak(Attention):\n"
        "    def change_qkv(self, q, k, v, inputs): return q, k, v + v.mean(1, keepdim=True)\n"
    )
    idx = tokens(2, 12)
    sa, placebo = (lively(attn_mode=m) for m in ("sa", str(runs.ROOT / "scripts/placebo.py")))
    torch.testing.assert_close(placebo(idx)[0], sa(idx)[0], rtol=0, atol=1e-12)
    assert not placebo.float()(idx)[0].equal(sa.float()(idx)[0])
    with pytest.raises(Unsound, match="attn_mode=controls.py:Leak sees the future"):
        judge("controls.py:Leak", "--json=verdict.json")
    assert not Path("out").exists()
    said = json.loads(Path("verdict.json").read_text())
    assert (said["verdict"], said["margin"]) == ("can't tell", None)
    assert "sees the future" in said["paragraph"]
