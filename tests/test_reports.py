"""What a report and a verdict say, and that they say nothing that has ceased to hold."""

import json
import math
import re
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from scipy import stats

from tests import false_verdicts
from tests.sweeps import (  # noqa: F401  # noqa: F401
    DRAW,
    PAIR,
    SMALL,
    bowl,
    comparisons,
    drawn,
    in_process,
    judge,
    no_plots,
    run_sweep,
    simulate,
    sweep_of,
)
from xsagpt.console import UserError
from xsagpt.eval import report
from xsagpt.model import ATTENTION
from xsagpt.runs import identity
from xsagpt.study import figures, sentences
from xsagpt.study.comparison import Comparison, decide
from xsagpt.study.error import combine
from xsagpt.training import wandb_log, work
from xsagpt.verdict import command as verdict
from xsagpt.verdict import pace

pytestmark = pytest.mark.usefixtures("in_process")
QUICK = "--tune_seeds=101"


def differing_by(*each_seed):
    def run(seed, loss):
        return SimpleNamespace(labels={"seed": seed}, final=loss, parts=[], scored="", tuning=None)

    pairs = [(run(seed, 3 + gap), run(seed, 3)) for seed, gap in enumerate(each_seed)]
    return Comparison("idea", "sa", {}, pairs)


def test_cant_tell_says_what_is_ruled_out():
    gaps = [-0.012, 0.003, -0.004, -0.008, 0.002]
    decide([c := differing_by(*gaps)])
    low, high = stats.ttest_1samp(gaps, 0).confidence_interval()
    said = re.search(r"gain above (\S+) and harm above (\S+) are ruled out", sentences.verdict(c))
    gain, harm = map(float, said.groups())
    assert -low <= gain < -1.1 * low and high <= harm < 1.1 * high


def test_a_verdict_that_only_the_correction_withholds_says_so():
    gaps = [-0.001, -0.002, -0.005, -0.008, -0.009]
    p = stats.ttest_1samp(gaps, 0).pvalue
    decide([c := differing_by(*gaps)])
    assert c.verdict == "better"
    decide([c, differing_by(1, -1), differing_by(2, -1)])
    assert c.short_verdict == "can't tell"
    assert sentences.verdict(c).endswith(
        f"It would be called better if taken alone (p = {p:.2g}), but not after the correction "
        f"for 3 comparisons (p = {3 * p:.2g})."
    )


@pytest.mark.parametrize("seeds", [2, 3, 8, 100])
def test_the_p_value_and_the_interval_agree(seeds):
    variance = {"seeds": 2e-6, "text": 5e-6, "tuning": 1e-6}
    width = math.sqrt(
        stats.t.ppf(0.975, seeds - 1) ** 2 * 3e-6 + stats.t.ppf(0.975, 31) ** 2 * 5e-6
    )
    found = combine(-width, variance, seeds, 32)
    assert (found.half_width, found.p) == pytest.approx((width, 0.05))


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [2, 3, 8])
def test_few_verdicts_are_false_and_a_real_effect_is_found(seeds):
    for name in ("not tuned; the text matters", "tuned on one seed; no error from the text"):
        study = false_verdicts.STUDIES[name]
        assert false_verdicts.share_with_a_verdict(study, seeds, 1500) <= 0.05
        effect = 1000 if seeds == 2 else 100  # two seeds say very little about the noise
        assert false_verdicts.share_with_a_verdict(study, seeds, 50, effect) > 0.9


def test_scoring_and_length_suit_the_size(capsys, monkeypatch):
    monkeypatch.setattr(pace, "can_be_timed", lambda pair: False)

    def planned(*files, **flags):
        return sweep_of("xsa", list(files), flags, seeds=2).settings

    s = planned("base/124m")
    assert s.max_iters * s.step_tokens == pytest.approx(20 * 12 * 12 * 768**2, rel=1e-3)
    assert s.final_eval_tokens == s.eval_tokens == 10_485_760
    assert s.warmup_iters < s.max_iters / 20 and s.eval_interval < s.max_iters / 5
    Path("mine.py").write_text("extends = 'xsa_124m'\nmax_iters = 900\nfinal_eval_tokens = 4096")
    s = planned("mine.py")
    assert (s.max_iters, s.warmup_iters, s.final_eval_tokens) == (900, 30, 4096)
    assert planned("base/124m", warmup_iters=7).warmup_iters == 7
    assert planned(eval_tokens=2**20).final_eval_tokens == 2**20
    s = planned()
    assert (s.max_iters, s.warmup_iters, s.final_eval_tokens) == (400, 50, 262_144)

    verdict.main(["xsa", "--n_embd=512", "--seeds=2", "--model_check=False", "--dry_run"])
    said = capsys.readouterr()
    assert "model_check=False get no verdict" in said.err
    assert "less than one token for each parameter" in said.err and "--array" not in said.out


def test_a_verdicts_page_plot_and_json_stand_alone_and_agree(simulate, drawn, monkeypatch):
    trained = simulate(bowl)
    for target, message in ((".", "cannot be written"), ("corpus.jsonl", "would overwrite")):
        with pytest.raises(UserError, match=message):
            judge("gate", f"--json={target}")
    assert not trained
    assert judge("gate", QUICK, "--final_eval_tokens=768", "--json=v.json") == 0
    said = json.loads(Path("v.json").read_text())
    low, high = stats.ttest_1samp([0.101, 0.102], 0).confidence_interval()
    assert (said["verdict"], said["seeds"]) == ("worse", 2)
    assert [said["margin"], *said["interval"]] == pytest.approx([0.1015, low, high], abs=1e-3)
    assert [side["attn_mode"] for side in said["settings"].values()] == ["gate", "sa"]
    assert said["settings"]["arm"]["learning_rate"] == 0.02

    page = Path(said["report"]).read_text()
    assert page.split("\n\n")[1].startswith("The verdict is that gate is worse than sa")
    for fact in ("Data: corpus.jsonl", "1 layer(s) of width 8", "muon", "qk_norm=True"):
        assert fact in page
    assert "| all parameters | non-embedding parameters |" in page
    more = re.search(r"has (\S+) more non-embedding", said["paragraph"])[1]
    assert f"784 (+{more})" in page  # 12 x 8 x 8 weights, and a gate of 8 for each of 2 heads

    _, middle, right = drawn["verdict.png"]
    for ax in (middle, right):
        ((bottom, top),) = ax.containers[0].lines[2][0].get_segments()
        assert [bottom[1], top[1]] == pytest.approx(said["interval"])
    assert "band: 32 tokens" in middle.get_title() and "bar: 768 tokens" in middle.get_title()

    started = []
    wandb = SimpleNamespace(init=lambda **options: started.append(options), teardown=bool)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setattr(wandb_log, "in_background", bool)
    s = sweep_of("gate", [], {}, seeds=2).settings
    for folder in (trained[0], trained[-1], "alone"):
        wandb_log.WandbLog(replace(s, out_dir=str(folder)), {"run_id": "1", "settings": {}})
    group = trained[-1].parent.name
    assert [(each.get("group"), each.get("job_type")) for each in started] == [
        (group, "tuning"),
        (group, "run"),
        (None, None),
    ]


@pytest.mark.slow
def test_a_verdict_plans_once_it_has_the_lock(simulate, drawn, monkeypatch):
    trained, turn = simulate(bowl), verdict.turn

    def after_another(sweep):
        monkeypatch.setattr(verdict, "turn", turn)
        assert judge("gate", QUICK) == 0
        trained.clear()
        return turn(sweep)

    monkeypatch.setattr(verdict, "turn", after_another)
    assert judge("gate,window=2", QUICK) == 0
    assert trained and all("window" in folder.name for folder in trained)


def edit(monkeypatch, mode):
    class Edited(ATTENTION[mode]):
        def change_output(self, y, own, inputs):
            return 2 * super().change_output(y, own, inputs)

    monkeypatch.setitem(ATTENTION, mode, Edited)


@pytest.mark.slow
def test_an_edited_variant_that_diverges_loses_its_report(simulate, drawn, monkeypatch, capsys):
    simulate(bowl)
    assert judge("gate", QUICK, "--json=v.json") == 0
    page = Path(json.loads(Path("v.json").read_text())["report"])
    before = page.read_text()
    edit(monkeypatch, "gate")
    trained = simulate(lambda s: math.inf if s.attn_mode == "gate" and s.seed == 2 else bowl(s))
    assert judge("gate", QUICK, "--json=v.json") == 1 and trained
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith("There is no verdict on gate. gate, seed 2: training diverged")
    assert not page.exists() and (page.parent / "earlier/1/report.md").read_text() == before
    said = json.loads(Path("v.json").read_text())
    assert (said["verdict"], said["margin"], said["paragraph"]) == ("can't tell", None, last)


def test_a_sweep_that_trains_again_sets_its_report_aside(monkeypatch):
    run_sweep(PAIR, **SMALL)
    comparisons()
    run_sweep(PAIR, **SMALL)
    assert Path("out/report.md").exists()
    with pytest.raises(UserError, match="would overwrite"):
        report.main(["out", "--json=out/sweep.json"])
    edit(monkeypatch, "xsa")
    run_sweep(PAIR, **SMALL)
    assert not Path("out/report.md").exists() and Path("out/earlier/1/report.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize("without", [("xsa",), ("sa", "xsa")])
def test_a_variant_may_claim_no_flops(without, simulate, drawn, monkeypatch, capsys):
    def flops_per_token(config):
        return None if config.attn_mode in without else real(config)

    def loss(s):
        worth = s.max_iters / (0.8 if s.attn_mode == "xsa" else 1)
        return 2 + worth**-0.3 + 1e-4 * s.seed * (s.attn_mode == "xsa")

    real, grid = work.flops_per_token, PAIR | {"max_iters": [1, 2, 4], "seed": [1, 2]}
    simulate(loss)
    run_sweep(grid, **SMALL)
    monkeypatch.setattr(work, "flops_per_token", flops_per_token)
    monkeypatch.setattr(identity, "KNOWN", {})
    monkeypatch.setattr(figures, "draw", DRAW)
    comparisons()
    (found,) = json.loads(Path("out/report.json").read_text())["scaling"]
    assert list(found["shares"]) == ["tokens", "seconds"]
    assert found["shares"]["tokens"]["value"] == pytest.approx(0.8, rel=2e-3)
    assert "the FLOPs of one arm or both are not known" in found["sentence"]
    assert not any("FLOPs" in ax.get_xlabel() for ax in drawn["scaling.png"])
    assert re.search(r"max_iters=4`? +\| 4 steps of 32 tokens", Path("out/report.md").read_text())
    run_sweep(grid | {"seed": [3]}, **SMALL, dry_run=True)
    assert f"besides {3 * len(without)} run(s) whose FLOPs are not" in capsys.readouterr().out


def test_the_report_gives_each_arms_decoding_state():
    run_sweep({"attn_mode": ["sa", "mla"]}, **SMALL)
    (found,) = comparisons()
    s = json.loads(Path("out/attn_mode=sa,seed=1337/config.json").read_text())["settings"]
    # For each position, mla keeps its latent and half of one head's key; sa a key and a value.
    numbers = [s["n_embd"] // 2 + s["n_embd"] // s["n_head"] // 2, 2 * s["n_embd"]]
    ours, theirs = found["decoding_state_bytes"]
    assert ours / theirs == numbers[0] / numbers[1]
    assert f"| {ours:,} ({ours / theirs - 1:+.1%}) " in Path("out/report.md").read_text()
