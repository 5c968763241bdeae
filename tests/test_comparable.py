"""Two losses are compared only if the text of the code behind them allows it."""

import ast
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import runs
from tests.runs import snapshot, train
from tests.sweeps import PAIR, comparisons, in_process, no_plots, run_sweep  # noqa: F401
from xsagpt import pinned
from xsagpt.model import ATTENTION
from xsagpt.source import comparable, syntax

OPTIMISER = ("xsagpt/training/optim.py", "fused=True", "eps=0.1, fused=True")
END = "keep_old_variants_working(globals())\n"


@pytest.fixture
def edit(monkeypatch):
    """Makes a file of the project read as if it had been edited before this process began."""
    read, edits = pinned.read_once, {}
    monkeypatch.setattr(pinned, "read_once", lambda path: edits.get(path) or read(path))

    def replace(name, old, new):
        source = read(runs.ROOT / name).decode()
        assert old in source
        edits[runs.ROOT / name] = source.replace(old, new).encode()

    return replace


def test_an_edit_to_the_optimiser_retrains_the_baseline(edit, in_process, capsys):
    run_sweep({"attn_mode": ["sa"]}, max_iters=1)
    edit(*OPTIMISER)
    assert run_sweep(PAIR, max_iters=1) == 0
    assert "is stale: training/optim.py has been edited" in capsys.readouterr().out
    assert Path("out/stale/1/attn_mode=sa,seed=1337/metrics.jsonl").exists()
    assert "loss" in comparisons()[0]


def test_runs_of_different_code_get_no_verdict_unless_asked(edit, in_process, monkeypatch):
    run_sweep({"attn_mode": ["sa"]}, max_iters=1)
    edit(*OPTIMISER)
    monkeypatch.setenv("XSAGPT_CODE", "current")
    before = snapshot("out/attn_mode=sa,seed=1337")
    assert run_sweep(PAIR, max_iters=1) == 0 and snapshot("out/attn_mode=sa,seed=1337") == before
    assert "different code" not in comparisons()[0]["verdict"]
    assert "because XSAGPT_CODE=current asks for that" in Path("out/report.md").read_text()
    monkeypatch.delenv("XSAGPT_CODE")
    assert "different code: training/optim.py has been edited" in comparisons()[0]["verdict"]


def test_a_run_that_went_on_under_other_code_is_like_no_other(edit):
    train("out/a", max_iters=1)
    edit(*OPTIMISER)
    train("out/a", max_iters=2), train("out/b", attn_mode="xsa", max_iters=2)
    assert "edited in mid-run" in comparisons()[0]["verdict"]
    assert json.loads(Path("out/a/config.json").read_text())["code"]["earlier"][0]["until"] == 1


@pytest.mark.parametrize(
    ("file", "old", "new", "retrained"),
    [
        ("model.py", "# heads first", "# first the heads", ""),
        ("train.py", "Train a GPT", "Trains a GPT", ""),
        ("xsagpt/study/stats.py", "import ", "import os, ", ""),
        ("model.py", END, END + "import os\nclass A(Attention): x = os\nATTENTION['a'] = A\n", ""),
        ("model.py", "    n_layer: int", "    mine: int = 0\n    n_layer: int", ""),
        ("model.py", '"lambda_q1": 0.1', '"lambda_q1": 0.2', "diff"),
        ("model.py", "- 2 * distance", "- 3 * distance", "local"),
        ("model.py", END, END + "ExclusiveAttention.start = 0\n", "xsa"),
        ("model.py", END, END + "ATTENTION.update(xsa=Attention)\n", "xsa"),
        ("model.py", END, END + "for n in 'ab': ATTENTION[n] = Attention\n", "xsa diff local gate"),
        ("model.py", "torch.tensor([0.5])", "torch.tensor([0.4])", "all"),
        ("model.py", END, END + "torch.set_float32_matmul_precision('medium')\n", "all"),
        ("model.py", END, END + "MLP.forward = lambda self, x: x\n", "all"),
        ("xsagpt/portable.py", "1e-20", "1e-2", "all"),
        ("xsagpt/corpus/loader.py", "import ", "import os, ", "all"),
        ("train.py", "0 < s.grad_clip", "1 < s.grad_clip", "all"),
    ],
)
def test_what_an_edit_costs(edit, file, old, new, retrained):
    def describe():
        modes = ["sa", "xsa", "diff", "local", "gate"]
        return {mode: comparable.own_code(mode) for mode in modes}, comparable.shared_code()

    own, shared = describe()
    edit(file, old, new)
    own_now, shared_now = describe()
    changed = " ".join(mode for mode in own if own[mode] != own_now[mode])
    assert ("all" if shared != shared_now else changed) == retrained


def test_a_class_from_another_module_counts_as_the_ideas_own(edit, monkeypatch):
    from tests.released_variants import Gated

    monkeypatch.setitem(ATTENTION, "mine", Gated)
    before = comparable.own_code("mine")
    edit("tests/released_variants.py", '"temperature": 0.3', '"temperature": 0.2')
    assert comparable.own_code("mine") != before


LOOK_ALIKES = ["x[a:]", "x[:a]", "x[::a]", "f(a)", "f(*a)", "f(a=a)", "f(**a)", "x = 0", "x = 0.0"]
LOOK_ALIKES += ["x = ''", "x = None", "x = False", "if a:\n b\n c", "if a:\n b\nelse:\n c"]
LOOK_ALIKES += ["from a import b", "from c import b", "from .a import b", "from a import b as c"]
LOOK_ALIKES += [
    "f'{a}'",
    "f'{a!r}'",
    "def f(a, b=1): pass",
    "def f(a, *, b=1): pass",
    "{**a, b: c}",
]


@given(st.permutations(LOOK_ALIKES))
def test_programs_that_differ_have_different_meanings(programs):
    meanings = [syntax.meaning(ast.parse(f'"""Words."""\n{text}  # more')) for text in programs]
    assert meanings == [syntax.meaning(ast.parse(text)) for text in programs]
    assert len(set(meanings)) == len(programs)
