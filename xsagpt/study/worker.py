"""A process that trains one cell after another, so that it imports and compiles only once.

It serves one network, so no other idea's code is ever loaded in it. Any cell that does not finish
ends the process, with the status that train.py would give.
"""

import gc
import json
import os
import select
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from xsagpt.system import cli


class Worker:
    def __init__(self, environment: dict[str, str], log: Path) -> None:
        """`log` is its first cell's, and also takes any error from the imports."""
        with log.open("ab") as errors:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                env=environment
                | {"XSAGPT_LAUNCHER": str(os.getpid())},  # it stops if the sweep dies
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                bufsize=0,
            )

    def train(self, flags: list[str], log: Path) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError):  # `status` will tell how it died
            self.process.stdin.write(json.dumps([flags, str(log)]).encode() + b"\n")

    def status(self) -> int | None:
        """The exit status of the cell that it was given, once. None while that is training."""
        assert self.process.stdout
        ended = self.process.poll()
        if select.select([self.process.stdout], [], [], 0)[0] and self.process.stdout.read(1):
            return 0
        return None if ended is None else ended or 1  # leaving in mid-cell is never a success

    def close(self) -> None:
        """It has no cell, so there is nothing to save."""
        self.process.kill()
        self.process.communicate()


def serve() -> None:
    # Keep the two pipes to ourselves: whatever else is printed belongs in a cell's log.
    orders, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    from xsagpt import train  # only now, in case an import prints
    from xsagpt.study import watch

    if os.environ.get(watch.VARIABLE):
        train.launch = watch.watching(train.launch)
    for order in orders:
        flags, log = json.loads(order)
        with open(log, "ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        try:
            cli.run(train.main, flags)
        except SystemExit as end:
            if end.code != 0:
                raise
        sys.stdout.flush()
        gc.collect()  # the last model and its optimiser
        print(file=replies)


if __name__ == "__main__":
    serve()
