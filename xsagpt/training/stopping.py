"""Getting every rank to stop at the same step: on a signal, a STOP file or a failure of the data.

torchrun kills its workers 30 s after SIGTERM, and a step can take longer. But the weights change
only at a step's very end, so a long step is dropped and the one before it is saved.
"""

import math
import os
import signal
import time
from pathlib import Path
from typing import Any

from xsagpt.configurator import Settings
from xsagpt.console import UserError
from xsagpt.corpus.loader import Loader
from xsagpt.training.parallel import World

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
LAUNCHER = os.getppid() if {"TORCHELASTIC_RUN_ID", "XSAGPT_SWEEP"} & set(os.environ) else None


def caught_signals() -> list[signal.Signals]:
    """SIGHUP stays ignored under nohup."""
    return [n for n in SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]


class Stop:
    def __init__(self, s: Settings, world: World, file: Path | None = None) -> None:
        self.world, self.grace = world, s.stop_grace
        self.file = file or Path(s.out_dir) / "STOP"
        self.received, self.received_at = 0, math.inf  # on this rank
        self.signal, self.failure = 0, ""  # what all ranks have agreed on
        self.step_seconds = math.inf  # the same on all ranks

    def __enter__(self) -> "Stop":
        self.handlers = {number: signal.signal(number, self.receive) for number in caught_signals()}
        return self

    def __exit__(self, *_: object) -> None:
        if not self.signal:  # else a second signal could still cut the exit short
            for number, handler in self.handlers.items():
                signal.signal(number, handler)

    def receive(self, number: int, _: Any = None) -> None:
        if not self.received:
            self.received, self.received_at = number, time.monotonic()

    def poll(self) -> None:
        if LAUNCHER and os.getppid() != LAUNCHER:  # torchrun or the sweep itself was killed
            self.receive(signal.SIGHUP)
        if self.world.rank == 0 and self.file.exists():
            self.file.unlink(missing_ok=True)
            self.receive(signal.SIGUSR1)

    def overdue(self) -> bool:
        """Collective: has a signal waited for longer than stop_grace?"""
        self.poll()
        late = time.monotonic() - self.received_at >= self.grace
        self.signal = max(self.world.gather(self.received if late else 0))
        return bool(self.signal)

    def drop_step(self) -> bool:
        """Between micro-steps. A short step just ends, with no word between the ranks."""
        return self.step_seconds > self.grace and self.overdue()

    def instead_of_batch(self, loader: Loader) -> bool:
        """Wait until every rank has a batch (False) or all must stop (True).

        The ranks meet every second, so a slow download never runs into a collective's time-out.
        """
        while True:
            ready, failure = False, ""
            try:
                ready = loader.ready(timeout=1)
            except (UserError, OSError) as error:
                failure = str(error)
            self.poll()
            readies, signals, failures = zip(
                *self.world.gather((ready, self.received, failure)), strict=True
            )
            self.signal, self.failure = max(signals), max(failures)
            if self.signal or self.failure or all(readies):
                return bool(self.signal or self.failure)

    def exit_status(self, step: int, folder: str) -> int:
        """0 only if the run is finished, so that `train && next` does not go on too soon."""
        advice = f"stopped at step {step}; the same command continues the run in {folder}"
        if self.failure:
            raise UserError(f"{self.failure}. Saved and {advice}.")
        if self.signal and self.world.rank == 0:
            print(f"{signal.Signals(self.signal).name}: saved and {advice}", flush=True)
        return 128 + self.signal if self.signal else 0
