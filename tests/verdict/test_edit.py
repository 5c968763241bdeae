"""An edit against a commit: what is refused, and a verdict from each arm's own code."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

import xsagpt
from tests import runs
from tests.sweeps import SMALL
from xsagpt import train as trainer
from xsagpt.configurator import Settings
from xsagpt.settings.arguments import read_arguments
from xsagpt.source import code
from xsagpt.study import watch
from xsagpt.study.results import Run
from xsagpt.system.console import SettingError, UserError
from xsagpt.system.files import read_json
from xsagpt.verdict import baseline, command, side
from xsagpt.verdict.commits import unused_additions
from xsagpt.verdict.options import read_command

FLAGS = runs.flags(**SMALL | {"max_iters": 3}, final_eval_tokens=64, block_size=8)
FLAGS = [flag for flag in FLAGS if not flag.startswith("--learning_rate")]
FLAGS += ["--recipe=strong", "--seeds=2", "--second_dataset=off", "--jobs=1", "--json=v.json"]


def git(*arguments):
    who = ["-c", "user.name=a test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", "-C", "clone", *who, *arguments], check=True, capture_output=True)


def change(file, old, new):
    text = (path := Path("clone", file)).read_text()
    assert old in text
    path.write_text(text.replace(old, new))


@pytest.fixture
def clone(monkeypatch):
    """This process's code, committed. A later commit there differs from it by an edit."""
    for name, content in code.RUNNING.items():
        path = Path("clone", "xsagpt" * (xsagpt.PACKAGE / name).exists(), name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    git("init")
    git("add", "-A")
    git("commit", "-m", "first")
    monkeypatch.setattr(xsagpt, "TOP", Path("clone").resolve())


def refused(message, *argv):
    with pytest.raises((UserError, SettingError), match=message):
        command.main([*FLAGS, "--against=HEAD", *argv])
    assert read_json(Path("v.json"))["status"] == "failed" and not Path("out").exists()


def test_what_cannot_be_judged_is_named(clone, monkeypatch):
    refused("no difference from commit")
    refused("git knows no such commit", "--against=HEAD~1")
    git("branch", "gate")
    refused("both an idea and a name in git", "xsa", "--against=gate")
    assert baseline.chosen(read_command(["xsa", "--against=idea:gate"]))[0].names == ("xsa", "gate")
    change("xsagpt/training/scoring.py", "WIDE_TOKENS = 1024", "WIDE_TOKENS = 8")
    git("commit", "-am", "other scoring")
    refused("training/scoring.py differs .* the same data, scoring")
    git("rm", "xsagpt/training/scoring.py")
    git("commit", "-m", "no scoring")
    refused("too old")
    Path("clone/.git").rename("elsewhere")
    refused("not in a git repository")
    monkeypatch.setenv("PATH", "")
    refused("git is not installed")
    monkeypatch.setattr(xsagpt, "TOP", xsagpt.PACKAGE)
    refused("an installed copy")


@pytest.mark.slow
def test_a_preset_may_not_change_the_tokens(clone):
    change("config/study/verdict_shifted.py", "split_repeats", "val_fraction = 0.2\nsplit_repeats")
    git("commit", "-am", "other held-out text")
    refused("the edit makes val_fraction=None, and commit .* has 0.2")


@pytest.mark.slow
def test_an_edited_idea_counts_only_where_it_is_used(clone, monkeypatch):
    monkeypatch.setattr(xsagpt.verdict.commits, "as_in", lambda old, _: old / "ideas/gate.py")
    change("ideas/gate.py", "\nclass ", "\nEARLIER = 1\n\n\nclass ")
    git("commit", "-am", "another gate")
    refused("no difference .* does not use the edit in ideas/gate.py")
    assert command.main(["gate", *FLAGS, "--against=HEAD", "--dry_run"]) == 0


def twice(step, run, parts, tokens, *rest):
    step(parts, tokens, *rest)
    return step(parts, tokens, *rest)


def held_out(step, run, parts, tokens, *rest):
    return step(parts, run.task.validation.regular[: len(tokens)], *rest)


def two_batches(step, run, parts, tokens, *rest):
    step(parts, tokens, *rest)
    return step(parts, rest[-1].next_batch(False).tokens, *rest)


@pytest.mark.parametrize("mistake", [twice, held_out, two_batches])
def test_a_loop_that_reads_more_is_stopped(mistake, monkeypatch):
    loop, step = trainer.loop, trainer.train_step

    def edited(run, *rest):
        monkeypatch.setattr(trainer, "train_step", partial(mistake, step, run))
        loop(run, *rest)

    monkeypatch.setattr(trainer, "launch", watch.watching(trainer.launch))
    monkeypatch.setattr(trainer, "loop", edited)
    with pytest.raises(UserError, match="more batches" if mistake is two_batches else "twice, or"):
        runs.train(tokens_per_step=64)


def test_a_loop_that_logs_another_score_is_refused(monkeypatch):
    def settled(folder):
        return side.settled(
            Run(folder, {}), read_arguments(Settings, runs.flags(out_dir=folder), "")
        )

    honest = runs.train("honest")
    assert settled(honest).final == pytest.approx(runs.column(honest, "val_loss")[-1], abs=1e-6)
    evaluate = trainer.evaluate
    monkeypatch.setattr(trainer, "evaluate", lambda *a, **k: evaluate(*a, **k) - 0.01)
    with pytest.raises(UserError, match="but its saved weights score"):
        settled(runs.train("flattered"))


@pytest.mark.slow
def test_an_edit_of_the_step_gets_a_verdict_and_its_baseline_is_kept(clone):
    def verdict(*argv):
        environment = os.environ | {"PYTHONPATH": str(Path("clone").resolve())}
        python = [sys.executable, "-m", "xsagpt", "verdict", *argv, *FLAGS]
        subprocess.run(python, env=environment, check=True)
        return read_json(Path("v.json"))

    line = "    lr = optimizer.schedule.rate(step)\n"
    change("train.py", line, f"{line}    if step < 100:\n        lr = 30 * lr\n    assert lr > 0\n")
    edited = Path("clone/train.py").read_bytes()
    said = verdict("--against=HEAD")
    assert (said["status"], said["arm"], said["time_ratio"]) == ("finished", "the edit", None)
    assert said["margin"] > 0.1 and "+        lr = 30 * lr" in Path(said["report"]).read_text()
    assert Path("clone/train.py").read_bytes() == edited
    git("diff", "--cached", "--exit-code")
    rates = {path: runs.column(path, "lr")[0] for path in Path().glob("out/verdict/*/*,seed=1")}
    plain, faster = sorted(rates, key=rates.get)
    assert rates[faster] == pytest.approx(30 * rates[plain])
    (row,) = map(json.loads, Path("out/verdict/ledger.jsonl").read_text().splitlines())
    assert (row["tried"], row["first"]["margin"]) == ("edit of train.py", said["margin"])

    git("checkout", "train.py")
    dry = [sys.executable, "-m", "xsagpt", "verdict", "xsa", *FLAGS, "--dry_run"]
    listed = subprocess.run(dry, env=os.environ | {"PYTHONPATH": "clone"}, capture_output=True)
    assert listed.stdout.count(b"| finished") == 2


def test_a_new_file_is_part_of_the_edit_only_if_the_edit_names_it():
    old = {"train.py": b""}
    new = {"train.py": b"import extra", "extra.py": b"x = 1", "squared.py": b"y = 2"}
    assert unused_additions(old, new, list(new)) == {"squared.py"}
