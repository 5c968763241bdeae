"""A checkpoint that has been taken out of its run's folder, or is given another idea."""

import json
import shutil
from pathlib import Path

import pytest

import xsagpt
from tests.models import tokens
from tests.runs import train
from xsagpt.model import ATTENTION
from xsagpt.runs import checkpoint
from xsagpt.system.console import UserError
from xsagpt.system.files import digest

IDEA = """
from xsagpt.model import Attention

class Louder(Attention):
    def change_qkv(self, q, k, v, inputs):
        return q, k, 2 * v
"""


def bare_checkpoint(mode, older=False):
    Path("louder.py").write_text(IDEA)
    (folder,) = checkpoint.list_checkpoints(Path(train(attn_mode=mode, max_iters=1)))[-1:]
    shutil.copytree(folder, "bare")
    if older:  # as 0.3.0 wrote it
        manifest = checkpoint.read_manifest(folder)
        manifest.pop("code", None)
        Path("bare/checkpoint.json").write_text(
            json.dumps(manifest | {"xxh3_128": digest(manifest)})
        )
    return xsagpt.load("out")(tokens(1, 9))[0]


def test_a_bare_checkpoint_knows_that_its_idea_was_edited(capsys):
    expected = bare_checkpoint("louder.py")
    assert xsagpt.load("bare")(tokens(1, 9))[0].equal(expected)
    assert "cannot be checked" not in capsys.readouterr().err
    Path("louder.py").write_text(IDEA.replace("2 * v", "30 * v"))
    ATTENTION.forget_edited()
    with pytest.raises(UserError, match="bare is not known to fit.*has been edited"):
        xsagpt.load("bare")


def test_an_older_one_that_names_an_idea_file_is_used_only_on_request(monkeypatch):
    expected = bare_checkpoint("louder.py", older=True)
    with pytest.raises(UserError, match="needs louder.py.*XSAGPT_CODE=current"):
        xsagpt.load("bare")
    monkeypatch.setenv("XSAGPT_CODE", "current")
    assert xsagpt.load("bare")(tokens(1, 9))[0].equal(expected)


def test_an_older_one_of_a_shipped_mode_opens(capsys):
    expected = bare_checkpoint("xsa", older=True)
    assert xsagpt.load("bare")(tokens(1, 9))[0].equal(expected)
    assert "its code cannot be checked" in capsys.readouterr().err


def test_init_from_takes_on_or_off_an_idea_that_changes_no_logit():
    idx, start = tokens(1, 9), {"max_iters": 0}
    expected = xsagpt.load(train("plain", max_iters=2))(idx)[0]
    train("on", init_from="plain", idea="z_loss", **start)
    train("off", init_from="on", idea=None, **start)
    for name, idea in (("on", "z_loss"), ("off", None)):
        model = xsagpt.load(name)
        assert model.config.idea == idea and model(idx)[0].equal(expected)
    Path("louder.py").write_text(IDEA)
    with pytest.raises(UserError, match="starts by changing nothing"):
        train("other", init_from="plain", idea="louder.py", **start)
