"""What asks a process to stop: a signal, a STOP file, or the death of whatever launched it."""

import math
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
TORCHRUN = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None
# Any other launcher may give its pid, and the process then stops when that one dies.
LAUNCHER = TORCHRUN or int(os.environ.get("XSAGPT_LAUNCHER", 0))


def caught_signals() -> list[signal.Signals]:
    """SIGHUP stays ignored under nohup."""
    return [n for n in SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]


class Stop:
    """Catches signals while it is entered. lockstep.py gets the ranks to act on them together."""

    def __init__(self, folder: Path, rank: int, requested: Callable[[], bool] | None) -> None:
        self.file, self.rank, self.requested = folder / "STOP", rank, requested
        self.received, self.received_at = 0, math.inf

    def __enter__(self) -> "Stop":
        self.handlers = {number: signal.signal(number, self.receive) for number in caught_signals()}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self.handlers.items():
            signal.signal(number, handler)

    def keep_catching(self) -> None:
        """The process is about to exit, and a second signal must not cut that short."""
        self.handlers = {}

    def receive(self, number: int, _: Any = None) -> None:
        if not self.received:
            self.received, self.received_at = number, time.monotonic()

    def poll(self) -> int:
        """The signal that this process has received, or 0."""
        if LAUNCHER and os.getppid() != LAUNCHER:
            self.receive(signal.SIGHUP)
        if self.rank == 0 and self.file.exists():
            self.file.unlink(missing_ok=True)
            self.receive(signal.SIGUSR1)
        if self.rank == 0 and self.requested and self.requested():
            self.receive(signal.SIGUSR1)
        return self.received
