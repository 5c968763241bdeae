"""What a verdict trains: two texts, skills, costs and --hours; and its track record."""

import json
import math
import re
import shutil
from pathlib import Path

import pytest

from scripts import known_answers
from tests import runs
from tests.sweeps import DRAW, drawn, in_process, no_plots, planned  # noqa: F401
from xsagpt import train as trainer
from xsagpt.corpus import stdlib
from xsagpt.eval import report
from xsagpt.study import figures
from xsagpt.system.console import SettingError
from xsagpt.system.files import read_json
from xsagpt.tokens.tokenizer import Tokenizer
from xsagpt.verdict import answer, command, hours, pace, protocol, side_runs
from xsagpt.verdict.options import read_command

WHOLE = runs.flags(n_layer=1, n_embd=8, head_dim=4, max_iters=2, tokens_per_step=32, eval_tokens=32)
WHOLE += ["--final_eval_tokens=64", "--second_dataset=other.jsonl", "--seeds=4", "--confirm=False"]
WHOLE += ["--recipe=strong", "--side_runs"]
WHOLE = [flag for flag in WHOLE if not flag.startswith("--learning_rate")]


@pytest.fixture
def trained(monkeypatch, in_process):
    """Real runs of two steps, whose scores are then replaced: a window lowers the loss but loses
    the skills, and the loss falls by 0.1 for each e-fold of the steps or of the MLP's width."""
    real, folders = trainer.train, []
    runs.write_jsonl("other.jsonl", [f"another text, number {n} " * 9 for n in range(200)])
    monkeypatch.setattr("xsagpt.training.run.check_before_training", lambda s: None)
    monkeypatch.setattr("xsagpt.runs.outcome.check_trained", lambda *_: "")
    monkeypatch.setattr(pace, "time_steps", lambda plan, pair, rounds: [[1.5, 3, 1.5], [1, 2, 1]])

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
def test_a_whole_verdict_and_the_next_idea(trained, drawn, capsys, monkeypatch):
    monkeypatch.setattr(figures, "draw", DRAW)
    assert command.main(["gate", *WHOLE, "--json=v.json"]) == 0
    said = read_json(Path("v.json"))
    assert capsys.readouterr().out.endswith(f"\n{said['paragraph']}\n")
    assert (said["status"], said["verdict"], said["seeds"]) == ("finished", "better", 4)
    assert said["decided_by"] == "new_tokens_loss"
    assert said["margin"] == pytest.approx(-0.02025)
    seeds = {text["dataset"]: list(text["by_seed"]) for text in said["texts"]}
    assert seeds == {"corpus.jsonl": ["1", "3"], "other.jsonl": ["2", "4"]}
    time = said["costs"]["seconds"]
    assert time["ratio"] == said["time_ratio"] == pytest.approx(1.5)
    assert time["margin"] == pytest.approx(-0.02025 + 0.1 * math.log(1.5))
    size = said["costs"]["parameters"]  # an MLP twice as wide has 1280 weights for 768
    gained = 0.1 * math.log(2) * math.log(784 / 768) / math.log(1280 / 768)
    assert size["margin"] == pytest.approx(-0.02025 + gained)
    line, _, table, record = said["paragraph"].split("\n\n")
    assert line == "gate: better (better than the strong recipe)."
    assert "+50.0%" in table and "of the default protocol" in record
    (on_skill,) = (folder for folder in trained if "gate,recipe=strong,run=copy" in folder.name)
    start = read_json(on_skill / "config.json")["settings"]["init_from"]
    assert start.endswith("text-1/attn_mode=gate,recipe=strong,seed=1")
    assert said["paragraph"] in Path(said["report"]).read_text()
    ((low, _), (high, _)) = drawn["verdict.png"][0].containers[0].lines[2][0].get_segments()[0]
    assert [low, high] == pytest.approx(said["interval"])

    trained.clear()
    assert command.main(["sa,window=2", *WHOLE, "--json=w.json"]) == 0
    assert trained and all("window" in folder.name for folder in trained)
    lost = read_json(Path("w.json"))
    assert (lost["verdict"], lost["decided_by"]) == ("worse", "skills") and lost["margin"] < 0
    assert "sa,window=2 does not learn to recall or copy" in lost["sentence"]
    assert re.search(r"100% after 2 steps +\| 10% after 50 steps +\| lost", lost["paragraph"])
    trained.clear()
    assert command.main(["gate", *WHOLE]) == 0 and not trained

    root = Path(said["report"]).parents[2]
    report.main([str(root)])
    for c, alone in zip(read_json(root / "report.json")["comparisons"], (said, lost), strict=True):
        assert all(c[key] == alone[key] for key in ("verdict", "p", "skills", "costs", "sentence"))

    shutil.rmtree(root / "skills")
    shutil.rmtree(root / "text-1/attn_mode=gate,recipe=strong,seed=1/checkpoints")
    assert command.main(["gate", *WHOLE, "--json=w.json"]) == 0
    assert [run.name for run in trained if run.parent.name != "skills"] == [
        "attn_mode=gate,recipe=strong,seed=1"
    ]
    assert read_json(Path("w.json"))["margin"] == said["margin"]


@pytest.mark.parametrize(
    ("baseline", "arm", "tries", "lost"),
    [
        ([1.0], [1.0], [1, 1], False),
        ([1.0], [0.0, 1.0], [1, 2], False),  # a late jump
        ([1.0], [0.0, 0.1, 1.0], [1, 3], False),
        ([1.0], [0.0, 0.1, 0.1], [1, 3], True),
        ([1.0], [0.5, 0.6, 0.6], [1, 3], False),  # kept in part
        ([0.0, 1.0], [0.0, 0.0, 1.0], [2, 3], False),
        ([0.0, 1.0], [0.0, 0.0, 0.0], [2, 3], True),
        ([0.0, 0.0], [0.0, 0.0], [2, 2], False),
    ],
)
def test_a_skill_is_lost_only_after_a_longer_try(baseline, arm, tries, lost):
    done = [[], []]
    while sides := [i for i in (0, 1) if side_runs.needs_another(done[i], done[1 - i])]:
        for side in sides:
            done[side].append((baseline, arm)[side][len(done[side])])
    assert [len(each) for each in done] == tries
    assert (side_runs.has_lost(*done), side_runs.has_lost(*done[::-1])) == (False, lost)


def test_the_options_of_a_verdict(capsys):
    ladder = planned("xsa", "--ladder")
    assert sorted({cell.settings.n_embd for cell in ladder.cells}) == [48, 64, 96]
    for arguments, message in (
        ([], "name the idea"),
        (["sa"], "is the baseline.*--against=HEAD"),
        (["gat"], "gate"),
        (["sa,qk_norm=True"], "is the baseline: the recipe gives both"),
        (["sa,tokens_per_step=4096"], "1,228,800 tokens, and the baseline 614,400.*max_iters=150"),
        (["gate", "--recipe=modern"], "xsagpt report FOLDER"),
        (["gate", "--model_check=False"], "a leak would look like a gain"),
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
            command.main(arguments)
    assert not Path("out").exists()


def test_scoring_and_length_suit_the_size(capsys, monkeypatch):
    monkeypatch.setattr(pace, "can_be_timed", lambda pair: False)

    def sized(*files, **flags):
        return planned("xsa", *files, *(f"--{k}={v}" for k, v in flags.items())).texts[0].settings

    s = sized("base/124m")
    assert s.max_iters * s.step_tokens == pytest.approx(20 * 12 * 12 * 768**2, rel=1e-3)
    assert s.final_eval_tokens == s.eval_tokens == 10_485_760
    assert s.warmup_iters < s.max_iters / 20 and s.eval_interval < s.max_iters / 5
    Path("mine.py").write_text("extends = 'xsa_124m'\nmax_iters = 900\nfinal_eval_tokens = 4096")
    s = sized("mine.py")
    assert (s.max_iters, s.warmup_iters, s.final_eval_tokens) == (900, 30, 4096)
    assert sized("base/124m", warmup_iters=7).warmup_iters == 7
    assert sized(eval_tokens=2**20).final_eval_tokens == 2**20
    s = sized()
    assert (s.max_iters, s.warmup_iters, s.final_eval_tokens) == (300, 20, 65_536)

    command.main(["xsa", "--n_embd=512", "--seeds=2", "--dry_run"])
    said = capsys.readouterr()
    assert "less than one token for each parameter" in said.err and "--array" not in said.out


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
        (["--dataset=skill:copy"], "needs text"),
        (["--split_repeats=False"], "needs the loss on new tokens"),
        (["--hours=0"], "must be positive"),
    ):
        with pytest.raises(SettingError, match=message):
            planned("gate", *flags)


def test_an_idea_of_another_part_is_an_arm_with_the_same_baseline():
    Path("leaky.py").write_text(
        "from xsagpt.model import MLP, Option\nclass Leaky(MLP):\n    slope: Option[float] = 0.5\n"
        "    def forward(self, x, inputs):\n        return self.slope * x\n"
    )
    baseline, arm, *_ = planned("leaky.py", "--slope=0.25").cells
    assert (arm.settings.idea, arm.settings.options) == ("leaky.py", {"slope": 0.25})
    assert (baseline.settings.idea, baseline.folder) == (None, planned("xsa").cells[0].folder)


def test_it_tunes_when_asked_or_when_the_arms_learn_differently():
    for argv in (
        ["gate"],
        ["normuon", "--tune={}"],
        ["normuon,learning_rate=0.02"],
        ["normuon+gate", "--against=normuon"],
    ):
        assert planned(*argv).texts[0].tuning is None
    for argv in (
        ["normuon"],
        ["sqrt_decay"],
        ["sa,beta2=0.99"],
        ["sa", "--against=sa,optimizer=adamw"],
        ["normuon,row_beta=0.9", "--against=normuon"],
    ):
        assert planned(*argv).texts[0].tuning.values == {"learning_rate": [0.007, 0.014, 0.028]}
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
    assert plan.remarks == ["neither arm has key_shift, since average.py does not use it"]
    for mode in ("mla", "delta"):
        assert all(cell.settings.key_shift for cell in planned(mode).cells)


@pytest.fixture
def paces(monkeypatch):
    """A machine that does 27 GFLOP/s. Lists the widths timed."""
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
        (plan,), found = hours.fitted(read_command(["gate", "--recipe=strong", *flags]), budget)
        assert 0.3 * budget < pace.hours(plan, pace.expected_cells(plan), found) <= budget
        s = plan.cells[0].settings
        assert s.head_dim == (32 if s.n_embd == 32 else 64)
        return s.n_embd, s.max_iters, plan.request.options.seeds

    assert fitted(0.045)[1] < 300
    assert fitted(0.08)[:2] == (32, 300)
    assert fitted(4, "--dataset=fineweb10b")[0] == paces[-1] > 64
    assert hours.levels(read_command(["gate"]))[-1].get("n_embd", 64) < 128  # too little text
    assert fitted(0.3, "--seeds=6")[2] == 6 and fitted(0.3, "--max_iters=400")[1] == 400
    paces.clear()
    assert fitted(0.08)[:2] == (32, 300) and not paces  # the choice was kept
    with pytest.raises(SettingError, match="too little"):
        fitted(0.001)


@pytest.mark.slow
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
    asked = [case[:3] for case in known_answers.IN_VIEW + known_answers.UNSEEN]
    assert [(row["change"], row["mode"], row["known"]) for row in answers] == asked
    assert known_answers.score(answers) == read_json(answer.TRACK_RECORD)
    always = known_answers.score([row | {"verdict": "better"} for row in answers])
    assert (always["right"], always["opposite"]) == (12, 6)
    leaning = known_answers.score([r | {"verdict": "can't tell", "lean": "worse"} for r in answers])
    assert (leaning["right"], leaning["leans"]) == (5, {"cases": 18, "right": 6})
