"""The ledger, the winners that it keeps, and the config files that lead on from a verdict."""

import shlex
from pathlib import Path

import numpy as np
import pytest

from tests import runs
from tests.false_verdicts import any_kept
from tests.sweeps import SMALL, drawn, in_process, no_plots, simulate, untimed  # noqa: F401
from xsagpt.configurator import Settings
from xsagpt.eval import report
from xsagpt.settings.arguments import read_arguments
from xsagpt.settings.plugins import build_settings
from xsagpt.source import code
from xsagpt.system.console import SettingError
from xsagpt.system.files import read_json
from xsagpt.verdict import baseline, command, ledger, scoreboard
from xsagpt.verdict.options import read_command

pytestmark = pytest.mark.usefixtures("in_process", "untimed")
FLAGS = runs.flags(**SMALL, final_eval_tokens=32, block_size=8)
FLAGS = [flag for flag in FLAGS if not flag.startswith("--learning_rate")]
FLAGS += ["--recipe=strong", "--seeds=2", "--second_dataset=off", "--json=v.json"]
LEAKY = """from xsagpt.model import MLP, Option
class Leaky(MLP):
    slope: Option[float] = 0.5
    def forward(self, x, inputs):
        return self.slope * super().forward(x, inputs)
"""


def loss(s):
    """leaky.py gains in every seed, and a window only in the first two."""
    gain = bool(s.idea) + bool(s.window and s.seed < 3)
    return 3 - gain * (0.05 + 1e-5 * (s.seed % 2))


def judge(*argv):
    assert command.main([*argv, *FLAGS]) == 0
    return read_json(Path("v.json"))


def arms(*argv):
    return baseline.chosen(read_command([*FLAGS, *argv]))[0].names


def test_a_winner_is_confirmed_kept_and_stacked_on(simulate, drawn, capsys, monkeypatch):
    trained = simulate(loss)
    Path("leaky.py").write_text(LEAKY)
    first = judge("leaky.py", "--slope=0.25")
    assert (first["verdict"], first["seeds"], first["outcome"]) == ("better", 2, "kept")
    assert list(first["confirming"]["by_seed"]) == ["10001", "10002"]
    trained.clear()
    assert judge("leaky.py", "--slope=0.25") == first and not trained
    report.main([root := str(Path(first["report"]).parents[2])])
    assert read_json(Path(root, "report.json"))["comparisons"][0]["seeds"] == 2

    capsys.readouterr()
    lucky = judge("sa,window=2")
    assert capsys.readouterr().out.startswith("The baseline is leaky.py,slope=0.25, which was kept")
    assert (lucky["arm"], lucky["baseline"]) == ("leaky.py,slope=0.25,window=2", first["arm"])
    assert (lucky["verdict"], lucky["outcome"]) == ("better", "not confirmed")
    assert all("window" in folder.name for folder in trained)
    assert arms("gate") == ("leaky.py+gate,slope=0.25", first["arm"])
    assert arms("./leaky.py", "--slope=0.75") == ("leaky.py,slope=0.75", first["arm"])
    assert arms("gate", "--against=sa") == arms("gate", "--max_iters=2") == ("gate", "sa")

    scoreboard.main([])
    *_, header, _, one, two = capsys.readouterr().out.splitlines()
    assert "fresh" in header and "| -0.0500" in one and "| kept" in one and "not confirmed" in two
    assert len(drawn["ledger.png"][0].containers) == 4
    kept, stacked = (text.get_text() for text in drawn["ledger.png"][0].get_yticklabels())
    assert "against" not in kept and "against 1:" in stacked.replace("\n", " ")

    # The printed command, from another folder, has the idea and the recipe, at the large size.
    *_, size, file, _ = shlex.split(lucky["paragraph"].splitlines()[-1])
    with monkeypatch.context() as patch:
        patch.chdir(Path(root).resolve())
        for base in (size, "xsa_1p4b"):
            large = build_settings(read_arguments(Settings, [base, file], ""))
            plain = build_settings(read_arguments(Settings, [base], ""))
            assert (large.attn_mode, large.options, large.window) == ("sa", {"slope": 0.25}, 2)
            for name in ("learning_rate", "optimizer", "weight_decay", "key_shift", "min_lr"):
                assert (
                    getattr(large, name) == lucky["settings"]["arm"][name] != getattr(plain, name)
                )
            for name in ("n_embd", "head_dim", "dataset", "tokenizer", "max_iters", "warmup_iters"):
                assert getattr(large, name) == getattr(plain, name)

    Path("leaky.py").write_text(LEAKY.replace("return", "return 2 *"))
    with pytest.raises(SettingError, match="which was kept, but it has been edited"):
        arms("gate")
    simulate(lambda s: 3 + 0.05 * bool(s.idea))
    assert judge("leaky.py", "--slope=0.25")["outcome"] == "worse"
    assert arms("gate") == ("gate", "sa") and len(ledger.read("out/verdict")) == 3


@pytest.mark.slow
def test_going_back_to_earlier_code_trains_nothing(simulate, monkeypatch):
    trained = simulate(lambda s: 3.0)
    said = judge("sa,mlp_width=24")
    with monkeypatch.context() as patch:
        patch.setitem(code.RUNNING, "train.py", code.RUNNING["train.py"] + b"\nEDITED = 1\n")
        trained.clear()
        judge("sa,mlp_width=24")
        assert "attn_mode=sa,recipe=strong,seed=1" in [folder.name for folder in trained]
    trained.clear()
    assert judge("sa,mlp_width=24") == said and not trained
    with pytest.raises(
        SettingError, match=r"arm\.py: mlp_width=Ellipsis"
    ):  # 24 suits no other size
        read_arguments(Settings, ["base/124m", str(Path(said["report"]).with_name("arm.py"))], "")


def test_of_fifty_ideas_that_do_nothing_seldom_is_any_kept():
    rng = np.random.default_rng(0)
    won, kept = np.mean([any_kept(rng) for _ in range(20)], axis=0)
    assert kept < 0.1 < won
    assert any_kept(rng, ideas=1, effect=-4) == (True, True)
