"""Time to a loss. Curves cross as the rate decays, so each length is a finished run of its own."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import count, islice, pairwise
from typing import NamedTuple

import numpy as np

from xsagpt import train
from xsagpt.benchmark.peers import random_batch
from xsagpt.benchmark.race import Work
from xsagpt.benchmark.subjects import alone, open_data
from xsagpt.configurator import Settings
from xsagpt.corpus.loader import Position, batches
from xsagpt.study import plots
from xsagpt.system.console import progress
from xsagpt.training.run import build

Curve = dict[int, float]  # steps -> validation loss; the last is the run's end


class Learner(NamedTuple):
    step: Callable[[np.ndarray, int], object]  # the global batch, and how many came before
    loss: Callable[[np.ndarray], float | None]


def ours(s: Settings) -> Learner:
    world = alone(s)
    parts = build(s, world)
    return Learner(
        lambda tokens, step: train.train_step(parts, tokens, step, s, world),
        lambda tokens: train.evaluate(parts.model, tokens, s, world),
    )


@dataclass
class Entrant:
    make: Callable[[Settings], Learner]
    settings: Callable[..., Settings]  # takes max_iters

    def work(self) -> Work:
        """A step, for the race."""
        s = self.settings()
        learner, tokens, steps = self.make(s), random_batch(s), count()
        return lambda: learner.step(tokens, next(steps) % s.max_iters)

    def run(self, steps: int) -> Curve:
        s, curve = self.settings(max_iters=steps), {}
        with closing(open_data(s)) as corpus:
            held_out, learner = corpus.validation(s.eval_tokens or 0), self.make(s)
            with closing(batches(corpus, Position())) as stream:
                bar = progress(islice(stream, steps), "training", steps)
                for done, batch in enumerate(bar, 1):
                    learner.step(batch.tokens, done - 1)
                    if done % s.eval_interval == 0 or done == steps:
                        loss = learner.loss(held_out)
                        assert loss is not None, "only a signal cuts an evaluation short"
                        curve[done] = loss
        return curve


def steps_to(target: float, finals: dict[int, float]) -> float | None:
    """Between the two runs whose final losses lie on either side of it, linearly in log(steps).
    None if there are no such two: nothing is extrapolated."""
    for short, long in pairwise(sorted(finals)):
        if finals[short] > target >= finals[long]:
            share = (finals[short] - target) / (finals[short] - finals[long])
            return math.exp((1 - share) * math.log(short) + share * math.log(long))
    return None


def bracket(run: Callable[[int], Curve], target: float, first: int, most: int) -> list[Curve]:
    """Runs a factor of 1.5 apart, from `first` steps up or down, until they pass the target."""
    curves, steps = [], first
    while 1 <= steps <= most:
        curves.append(run(steps))
        if steps_to(target, final_losses(curves)):
            break
        steps = int(steps / 1.5) if curves[-1][steps] <= target else math.ceil(steps * 1.5)
    return curves


def final_losses(curves: Sequence[Curve]) -> dict[int, float]:
    return {max(curve): curve[max(curve)] for curve in curves}


def plot(path: str, runs: dict[str, list[Curve]], seconds: dict[str, float], target: float) -> None:
    with plots.panels(path, 1) as (ax,):
        ax.axhline(target, color="grey", linestyle=":", linewidth=1)
        for i, (name, curves) in enumerate(runs.items()):
            for curve in curves:
                times = [steps * seconds[name] for steps in curve]
                ax.plot(times, list(curve.values()), color=f"C{i}", alpha=0.4, linewidth=1)
            ends = sorted(final_losses(curves).items())
            times, losses = [n * seconds[name] for n, _ in ends], [loss for _, loss in ends]
            ax.plot(times, losses, "o-", color=f"C{i}", label=name)
        ax.set(xlabel="seconds of training; each dot ends a run", ylabel="validation loss")
        ax.set_xlim(left=0)
