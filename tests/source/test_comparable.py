"""Two losses are compared only if the text of the code behind them allows it."""

import ast
import json
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import runs
from tests.runs import snapshot, train
from tests.sweeps import PAIR, comparisons, in_process, no_plots, run_sweep  # noqa: F401
from xsagpt.model import ATTENTION, GPTConfig
from xsagpt.source import code, comparable, syntax, tree

OPTIMISER = ("optim.py", "fused=True", "eps=0.1, fused=True")


@pytest.fixture
def edit(monkeypatch):
    """Makes a file of the project read as if it had been edited before this process began."""

    def replace(name, old, new):
        source = code.RUNNING[name].decode()
        assert old in source
        monkeypatch.setitem(code.RUNNING, name, source.replace(old, new).encode())

    return replace


def test_an_edit_to_the_optimiser_retrains_the_baseline(edit, in_process, capsys):
    run_sweep({"attn_mode": ["sa"]}, max_iters=1)
    edit(*OPTIMISER)
    assert run_sweep(PAIR, max_iters=1) == 0
    assert "is stale: optim.py has been edited" in capsys.readouterr().out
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
    assert "different code: optim.py has been edited" in comparisons()[0]["verdict"]


def test_a_run_that_went_on_under_other_code_is_like_no_other(edit):
    train("out/a", max_iters=1)
    edit(*OPTIMISER)
    train("out/a", max_iters=2), train("out/b", attn_mode="xsa", max_iters=2)
    assert "edited in mid-run" in comparisons()[0]["verdict"]
    assert json.loads(Path("out/a/config.json").read_text())["code"]["earlier"][0]["until"] == 1


@pytest.mark.parametrize(
    ("file", "old", "new", "stale"),
    [
        ("model.py", "  # ", "  # so: ", False),
        ("model.py", "must be positive", "is not above 0", False),
        ("train.py", "Train a GPT", "Trains a GPT", False),
        ("study/stats.py", "\nimport ", "\nimport os, ", False),
        ("corpus/hub.py", "\nimport ", "\nimport os, ", False),
        ("training/metrics.py", "\nimport ", "\nimport os, ", False),
        ("checks/leaks.py", "\nimport ", "\nimport os, ", False),
        ("ideas/shaw.py", "\nimport ", "\nimport os, ", False),
        ("model.py", "value <= 0", "value < 0", True),
        ("model.py", '"lambda_q1": 0.1', '"lambda_q1": 0.2', True),
        ("train.py", "0 < s.grad_clip", "1 < s.grad_clip", True),
        (*OPTIMISER, True),
    ],
)
def test_what_an_edit_costs(edit, file, old, new, stale):
    def describe():
        return comparable.own_code(GPTConfig(attn_mode="gate")), comparable.shared_code()

    before = describe()
    edit(file, old, new)
    assert (describe() != before) == stale


def test_what_model_py_imports_counts_wherever_it_lies():
    files = {"model.py": b"from .net.a import A", "net/a.py": b"from .b import B", "net/b.py": b""}
    files |= {"net/__init__.py": b""}
    assert tree.digests(files | {"mine.py": b"", "ideas/new.py": b""}).keys() == files.keys()


def test_the_files_that_count_exist():
    for listed in (*tree.COUNTED, *tree.NOT_COUNTED):
        assert any(name.startswith(listed) for name in code.RUNNING), listed


def test_a_copy_of_the_code_has_its_digests_and_is_what_runs():
    tree.write(tree.read(runs.ROOT), copy := Path("copy").absolute())
    assert tree.digests(tree.read(copy)) == comparable.shared_code()
    command = [sys.executable, "-P", "-c", "import xsagpt; print(*xsagpt.__path__)"]
    assert runs.execute(command, env=tree.environment(copy)).strip() == str(copy / "xsagpt")


def test_a_class_from_another_module_counts_as_the_ideas_own(monkeypatch):
    monkeypatch.setitem(ATTENTION, "mine", type("Mine", (ATTENTION["sa"],), {}))
    own = comparable.own_code(GPTConfig(attn_mode="mine"))
    assert own == [syntax.meaning(Path(__file__).read_bytes())]


def test_a_nested_format_is_the_same_in_every_python():
    ours, theirs = (ast.parse("f'{x:{width}}'", mode="eval").body for _ in range(2))
    theirs.values[0].format_spec.values.append(ast.Constant(""))  # as 3.12.1 and 3.12.3 parse it
    assert syntax.outline(ours) == syntax.outline(theirs)
    source = b"def f(x, *, w=1):\n    return f'{x!r:>{w}} of {w:{x}}'"
    assert syntax.meaning(source) == "2ea009aa9d8a"


LOOK_ALIKES = ["x[a:]", "x[:a]", "x[::a]", "f(a)", "f(*a)", "f(a=a)", "f(**a)", "x = 0", "x = 0.0"]
LOOK_ALIKES += ["x = ''", "x = None", "x = False", "if a:\n b\n c", "if a:\n b\nelse:\n c"]
LOOK_ALIKES += ["from a import b", "from c import b", "from .a import b", "from a import b as c"]
LOOK_ALIKES += [
    "f'{a}'",
    "raise A('why')",
    "raise B('why')",
    "f('why')",
    "f('how')",
    "f'{a!r}'",
    "def f(a, b=1): pass",
    "def f(a, *, b=1): pass",
    "{**a, b: c}",
]


@given(st.permutations(LOOK_ALIKES))
def test_programs_that_differ_have_different_meanings(programs):
    meanings = [syntax.meaning(f'"""Words."""\n{text}  # more'.encode()) for text in programs]
    assert meanings == [syntax.meaning(text.encode()) for text in programs]
    assert len(set(meanings)) == len(programs)
