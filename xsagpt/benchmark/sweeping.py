"""A small sweep by the clock, from its command to its end."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import xsagpt
from xsagpt.benchmark.race import Result
from xsagpt.system.console import UserError, waiting

ARGUMENTS = [
    *("study/verdict", "base/modern", "--tokenizer=bytes", "--head_dim=64", "--jobs=2"),
    '--grid={"attn_mode": ["sa", "xsa"], "seed": [1, 2, 3]}',
]


@waiting("timing a sweep")
def seconds_for(checkout: Path, flags: list[str]) -> float:
    with tempfile.TemporaryDirectory(prefix="xsagpt-bench-") as folder:
        command = [sys.executable, "-m", "xsagpt", "sweep", *ARGUMENTS, *flags]
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        began = time.perf_counter()
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise UserError(f"the sweep failed in {checkout}:\n{done.stdout}{done.stderr}")
        return time.perf_counter() - began


def race(other: str | None, rounds: int, flags: list[str]) -> dict[str, Result]:
    """This code, and that of another checkout. Each first fills the caches with a short sweep."""
    checkouts = {other: Path(other).expanduser().resolve()} if other else {}
    checkouts["this code"] = Path(xsagpt.__path__[0]).parent
    for checkout in checkouts.values():  # with any less text, evaluation would not be compiled
        seconds_for(checkout, [*flags, "--max_iters=2", "--final_eval_tokens=65536"])
    results = {name: Result() for name in checkouts}
    for turn in range(rounds):
        for name in list(checkouts)[:: -1 if turn % 2 else 1]:  # neither always runs first
            results[name].seconds.append(seconds_for(checkouts[name], flags))
            print(f"{name}: {results[name].seconds[-1]:.1f} s", flush=True)
    return results
