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
from xsagpt.verdict import command

ROOT = Path("out/verdict/shifted-corpus.jsonl-19fd85f5")


@pytest.fixture
def stored(monkeypatch, in_process):
    """Its command, and what that wrote."""
    with tarfile.open(runs.ROOT / "tests/stored/verdict-3.tar.xz") as archive:
        archive.extractall(filter="data")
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


def test_it_is_reported_by_its_folder(stored, monkeypatch):
    _, then = stored
    monkeypatch.setattr(trainer, "train", lambda s, *_: pytest.fail(f"{s.out_dir} was trained"))
    report.main([str(ROOT)])
    assert_same(*read_json(ROOT / "report.json")["comparisons"], then)


@pytest.mark.slow
def test_its_command_now_has_two_recipes_and_leaves_the_old_runs_alone(stored):
    argv, then = stored
    old = runs.snapshot(ROOT)
    assert command.main(argv) == 0
    now = read_json(Path("verdict.json"))
    assert list(now["recipes"]) == ["plain", "strong"] and then.keys() < now.keys()
    assert runs.snapshot(ROOT) == old


def test_the_folder_of_a_superseded_protocol_is_reported():
    """--recipe=modern and paper wrote a tuned sweep, with a folder of reports."""
    root = shutil.copytree(runs.ROOT / "tests/stored/tuned-2", Path("modern-corpus-0"))
    (root / "reports").mkdir()
    report.main([str(root)])
    (c,) = read_json(root / "report.json")["comparisons"]
    stored = [runs.column(root / f"attn_mode={m},seed=1", "val_loss")[-1] for m in ("gate", "sa")]
    assert c["by_seed"]["1"] == stored and c["decided_by"] == "val_loss"
