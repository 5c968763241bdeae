"""The command that gives a verdict, from its checks to its JSON."""

import json
import math
import os
import re
from pathlib import Path

import pytest
import torch
from scipy import stats

from tests import runs
from tests.models import lively, tokens
from tests.sweeps import bowl, drawn, edit, in_process, judge, no_plots, simulate, untimed  # noqa: F401
from xsagpt.checks.check import Unsound
from xsagpt.system.console import UserError
from xsagpt.system.files import read_json
from xsagpt.verdict import judging
from xsagpt.verdict.folder import is_one

pytestmark = pytest.mark.usefixtures("in_process", "untimed")


@pytest.mark.slow
def test_the_next_idea_reuses_the_baseline(simulate, capsys):
    trained = simulate(bowl)
    assert judge("gate") == 0
    said = capsys.readouterr().out
    assert "column 'text'" in said and "\ngate: worse (worse than the strong recipe).\n" in said
    assert json.loads((trained[-1] / "config.json").read_text())["settings"]["optimizer"] == "muon"
    trained.clear()
    assert judge("gate,window=2", "--dataset=./corpus.jsonl") == 0
    assert len(trained) == 5 and all("gate,window" in folder.name for folder in trained)
    said = capsys.readouterr().out
    report = json.loads(Path(re.search(r"report: (.*)md", said)[1] + "json").read_text())
    (c,) = report["comparisons"]
    assert (c["arm"], c["time_ratio"]) == ("gate,window=2", None)
    assert c["tuned"] == {side: {"learning_rate": 0.02} for side in ("arm", "baseline")}


def test_a_verdicts_page_and_json_stand_alone_and_agree(simulate):
    trained = simulate(bowl)
    for target, message in ((".", "cannot be written"), ("corpus.jsonl", "would overwrite")):
        with pytest.raises(UserError, match=message):
            judge("gate", f"--json={target}")
    assert not trained
    assert judge("gate", "--final_eval_tokens=768", "--json=v.json") == 0
    said = json.loads(Path("v.json").read_text())
    low, high = stats.ttest_1samp([0.101, 0.102], 0).confidence_interval()
    assert (said["verdict"], said["seeds"]) == ("worse", 2)
    assert [said["margin"], *said["interval"]] == pytest.approx([0.1015, low, high], abs=1e-3)
    assert [side["attn_mode"] for side in said["settings"].values()] == ["gate", "sa"]
    assert said["settings"]["arm"]["learning_rate"] == 0.02

    text = Path(said["report"]).read_text()
    assert text.split("\n\n")[1].startswith("gate: worse") and "gate is worse than sa" in text
    for fact in ("corpus.jsonl; tokenizer", "1 layer(s) of width 8", "muon", "qk_norm=True"):
        assert fact in text
    # 4 x 8 x 64 weights in attention and 8 x 8 x 8 in the MLP, and a gate of 8 for each of 2 heads
    assert re.search(r"non-embedding parameters +\| 2,560 +\| 2,576 +\| \+0.6%", text)


@pytest.mark.slow
def test_a_verdicts_runs_are_one_group_in_wandb(simulate):
    groups = set()
    trained = simulate(lambda s: groups.add(os.environ["WANDB_RUN_GROUP"]) or bowl(s))
    runs.write_jsonl("other.jsonl", runs.documents(200, seed=1))
    assert judge("xsa", "--second_dataset=other.jsonl", "--tune={'beta2': [0.9, 0.95]}") == 0
    assert {"text-1", "text-2", "tune"} == {folder.parent.name for folder in trained}
    assert groups == {trained[-1].parent.parent.name} and "WANDB_RUN_GROUP" not in os.environ


def test_an_interruption_is_no_verdict(simulate):
    def loss(s):
        raise KeyboardInterrupt

    simulate(loss)
    with pytest.raises(KeyboardInterrupt):
        judge("gate", "--json=v.json")
    said = read_json(Path("v.json"))
    assert (said["status"], said["verdict"], said["p"]) == ("interrupted", None, None)
    (sweep,) = Path("out").rglob("tune")
    assert is_one(sweep.parent)


def test_an_idea_that_crashes_stops_the_verdict_at_once_with_its_line():
    Path("crash.py").write_text(
        "from xsagpt.model import Attention\nclass Crash(Attention):\n"
        "    def change_output(self, y, own, inputs):\n        return y @ own\n"
    )
    with pytest.raises(UserError, match=r"crash.py.*line 4"):
        judge("crash.py", "--json=v.json")
    assert read_json(Path("v.json"))["status"] == "failed" and not Path("out").exists()


def test_a_text_that_is_too_short_is_refused_with_the_size_needed():
    with pytest.raises(UserError, match=r"reads 3.2M tokens.*--dataset a text of at least 800K"):
        judge("gate", "--max_iters=100000")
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
    assert (said["status"], said["verdict"], said["margin"]) == ("failed", None, None)
    assert "sees the future" in said["paragraph"]


@pytest.mark.slow
def test_a_verdict_plans_once_it_has_the_lock(simulate, drawn, monkeypatch):
    trained, turn = simulate(bowl), judging.turn

    def after_another(sweep):
        monkeypatch.setattr(judging, "turn", turn)
        assert judge("gate") == 0
        trained.clear()
        return turn(sweep)

    monkeypatch.setattr(judging, "turn", after_another)
    assert judge("gate,window=2") == 0
    assert trained and all("window" in folder.name for folder in trained)


@pytest.mark.slow
def test_an_edited_variant_that_diverges_loses_its_report(simulate, drawn, monkeypatch, capsys):
    simulate(bowl)
    assert judge("gate", "--json=v.json") == 0
    page = Path(json.loads(Path("v.json").read_text())["report"])
    before = page.read_text()
    edit(monkeypatch, "gate")
    simulate(lambda s: math.inf if s.attn_mode == "gate" and s.seed == 2 else bowl(s))
    with pytest.raises(UserError, match="gate, seed 2 of the strong recipe: training diverged"):
        judge("gate", "--json=v.json")
    assert not page.exists() and (page.parent / "earlier/1/report.md").read_text() == before
    said = json.loads(Path("v.json").read_text())
    assert (said["status"], said["verdict"], said["margin"]) == ("failed", None, None)
    assert said["paragraph"].startswith("No verdict on gate: gate, seed 2 of the")
