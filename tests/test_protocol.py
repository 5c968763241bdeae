"""The default verdict: two texts, skills, costs, --hours and the track record."""

import json
import math
from itertools import repeat
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from scripts import known_answers
from tests import runs
from tests.sweeps import (  # noqa: F401
    drawn,
    in_process,
    no_plots,
)
from xsagpt import train as trainer
from xsagpt.console import SettingError
from xsagpt.corpus import stdlib
from xsagpt.files import read_json
from xsagpt.study.comparison import Comparison, decide
from xsagpt.study.results import Run
from xsagpt.study.stats import Difference
from xsagpt.tokenizer import Tokenizer
from xsagpt.verdict import command, hours, pace, protocol, side_runs, words
from xsagpt.verdict.finding import Finding, SkillScore
from xsagpt.verdict.options import read_command

SMALL = runs.flags(n_layer=1, n_embd=8, head_dim=4, max_iters=2, tokens_per_step=32, eval_tokens=32)
SMALL += ["--final_eval_tokens=64", "--second_dataset=other.jsonl", "--seeds=4"]
SMALL = [flag for flag in SMALL if not flag.startswith("--learning_rate")]


def planned(*argv):
    return protocol.plan(read_command(argv))


def finding(*texts, skills=(), copying=None, parameters=None):
    """Each text is a list of differences on new tokens, one for each seed. `copying` holds the
    differences in the rest of the loss, in the same way."""

    class Scored(SimpleNamespace):
        final, parts, scored, tuning = Run.final, Run.parts, "", None

    def run(seed, new=0.0, copied=0.0):
        last = {"new_tokens_loss": 2 + new, "new_tokens_parts": [], "copying_loss": 1 + copied}
        return Scored(labels={"seed": seed}, last=last | {"val_loss": 3 + new + copied})

    def pairs(text):
        both = zip(texts[text], copying[text] if copying else repeat(0.0), strict=False)
        return [(run(seed, *differences), run(seed)) for seed, differences in enumerate(both)]

    comparisons = [Comparison("arm", "sa", {}, pairs(text)) for text in range(len(texts))]
    decide(comparisons)
    return Finding(comparisons, list(skills), parameters=parameters)


GAIN, HARM, NOISE = [-0.05, -0.051, -0.049, -0.052], [0.02, 0.021, 0.019, 0.02], [0.01, -0.01] * 2


@pytest.mark.parametrize(
    ("texts", "lost_by", "verdict"),
    [
        ((GAIN, GAIN), [], "better"),
        ((HARM, HARM), [], "worse"),
        ((NOISE, NOISE), [], "can't tell"),
        ((GAIN, HARM), [], "depends"),
        ((GAIN, [0.0001] * 3 + [0.00011]), [], "depends"),
        ((GAIN, GAIN), ["arm"], "worse"),
        ((HARM, HARM), ["baseline"], "better"),
        ((GAIN, GAIN), ["arm", "baseline"], "depends"),
    ],
)
def test_the_verdict_follows_the_texts_and_the_skills(texts, lost_by, verdict):
    skills = [SkillScore("recall", 0.5, 0.5, side) for side in lost_by]
    assert finding(*texts, skills=skills).verdict == verdict


def test_a_small_models_small_margin_gets_no_verdict_however_precise():
    slight = [each / 5 for each in HARM]
    f = finding(slight, slight, parameters=1000)
    assert f.verdict == "can't tell" and "not noise" in words.opening(f)
    assert finding(slight, slight, parameters=100 * 262_144).verdict == "worse"
    more, plain = (SimpleNamespace(last={"new_tokens_loss": loss}) for loss in (1.9, 2.0))
    for times_as_slow, verdict in ((1.0, "can't tell"), (2.0, "worse")):
        ratio = Difference(1, math.log(times_as_slow))
        assert f.adjusted(ratio, [(more, plain, 1.5)]).verdict == verdict


@pytest.mark.parametrize(
    ("new", "copying", "verdict", "decided_by"),
    [
        (GAIN, [0.2, -0.2] * 2, "better", "new_tokens_loss"),  # noise in copying hides nothing
        (GAIN, [0.03] * 4, "better", "new_tokens_loss"),
        (GAIN, [0.08] * 4, "depends", "new_tokens_loss"),  # never better with a higher loss
        (HARM, [-0.08] * 4, "depends", "new_tokens_loss"),
        (GAIN, [0.3] * 4, "worse", "val_loss"),
        (NOISE, [0.05] * 4, "can't tell", "new_tokens_loss"),
        (NOISE, [-0.3] * 4, "better", "val_loss"),
    ],
)
def test_new_tokens_decide_unless_the_whole_loss_differs_by_much(new, copying, verdict, decided_by):
    f = finding(new, new, copying=[copying] * 2, parameters=1000)
    assert (f.verdict, f.deciding.key) == (verdict, decided_by)
    assert f.new_tokens.overall.mean == pytest.approx(np.mean(new))
    assert f.whole.overall.mean == pytest.approx(np.mean(new) + f.copying.mean)
    assert ("how much copying matters" in words.opening(f)) == (verdict == "depends")


def test_the_other_recipes_go_by_the_whole_loss():
    assert finding(GAIN, copying=[[0.08] * 4]).verdict == "worse"


def test_two_texts_are_pooled_by_a_t_test():
    found, test = finding(GAIN, NOISE).whole.overall, stats.ttest_1samp(GAIN + NOISE, 0)
    low, high = test.confidence_interval()
    expected = (low + high) / 2, (high - low) / 2, test.pvalue
    assert (found.mean, found.half_width, found.p) == pytest.approx(expected)


@pytest.mark.parametrize(("seeds", "noisier"), [(2, 1), (4, 1), (6, 1), (6, 5)])
def test_an_idea_that_does_nothing_gets_a_verdict_once_in_twenty(seeds, noisier):
    draws = np.random.default_rng(seeds).normal(0, 0.01, (1500, 4, seeds // 2))
    said = [finding(a, noisier * b, copying=c, parameters=1e12).verdict for a, b, *c in draws]
    assert 0.02 < np.mean([word != "can't tell" for word in said]) < 0.07


@pytest.mark.parametrize(
    ("baseline", "arm", "tries", "lost"),
    [
        ([1.0], [1.0], [1, 1], False),
        ([1.0], [0.0, 1.0], [1, 2], False),  # a late jump
        ([1.0], [0.0, 0.1], [1, 2], True),
        ([1.0], [0.5, 0.6], [1, 2], False),  # kept in part
        ([0.0, 1.0], [0.0, 0.0, 1.0], [2, 3], False),
        ([0.0, 1.0], [0.0, 0.0, 0.0], [2, 3], True),
        ([0.0, 0.0], [0.0, 0.0], [2, 2], False),
    ],
)
def test_a_skill_is_lost_only_after_a_longer_try(baseline, arm, tries, lost, monkeypatch):
    trained = set()

    def attempt(_, side, number):
        key = side, number
        return SimpleNamespace(key=key, status=lambda: "finished" if key in trained else "new")

    monkeypatch.setattr(side_runs.SkillTest, "attempt", attempt)
    monkeypatch.setattr(side_runs, "accuracy_of", lambda c: (baseline, arm)[c.key[0]][c.key[1]])
    test = side_runs.SkillTest("recall", [], Path())
    while cells := test.next_tries():
        trained.update(cell.key for cell in cells)
    assert [len(test.finished(side)) for side in (0, 1)] == tries
    assert (test.lost_by(0), test.lost_by(1)) == (False, lost)


@pytest.fixture
def trained(monkeypatch, in_process):
    """Real runs of two steps, whose scores are then replaced: a window lowers the loss but loses
    the skills, and the loss falls by 0.1 for each e-fold of the steps or of the MLP's width."""
    real, folders = trainer.train, []
    runs.write_jsonl("other.jsonl", [f"another text, number {n} " * 9 for n in range(200)])
    monkeypatch.setattr("xsagpt.training.run.check_before_training", lambda s: None)
    monkeypatch.setattr("xsagpt.runs.outcome.check_trained", lambda *_: "")
    monkeypatch.setattr(pace, "time_steps", lambda plan, rounds: [[1, 2, 1], [1.5, 3, 1.5]])

    def train(s, world, stop):
        folders.append(Path(s.out_dir))
        status, path = real(s, world, stop), Path(s.out_dir, "metrics.jsonl")
        *rows, last = map(json.loads, path.read_text().splitlines())
        loss = 3 - 0.1 * math.log(s.max_iters * (s.mlp_width or 32) / 32)
        loss -= (0.02 + 1e-4 * s.seed) * (s.attn_mode == "gate" or bool(s.window))
        last |= {"val_loss": loss, "val_parts": [loss] * 2, "val_accuracy": 0.1 if s.window else 1}
        last |= {"new_tokens_loss": loss - 1, "new_tokens_parts": [loss - 1] * 2, "copying_loss": 1}
        path.write_text("".join(json.dumps(row) + "\n" for row in [*rows, last]))
        return status

    monkeypatch.setattr(trainer, "train", train)
    return folders


@pytest.mark.slow
def test_a_whole_verdict_and_the_next_idea(trained, drawn, capsys):
    assert command.main(["gate", *SMALL, "--json=v.json"]) == 0
    said = read_json(Path("v.json"))
    assert capsys.readouterr().out.splitlines()[-1] == said["paragraph"]
    assert (said["verdict"], said["seeds"]) == ("better", 4)
    assert said["decided_by"] == "new_tokens_loss"
    assert said["margin"] == pytest.approx(-0.02025)
    seeds = {text["dataset"]: list(text["by_seed"]) for text in said["texts"]}
    assert seeds == {"corpus.jsonl": ["1", "3"], "other.jsonl": ["2", "4"]}
    time = said["costs"]["seconds"]
    assert (time["ratio"], time["verdict"]) == (pytest.approx(1.5), "worse")
    assert time["margin"] == pytest.approx(-0.02025 + 0.1 * math.log(1.5))
    assert said["costs"]["parameters"]["verdict"] == "better"
    for words_in_it in ("at equal time the gain is gone", "parameters the gain is still there"):
        assert words_in_it in said["paragraph"]
    assert "from which these runs differ" in said["paragraph"].rpartition(". ")[2]
    (on_skill,) = (folder for folder in trained if "gate,run=copy" in folder.name)
    start = read_json(on_skill / "config.json")["settings"]["init_from"]
    assert start.endswith("text-1/attn_mode=gate,seed=1")
    page = Path(said["report"]).read_text()
    assert "## Skills" in page and "(verdict.png)" in page
    ((low, _), (high, _)) = drawn["verdict.png"][0].containers[0].lines[2][0].get_segments()[0]
    assert [low, high] == pytest.approx(said["interval"])

    trained.clear()
    assert command.main(["sa,window=2", *SMALL, "--json=v.json"]) == 0
    assert trained and all("window" in folder.name for folder in trained)
    said = read_json(Path("v.json"))
    assert said["verdict"] == "worse" and said["margin"] < 0
    assert "since sa,window=2 does not learn to recall" in said["paragraph"]
    trained.clear()
    assert command.main(["gate", *SMALL]) == 0 and not trained


def test_the_users_text_comes_first_and_keeps_its_own_settings():
    def texts(*argv):
        sweeps = planned("gate", *argv).texts
        return [(sweep.settings.dataset, sweep.settings.text_column) for sweep in sweeps]

    mine = ["--dataset=corpus.jsonl", "--text_column=text"]
    assert texts(*mine) == [("corpus.jsonl", "text"), ("stdlib", None)]
    assert texts() == [("stdlib-prose", None), ("stdlib", None)]
    assert texts("--dataset=stdlib") == [("stdlib", None), ("stdlib-prose", None)]
    assert texts(*mine, "--second_dataset=off") == [("corpus.jsonl", "text")]
    long = planned("gate", *mine, "--max_iters=100000")
    assert len(long.texts) == 1 and "too short to be a second text" in long.remarks[0]
    for flags, message in (
        (["--dataset=stdlib", "--second_dataset=stdlib"], "is the first text"),
        (["--recipe=modern", "--second_dataset=stdlib"], "has one text"),
        (["--dataset=skill:copy"], "needs text"),
        (["--split_repeats=False"], "needs the loss on new tokens"),
        (["--hours=0"], "must be positive"),
    ):
        with pytest.raises(SettingError, match=message):
            planned("gate", *flags)


def test_it_tunes_only_when_asked():
    assert planned("gate").texts[0].tuning is None
    for flag, middle in (("--tune_seeds=101", 0.014), ("--learning_rate=0.02", 0.02)):
        rates = {"learning_rate": [middle / 2, middle, 2 * middle]}
        assert [sweep.tuning.values for sweep in planned("gate", flag).texts] == [rates] * 2


def test_a_mixer_without_key_shift_is_compared_without_it():
    page = (runs.ROOT / "docs/new-variant.md").read_text()
    mixer = "class MovingAverage" + page.split("class MovingAverage")[1].split("```")[0]
    imports = "import torch\nfrom torch import nn\nfrom xsagpt.model import Mixer, Option\n"
    Path("average.py").write_text(imports + mixer)
    plan = planned("average.py")
    assert not any(cell.settings.key_shift for cell in plan.cells)
    assert plan.remarks == ["Neither arm has key_shift, since average.py does not use it."]
    for mode in ("mla", "delta"):
        assert all(cell.settings.key_shift for cell in planned(mode).cells)


@pytest.fixture
def paces(monkeypatch):
    """A machine that takes 0.15 s for a step of the default size. Lists the widths timed."""
    timed = []

    def seconds_per_flop(plan):
        timed.append(plan.cells[0].settings.n_embd)
        return {"sa": 3.7e-11, "gate": 3.7e-11}

    monkeypatch.setattr(pace, "seconds_per_flop", seconds_per_flop)
    monkeypatch.setattr(pace, "slots", lambda plan: [{}, {}])
    monkeypatch.setattr(protocol, "ignores_key_shift", lambda config: False)
    return timed


@pytest.mark.slow
def test_more_hours_buy_length_then_seeds_then_size(paces):
    def fitted(budget, *flags):
        plan, found = hours.fitted(read_command(["gate", *flags]), budget)
        assert 0.3 * budget < pace.hours(plan, pace.expected_cells(plan), found) <= budget
        s = plan.cells[0].settings
        assert s.head_dim == 64
        return s.n_embd, s.max_iters, plan.request.options.seeds

    assert fitted(0.11)[1] < 400
    assert fitted(0.3)[:2] == (64, 400)
    assert fitted(4, "--dataset=fineweb10b")[0] == paces[-1] > 64
    assert hours.levels(read_command(["gate"]))[-1].get("n_embd", 64) < 128  # too little text
    assert fitted(1, "--seeds=6")[2] == 6 and fitted(0.6, "--max_iters=300")[1] == 300
    paces.clear()
    assert fitted(0.3)[:2] == (64, 400) and not paces  # the choice was kept
    with pytest.raises(SettingError, match="too little"):
        fitted(0.001)


def test_a_dry_run_says_the_hours_and_writes_nothing(paces, capsys):
    assert command.main(["gate", "--dry_run", "--hours=0.3"]) == 0
    last = capsys.readouterr().out.splitlines()[-1]
    assert 0.2 < float(last.split("about ")[1].split()[0]) <= 0.3 and not Path("out").exists()


def test_the_installed_prose_is_english_and_never_repeats_a_paragraph():
    source = '"""One two three.\n\nFour five six."""\n# a comment, on\n# two lines\nx = "# no"\n'
    found = [" ".join(text.split()) for text in stdlib.english_in(source)]
    assert found == ["One two three.", "Four five six.", "a comment, on two lines"]
    rows = stdlib.prose_file().read_text().splitlines()
    paragraphs = [line for row in rows for line in json.loads(row)["text"].split("\n")]
    assert len(set(paragraphs)) == len(paragraphs) > 10_000
    tokenizer, text = Tokenizer("python-1k"), "\n".join(paragraphs[:300]) + " 日本語 🙂"
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text and len(ids) < len(text) / 2 and ids.max() < 1023


def test_the_track_record_is_the_score_of_the_kept_answers():
    answers = json.loads((runs.ROOT / "docs/results/answers.json").read_text())
    assert [(row["change"], row["mode"], row["known"]) for row in answers] == known_answers.KNOWN
    assert known_answers.score(answers) == read_json(words.TRACK_RECORD)
    always = known_answers.score([row | {"verdict": "better"} for row in answers])
    assert (always["right"], always["opposite"]) == (8, 4)
    assert known_answers.score([row | {"verdict": "can't tell"} for row in answers])["right"] == 3
