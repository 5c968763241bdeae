"""When two arms get no verdict."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests import runs
from tests.runs import snapshot, train
from tests.sweeps import PAIR, SMALL, comparisons, in_process, no_plots, run_sweep  # noqa: F401
from xsagpt.eval import similarity
from xsagpt.measure.runner import keep_with_run
from xsagpt.system.console import Diverged, UserError
from xsagpt.weights.load import SavedModel


def verdict(*options):
    (comparison,) = comparisons(*options)
    return comparison["verdict"]


def plain_pair(seeds=(1,), **xsa):
    for seed in seeds:
        train(f"out/sa{seed}", seed=seed)
        train(f"out/xsa{seed}", seed=seed, attn_mode="xsa", **xsa)


@pytest.mark.slow
def test_the_report_hides_nothing(in_process):
    arms = {
        "base": {},
        "same": {},
        "batch": {"tokens_per_step": 64, "max_iters": 12},
        "wild": {"learning_rate": 1e30},
    }
    assert run_sweep({"arm": arms, "seed": [1, 2, 3]}) == 1
    for seed in (1, 2):  # as if only the third had diverged
        shutil.rmtree(f"out/arm=wild,seed={seed}")
        shutil.copytree(f"out/arm=same,seed={seed}", f"out/arm=wild,seed={seed}")
    same, batch, wild = comparisons()
    assert (same["difference"]["mean"], same["tokens_to_baseline"]) == (0, 6 * 128)
    assert same["verdict"] == "can't tell"
    assert batch["margin"] is not None
    assert batch["notes"] == [
        "its batches differ from the baseline's: tokens_per_step (64 against 128)"
    ]
    assert wild["verdict"] == "no verdict: wild diverged in seed 3"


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


def test_arms_that_read_different_numbers_of_tokens_get_no_verdict(in_process):
    run_sweep(PAIR)
    run_sweep({"attn_mode": ["xsa"]}, max_iters=9)
    assert "step 9 against step 6" in verdict()
    run_sweep(PAIR)  # max_iters is lowered again
    assert "step 9 against step 6" in verdict()
    shutil.rmtree("out")
    run_sweep({"arm": {"short": {}, "long": {"tokens_per_step": 256}}, "seed": [1, 2]})
    assert verdict().startswith("no verdict: the arms read 1,536 tokens against 768")


@pytest.mark.slow
def test_a_difference_that_nobody_asked_for_gives_no_verdict(in_process):
    plain_pair((1, 2), learning_rate=0.02)
    assert "also differ in learning_rate (0.02 against 0.01)" in verdict()
    shutil.rmtree("out")
    run_sweep({"attn_mode": ["sa"], "seed": [1, 2]}, **SMALL)
    run_sweep({"attn_mode": ["xsa"], "seed": [1, 2]}, **SMALL, learning_rate=0.02)
    assert verdict().startswith("no verdict: the arms also differ in learning_rate")
    shutil.rmtree("out")
    asked = {"attn_mode": "xsa", "learning_rate": 0.02, "n_embd": 16}  # min_lr and head_dim follow
    run_sweep({"arm": {"old": {}, "new": asked}, "seed": [1, 2]}, **SMALL)
    assert not verdict().startswith("no verdict")
    metrics = Path("out/arm=new,seed=2/metrics.jsonl")
    metrics.write_text(metrics.read_text().replace('"batch_hash": "', '"batch_hash": "0'))
    assert verdict() == "no verdict: the arms were trained on different batches"
    os.utime(metrics, (0, 0))  # as if an earlier loader had fed it
    assert run_sweep({"arm": {"old": {}, "new": asked}, "seed": [1, 2]}, **SMALL) == 0
    assert [run.name for run in Path("out/stale/1").iterdir()] == ["arm=new,seed=2"]
    assert not verdict().startswith("no verdict")


def test_the_same_length_by_another_schedule_gives_no_verdict():
    train("out/xsa1", seed=1, attn_mode="xsa", max_iters=3, lr_decay_iters=3)
    plain_pair()
    assert "lr_decay_iters was changed at step 3 in one arm only" in verdict()


def test_a_diverged_plain_run_gives_no_verdict():
    plain_pair()
    train("out/sa2", seed=2)
    with pytest.raises(Diverged):
        train("out/xsa2", seed=2, attn_mode="xsa", learning_rate=1e30)
    assert verdict() == "no verdict: xsa diverged in seed 2"


def test_a_run_that_was_ever_unchecked_gets_no_verdict():
    train("out/xsa1", seed=1, attn_mode="xsa", max_iters=3, model_check=False)
    plain_pair()
    assert verdict() == "no verdict: xsa was trained with model_check=False"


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
