"""The verdict that release 0.3.0 stored reports the same losses, and trains nothing."""

import shutil
import tarfile
from pathlib import Path

import pytest

from tests import runs
from tests.sweeps import in_process, no_plots  # noqa: F401
from xsagpt import train as trainer
from xsagpt.eval import report
from xsagpt.system.files import read_json
from xsagpt.verdict import command, pace, protocol

ROOT = Path("out/verdict/shifted-corpus.jsonl-19fd85f5")


@pytest.fixture
def stored(monkeypatch, in_process):
    """Its command, and what that wrote. The folder's name digests the texts' paths in /project."""
    with tarfile.open(runs.ROOT / "tests/stored/verdict-3.tar.xz") as archive:
        archive.extractall(filter="data")
    monkeypatch.setattr(protocol, "locate_weights", lambda name: f"/project/{name}")
    monkeypatch.setattr(pace, "time_steps", lambda plan, pair, rounds: [[1.1, 1.2], [1, 1]])
    return Path("arguments.txt").read_text().split(), read_json(Path("verdict.json"))


def assert_same(now, then):
    assert (now["verdict"], now["decided_by"]) == (then["verdict"], then["decided_by"])
    for ours, theirs in zip(now["texts"], then["texts"], strict=True):
        assert (ours["dataset"], ours["by_seed"]) == (theirs["dataset"], theirs["by_seed"])
    for key in ("new_tokens_loss", "copying_loss"):
        for figure in ("margin", "half_width"):
            assert now[key][figure] == pytest.approx(then[key][figure])
    assert now["p"] == pytest.approx(then["new_tokens_loss"]["p"])
    assert now["val_loss"]["margin"] == pytest.approx(then["margin"])
    assert now["val_loss"]["p"] == pytest.approx(then["p"])
    assert [{key: s[key] for key in then["skills"][0]} for s in now["skills"]] == then["skills"]


def test_it_is_reported_by_its_folder_and_by_its_command(stored, monkeypatch):
    argv, then = stored
    monkeypatch.setattr(trainer, "train", lambda s, *_: pytest.fail(f"{s.out_dir} was trained"))
    report.main([str(ROOT)])
    assert_same(*read_json(ROOT / "report.json")["comparisons"], then)
    assert command.main(argv) == 0
    now = read_json(Path("verdict.json"))
    assert_same(now, then)
    assert now["report"] == then["report"] and then.keys() < now.keys()
    assert "seconds" in now["costs"]  # from the stored yardsticks


@pytest.mark.slow
def test_a_new_arm_gets_a_baseline_of_todays_and_the_old_one_is_kept(stored):
    argv, _ = stored
    old = (ROOT / "text-1/attn_mode=sa,seed=1/metrics.jsonl").read_bytes()
    assert command.main(["sink_logit", *argv[1:]]) == 0
    assert read_json(Path("verdict.json"))["notes"][:-1] == []  # the last is on the skills
    assert (ROOT / "text-1/attn_mode=sa,seed=1/metrics.jsonl").read_bytes() == old
    (todays,) = ROOT.parent.glob(f"{ROOT.name}-*")
    for kind in ("text-1", "text-2", "skills", "yardsticks"):
        assert list((todays / kind).glob("attn_mode=sa,*"))


def test_the_folder_of_a_superseded_protocol_is_reported():
    """--recipe=modern and paper wrote a tuned sweep, with a folder of reports."""
    root = shutil.copytree(runs.ROOT / "tests/stored/tuned-2", Path("modern-corpus-0"))
    (root / "reports").mkdir()
    report.main([str(root)])
    (c,) = read_json(root / "report.json")["comparisons"]
    stored = [runs.column(root / f"attn_mode={m},seed=1", "val_loss")[-1] for m in ("gate", "sa")]
    assert c["by_seed"]["1"] == stored and c["decided_by"] == "val_loss"
