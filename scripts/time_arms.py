"""Time a training step of each arm of a sweep, with the arms taking turns as in bench.py.

    python scripts/time_arms.py out/laptop_modes

A report gives only times that were taken in this way, so write it again afterwards.
Run nothing else meanwhile.
"""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

if not __package__:  # run by path: use this clone, not an installed copy
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from bench import spread
from xsagpt.benchmark import subjects
from xsagpt.benchmark.race import Setup, race
from xsagpt.configurator import Settings
from xsagpt.settings.arguments import merge
from xsagpt.settings.plugins import build_settings
from xsagpt.study import step_times
from xsagpt.study.grid import KINDS
from xsagpt.study.results import Run, read_runs
from xsagpt.study.tuning import arm_name
from xsagpt.system import cli
from xsagpt.system.console import UserError, table

ROUNDS = 15


def arms_of(runs: list[Run]) -> dict[str, Settings]:
    arms = {}
    for run in runs:
        if run.trouble:
            raise UserError(f"{run.folder}: {run.trouble}")
        arms[arm_name(run.labels)] = build_settings(merge([("", run.settings)], KINDS))
    return arms


def main(argv: Sequence[str]) -> None:
    if {"-h", "--help"} & set(argv):
        print(__doc__)
        return
    if len(argv) != 1:
        raise UserError("give the out_dir of one sweep")
    runs = read_runs(Path(argv[0]))
    arms = arms_of(runs)
    setups: dict[str, Setup] = {name: partial(subjects.step, s) for name, s in arms.items()}
    first = next(iter(arms))
    results = race(setups, ROUNDS, arms[first].device, resident=True)
    step_times.keep(Path(argv[0]), {run: results[arm_name(run.labels)].seconds for run in runs})
    rows = [[name, spread(result.over(results[first]))] for name, result in results.items()]
    print(table(["", f"time / {first}"], rows))


if __name__ == "__main__":
    cli.run(main)
