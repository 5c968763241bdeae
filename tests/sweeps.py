"""Small sweeps and verdicts, and their reports."""

import json
import math
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests import runs
from xsagpt import plots, sweep
from xsagpt import train as trainer
from xsagpt.console import Diverged
from xsagpt.eval import report
from xsagpt.study import figures, launch
from xsagpt.verdict import command as verdict
from xsagpt.verdict import protocol
from xsagpt.verdict.options import Options, Request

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
    """Real runs of one step, whose final loss and pace are then replaced. Lists those trained."""
    real, trained = trainer.train, []
    monkeypatch.setattr("xsagpt.training.run.check_before_training", lambda s: None)

    def diverge(*_):
        raise Diverged("training diverged")

    def install(loss, seconds=lambda s: 1.0):
        def train(s, world, stop):
            trained.append(Path(s.out_dir))
            if math.isinf(loss(s)):
                with monkeypatch.context() as patch:
                    patch.setattr(trainer, "loop", diverge)
                    real(s, world, stop)
            status, path = real(s, world, stop), Path(s.out_dir, "metrics.jsonl")
            *rows, last = map(json.loads, path.read_text().splitlines())
            rows = [r | {"tokens_per_s": s.step_tokens / seconds(s)} for r in rows]
            rows.append(last | {"val_loss": loss(s), "val_parts": [loss(s)] * 2})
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


def sweep_of(mode, files, flags, **options):
    """Under d304193's protocol, as is `judge`."""
    request = Request(mode, files, flags, Options(**{"recipe": "modern"} | options))
    return protocol.plan(request).texts[0]


def judge(mode, *flags):
    small = runs.flags(**SMALL, learning_rate=0.02, final_eval_tokens=32)
    return verdict.main([mode, *small, "--seeds=2", "--recipe=modern", *flags])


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
