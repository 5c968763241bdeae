"""Time a training step of each arm of a sweep, with the arms taking turns as in bench.py.

    python scripts/time_arms.py out/modern_ablation

The report's own step times are from runs made at different moments, so they drift with the machine.
Writes step_times.json in the sweep's folder. Run nothing else meanwhile.
"""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

if not __package__:  # run by path: use this clone, not an installed copy
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from bench import spread
from xsagpt import cli
from xsagpt.arguments import build, merge
from xsagpt.benchmark import subjects
from xsagpt.benchmark.race import Setup, race
from xsagpt.configurator import Settings
from xsagpt.console import UserError, table
from xsagpt.files import write_json
from xsagpt.study.grid import KINDS
from xsagpt.study.results import read_runs
from xsagpt.study.tuning import arm_name

ROUNDS = 15


def arms_of(sweep: Path) -> dict[str, Settings]:
    arms = {}
    for run in read_runs(sweep):
        if run.trouble:
            raise UserError(f"{run.folder}: {run.trouble}")
        arms[arm_name(run.labels)] = build(Settings, merge([("", run.settings)], KINDS))
    return arms


def main(argv: Sequence[str]) -> None:
    if {"-h", "--help"} & set(argv):
        print(__doc__)
        return
    if len(argv) != 1:
        raise UserError("give the out_dir of one sweep")
    arms = arms_of(Path(argv[0]))
    setups: dict[str, Setup] = {name: partial(subjects.step, s) for name, s in arms.items()}
    first = next(iter(arms))
    results = race(setups, ROUNDS, arms[first].device, resident=True)
    seconds = {name: result.seconds for name, result in results.items()}
    write_json(Path(argv[0], "step_times.json"), {"format": 1, "seconds": seconds})
    rows = [[name, spread(result.over(results[first]))] for name, result in results.items()]
    print(table(["", f"time / {first}"], rows))


if __name__ == "__main__":
    cli.run(main)
