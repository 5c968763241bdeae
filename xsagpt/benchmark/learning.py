"""Time to a loss. Curves cross as the rate decays, so each length is a finished run of its own."""

import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import count, islice, pairwise
from typing import NamedTuple

import numpy as np

from xsagpt import train
from xsagpt.benchmark.peers import random_batch
from xsagpt.benchmark.race import Result, Work, spread
from xsagpt.benchmark.subjects import alone, open_data
from xsagpt.configurator import Settings
from xsagpt.corpus.loader import Position, batches
from xsagpt.study import plots
from xsagpt.system.console import progress, table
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
    settings: Callable[..., Settings]  # takes max_iters and seed

    def work(self) -> Work:
        """A step, for the race."""
        s = self.settings()
        learner, tokens, steps = self.make(s), random_batch(s), count()
        return lambda: learner.step(tokens, next(steps) % s.max_iters)

    def run(self, steps: int, seed: int) -> Curve:
        s, curve = self.settings(max_iters=steps, seed=seed), {}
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
    """Runs a factor of 1.5 apart, from `first` steps up or down, until they pass the target.
    The longest has `most`."""
    curves, steps = list[Curve](), first
    while steps >= 1 and steps not in final_losses(curves):
        curves.append(run(steps))
        if steps_to(target, final_losses(curves)):
            break
        steps = int(steps / 1.5) if curves[-1][steps] <= target else math.ceil(steps * 1.5)
        steps = min(steps, most)
    return curves


def final_losses(curves: Sequence[Curve]) -> dict[int, float]:
    return {max(curve): curve[max(curve)] for curve in curves}


class Heat(NamedTuple):
    """The race on one seed. The dictionaries are by entrant."""

    seed: int
    target: float
    runs: dict[str, list[Curve]]
    steps: dict[str, float | None]  # to the target; None: not reached


def heat(entrants: dict[str, Entrant], seed: int, first: int, most: int) -> Heat:
    """The first entrant trains for `most` steps, and the others go for the loss that it ends at."""

    def trained(name: str, steps: int) -> Curve:
        curve = entrants[name].run(steps, seed)
        print(f"seed {seed}, {name}: {curve[steps]:.3f} after {steps:,} steps", flush=True)
        return curve

    leader, *others = entrants
    curve = trained(leader, most)
    found = Heat(seed, curve[most], {leader: [curve]}, {leader: most})
    for name in others:
        found.runs[name] = bracket(partial(trained, name), found.target, first, most)
        found.steps[name] = steps_to(found.target, final_losses(found.runs[name]))
    return found


def step_seconds(timed: dict[str, Result]) -> dict[str, float]:
    """By each one's ratio to the first, which a slow round does not disturb."""
    leader = next(iter(timed.values()))
    return {name: leader.median * r.over(leader)[0] for name, r in timed.items()}


def standings(heats: list[Heat], timed: dict[str, Result]) -> str:
    """Medians, with their range over the seeds; for a step's time, over the rounds."""
    leader, seconds, rows = next(iter(timed)), step_seconds(timed), []
    for name, r in timed.items():
        steps, ratio = [heat.steps[name] or 0 for heat in heats], r.over(timed[leader])
        each = ", ".join(f"{n:,.0f}" if n else "not reached" for n in steps)
        if not all(steps):  # a median of the others would flatter it
            rows.append([name, each, "", spread(ratio), "", ""])
            continue
        fewer = [max(heat.runs[leader][0]) / n for heat, n in zip(heats, steps, strict=True)]
        in_steps = [statistics.median(fewer), min(fewer), max(fewer)]
        in_time = spread([times / ratio[0] for times in in_steps])
        total = f"{statistics.median(steps) * seconds[name]:,.1f}"
        rows.append([name, each, spread(in_steps), spread(ratio), total, in_time])
    to = f"steps to {', '.join(f'{heat.target:.3f}' for heat in heats)}"
    return table(["", to, "times as few", "step time", "seconds", "times as fast"], rows)


def plot(path: str, heats: list[Heat], timed: dict[str, Result]) -> None:
    with plots.panels(path, 1) as (ax,):
        for i, (name, seconds) in enumerate(step_seconds(timed).items()):
            ax.plot([], [], "o-", color=f"C{i}", label=name)
            for curves in (heat.runs[name] for heat in heats):
                for curve in curves:
                    times = [steps * seconds for steps in curve]
                    ax.plot(times, list(curve.values()), color=f"C{i}", alpha=0.4, linewidth=1)
                ends = sorted(final_losses(curves).items())
                times, losses = [n * seconds for n, _ in ends], [loss for _, loss in ends]
                ax.plot(times, losses, "o-", color=f"C{i}")
        for heat in heats:
            ax.axhline(heat.target, color="grey", linestyle=":", linewidth=1)
        ax.set(xlabel="seconds of training; each dot ends a run", ylabel="validation loss")
        ax.set_xlim(left=0)
