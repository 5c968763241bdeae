"""Measuring the runs of a sweep."""

import json
import shutil
from pathlib import Path

import pytest
from scipy.stats import ttest_1samp

from tests import runs
from tests.sweeps import (
    PAIR,
    SMALL,
    in_process,  # noqa: F401
    run_sweep,
)
from xsagpt.eval import positions, similarity, tasks
from xsagpt.model import ATTENTION
from xsagpt.system.console import UserError

pytestmark = pytest.mark.usefixtures("in_process")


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
    runs.write_jsonl("corpus.jsonl", [f"cat number {n} sat on the mat " * 9 for n in range(40)])
    (
        runs.train("rope"),
        runs.train("learned", pos_emb="learned"),
        runs.train("scaled", attn_mode="scaled"),
    )
    longer = losses("rope", "--block_size=40")
    assert len(longer) == 40 and longer[:16] == pytest.approx(losses("rope"), abs=1e-5)
    with pytest.raises(UserError, match="give --block_size=40"):
        losses("rope", "--length=40")
    for run, reason in (("learned", "learned only"), ("scaled", "computes something else")):
        with pytest.raises(UserError, match=reason):
            losses(run, "--block_size=40")
