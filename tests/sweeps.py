"""Small sweeps and verdicts, and their reports."""

import json
import math
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests import runs
from xsagpt import sweep
from xsagpt import train as trainer
from xsagpt.eval import report
from xsagpt.model import ATTENTION
from xsagpt.study import figures, launch, plots
from xsagpt.study.comparison import Comparison
from xsagpt.study.results import Run
from xsagpt.system.console import Diverged
from xsagpt.verdict import command as verdict
from xsagpt.verdict import pace, protocol
from xsagpt.verdict.options import read_command

PAIR = {"attn_mode": ["sa", "xsa"]}
DRAW = figures.draw


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    """They take longer than the training. The tests that want them put DRAW back."""
    monkeypatch.setattr(figures, "draw", lambda *_: [])


@pytest.fixture
def in_process(monkeypatch):
    """Cells trained one by one, as under torchrun: no process to start for each."""
    monkeypatch.setattr(launch, "side_by_side", launch.one_by_one)


def run_sweep(grid, **settings):
    Path("base.py").write_text("".join(f"{k} = {v!r}\n" for k, v in (runs.TINY | settings).items()))
    return sweep.main(["base.py", f"--grid={grid}"])


def comparisons(*options):
    report.main(["out", *options])
    return json.loads(Path("out/report.json").read_text())["comparisons"]


SMALL = {"n_layer": 1, "n_embd": 8, "max_iters": 1, "tokens_per_step": 32, "eval_tokens": 32}


@pytest.fixture
def simulate(monkeypatch):
    """Real runs of one step, whose final loss is then replaced. Lists those trained."""
    real, trained = trainer.train, []
    monkeypatch.setattr("xsagpt.training.run.check_before_training", lambda s: None)

    def diverge(*_):
        raise Diverged("training diverged")

    def install(loss):
        def train(s, world, stop):
            trained.append(Path(s.out_dir))
            if math.isinf(loss(s)):
                with monkeypatch.context() as patch:
                    patch.setattr(trainer, "loop", diverge)
                    real(s, world, stop)
            status, path = real(s, world, stop), Path(s.out_dir, "metrics.jsonl")
            *rows, last = map(json.loads, path.read_text().splitlines())
            last |= {"val_loss": loss(s), "val_parts": [loss(s)] * 2}
            if s.split_repeats:
                last |= {"new_tokens_loss": loss(s) - 1, "copying_loss": 1}
                last["new_tokens_parts"] = [loss(s) - 1] * 2
            rows.append(last)
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
            return status

        monkeypatch.setattr(trainer, "train", train)
        return trained

    return install


def bowl(s):
    """xsa is worse at the baseline's best rate, and better at its own."""
    best, floor = {"sa": (0.02, 3.0), "xsa": (0.08, 2.9), "gate": (0.02, 3.1)}[s.attn_mode]
    wobble = 0.001 * (s.seed % 3) * (s.attn_mode != "sa")
    diverges = s.attn_mode == "sa" and s.learning_rate > 0.05
    return math.inf if diverges else floor + 0.1 * math.log2(s.learning_rate / best) ** 2 + wobble


@pytest.fixture
def untimed(monkeypatch):
    monkeypatch.setattr(pace, "can_be_timed", lambda pair: False)


def planned(*argv):
    return protocol.plans(read_command(argv))[-1]


def judge(mode, *flags):
    """A tuned verdict on one recipe and one text."""
    small = runs.flags(**SMALL, learning_rate=0.02, final_eval_tokens=32, block_size=8)
    own = ["--recipe=strong", "--seeds=2", "--second_dataset=off", "--tune_seeds=101"]
    return verdict.main([mode, *small, *own, *flags])


def edit(monkeypatch, mode):
    class Edited(ATTENTION[mode]):
        def change_output(self, y, own, inputs):
            return 2 * super().change_output(y, own, inputs)

    monkeypatch.setitem(ATTENTION, mode, Edited)


class MadeUp:
    """What the rule reads of a run. By default its model is so large that any margin counts."""

    parts, scored = Run.parts, "the same text"

    def __init__(self, folder, seed, last, tuning=None, parameters=1e18):
        self.folder, self.labels, self.last = Path(folder), {"seed": str(seed)}, last
        self.tuning, self.used = tuning, {"parameters": parameters}


def differing_by(*texts, copying=None, parameters=1e18, **fields):
    """A comparison. Each text is a list of differences, one for each seed. With `copying`, which
    is laid out in the same way, they are on new tokens, and the two add up to the whole loss."""

    def run(text, seed, new=0.0, copied=0.0):
        split = {"new_tokens_loss": 2 + new, "copying_loss": 1 + copied} if copying else {}
        last = {"val_loss": 3 + new + copied} | split
        return MadeUp(f"{text}/run", seed, last, parameters=parameters)

    pairs = [
        (run(text, seed, new, copying[text][seed] if copying else 0.0), run(text, seed))
        for text, each in enumerate(texts)
        for seed, new in enumerate(each)
    ]
    return Comparison("idea", "sa", {}, pairs, **fields)


@pytest.fixture
def drawn(monkeypatch):
    """The panels of each plot, by its file's name. None is rendered."""
    from matplotlib.figure import Figure

    found = {}

    @contextmanager
    def panels(path, count, *_, **__):
        found[Path(path).name] = list(Figure().subplots(1, count, squeeze=False)[0])
        yield found[Path(path).name]

    monkeypatch.setattr(plots, "panels", panels)
    return found
