"""How often is an arm called better or worse when it is neither? Simulated studies, with made-up
losses that go through the real search of tuning and the real decision of a report.

    python tests/false_verdicts.py --studies=4000
"""

import itertools
import math
import sys
from dataclasses import dataclass
from pathlib import Path

if not __package__:  # run by path: use this clone, not an installed copy
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import numpy as np

from tests.sweeps import MadeUp, differing_by
from xsagpt.settings.arguments import build, read_arguments
from xsagpt.study.comparison import Comparison
from xsagpt.study.rule import decide, is_close
from xsagpt.study.search import Search
from xsagpt.study.tuning import Tuning
from xsagpt.system import cli
from xsagpt.system.console import table
from xsagpt.verdict import glance, ledger
from xsagpt.verdict.options import RECIPES, STAGES, TESTS

NOISE = 0.005  # of one run's final loss, beyond what its seed does to every arm
STRETCHES = 32
RATES = {"learning_rate": [1.0, 2.0, 4.0]}


@dataclass(frozen=True)
class Study:
    """At its best rate, every arm has the same expected loss. All sizes are in units of NOISE."""

    arms: int = 1  # besides the baseline
    tune_seeds: int = 0  # 0: no tuning
    steepness: float = 2.0  # what half or twice the best rate costs
    best_rate: float = 2.0  # of the arms; the baseline's is 2
    text: float = 0.0  # how much the choice of validation text moves an arm's loss, in all seeds
    shared: float = 0.0  # the share of a run's variance that all arms have at that seed and rate
    stretches: int = STRETCHES  # that are recorded; with none, the text adds nothing to the error


STUDIES = {
    "not tuned": Study(),
    "not tuned; the text matters": Study(text=0.5),
    "tuned; rates nearly tie": Study(tune_seeds=2, steepness=1),
    "tuned; the best rate is fairly clear": Study(tune_seeds=2, steepness=2.5),
    "tuned; the best rate is clear": Study(tune_seeds=2, steepness=20),
    "tuned on one seed; the arms' best rates differ": Study(tune_seeds=1, steepness=3, best_rate=4),
    "tuned on one seed; no error from the text": Study(tune_seeds=1, stretches=0),
    "tuned; the arms are near twins": Study(tune_seeds=2, steepness=1, shared=0.9),
    "four arms, tuned; the text matters": Study(arms=4, tune_seeds=2, steepness=2.5, text=0.3),
}


def simulate(study, seeds, rng, effect=0.0):
    """One report's comparisons. `effect` is added to the loss of every arm but the baseline."""
    names = ["baseline", *(f"arm {n}" for n in range(study.arms))]
    of_seed, common = rng.normal(0, 4, (seeds + study.tune_seeds, 1)), {}
    shape = (len(of_seed), STRETCHES)

    def noise():
        """Half of a run's noise is on all its stretches alike, and half differs among them."""
        return (rng.normal(size=(shape[0], 1)) + rng.normal(0, STRETCHES**0.5, shape)) / 2**0.5

    of_text = {name: rng.normal(0, study.text * STRETCHES**0.5, STRETCHES) for name in names}

    def train(name, rate):
        """(seeds, stretches): the judged seeds first, then tuning's."""
        best, offset = (2.0, 0.0) if name == "baseline" else (study.best_rate, effect)
        if rate not in common:
            common[rate] = noise()
        own = study.shared**0.5 * common[rate] + (1 - study.shared) ** 0.5 * noise()
        expected = offset + study.steepness * math.log2(rate / best) ** 2
        return 3 + NOISE * (expected + of_seed + of_text[name] + own)

    search, losses, choices = Search(RATES, 3), {}, dict.fromkeys(names)
    while study.tune_seeds:
        for name, (rate,) in itertools.product(names, search.points()):
            if (name, rate) not in losses:
                losses[name, rate] = train(name, rate)
        trials = [{p: losses[name, p[0]][seeds:].mean() for p in search.points()} for name in names]
        if not search.extend(trials, lambda *_: True):
            tuning = Tuning(RATES, tuple(range(study.tune_seeds)), 3)
            choices = {n: tuning.choice(t, search) for n, t in zip(names, trials, strict=True)}
            break

    def runs(name):
        choice = choices[name]
        parts = losses[name, choice["best"]["learning_rate"]] if choice else train(name, 2.0)
        rows = [{"val_loss": r.mean(), "val_parts": r[: study.stretches]} for r in parts[:seeds]]
        return [MadeUp(name, seed, last, choice) for seed, last in enumerate(rows)]

    baseline, *arms = map(runs, names)
    comparisons = [
        Comparison(name, "baseline", {}, list(zip(arm, baseline, strict=True)))
        for name, arm in zip(names[1:], arms, strict=True)
    ]
    decide(comparisons)
    return comparisons


def share_with_a_verdict(study, seeds, studies, effect=0.0):
    """Of so many reports, the share in which any arm is called better or worse."""
    rng = np.random.default_rng(seeds)
    reports = (simulate(study, seeds, rng, effect) for _ in range(studies))
    return np.mean([any(c.verdict in ("better", "worse") for c in each) for each in reports])


def drawn(rng):
    """One arm's noise under one recipe: (part of the loss, text, seed)."""
    return rng.normal(0, NOISE, (2, 2, STAGES[-1] // 2))


def staged(rng, baseline, effect):
    """One recipe's comparison, where the verdict stops. No least margin protects it."""
    new, copying = drawn(rng) - baseline
    for seeds in STAGES:
        gaps = (new + effect * NOISE)[:, : seeds // 2]
        c = differing_by(*gaps.tolist(), copying=copying[:, : seeds // 2].tolist())
        decide([c], TESTS)
        if not is_close(c, STAGES[-1], TESTS):
            break
    return c


def in_stages(rng, effect=0.0):
    """The word from both recipes, and the seeds that they took."""
    lines = [staged(rng, drawn(rng), effect) for _ in RECIPES]
    return glance.word(lines), sum(len(c.pairs) for c in lines)


def any_kept(rng, ideas=50, effect=0.0):
    """Whether any of so many ideas is called better, and whether any is kept. All share the
    baselines' runs, on the first seeds and on the fresh ones."""
    first, fresh = ([drawn(rng) for _ in RECIPES] for _ in range(2))
    outcomes = []
    for _ in range(ideas):
        lines = [staged(rng, baseline, effect) for baseline in first]
        if glance.word(lines) == "better":
            again = staged(rng, fresh[glance.deciding(lines) is lines[1]], effect)
            outcomes.append(ledger.outcome("better", again))
    return bool(outcomes), ledger.KEPT in outcomes


@dataclass
class Options:
    studies: int = 4000  # for each figure
    seeds: tuple[int, ...] = (2, 3, 5, 8, 20)  # a column for each


def main(argv):
    o = build(Options, read_arguments(Options, argv, __doc__))
    rows = []
    for name, study in STUDIES.items():
        rows.append([name, *(f"{share_with_a_verdict(study, n, o.studies):.1%}" for n in o.seeds)])
        print(*rows[-1], file=sys.stderr, flush=True)
    print(table(["study", *(f"{n} seeds" for n in o.seeds)], rows))
    rng = np.random.default_rng(0)
    false = np.mean([in_stages(rng)[0] in ("better", "worse") for _ in range(o.studies)])
    print(f"With two recipes and seeds in stages, {false:.1%} of verdicts are false.")
    won, kept = np.mean([any_kept(rng) for _ in range(o.studies // 4)], axis=0)
    print(f"Of 50 ideas that do nothing, one wins in {won:.1%} and one is kept in {kept:.1%}.")


if __name__ == "__main__":
    cli.run(main)
