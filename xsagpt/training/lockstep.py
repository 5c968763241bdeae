"""Keeping the ranks in step: they train on the same batch, and stop or save at the same moment.

What they must tell one another rides on the step's reduction of the loss. They meet apart from it
only to stop, or where that costs nothing: in a wait for data, after a pause, in a long step.

torchrun kills its workers 30 s after SIGTERM, and a step can take longer. But the weights change
only at a step's very end, so a long step is dropped and the one before it is saved.
"""

import signal
import time

import numpy as np
import torch
from torch import Tensor

from xsagpt.configurator import Settings
from xsagpt.corpus.batches import Batch, Batches
from xsagpt.parallel.world import World
from xsagpt.system.console import UserError
from xsagpt.training.stopping import Stop


class Stopped(Exception):
    """All ranks raise it together, with the weights as the last whole step left them."""


class Lockstep:
    def __init__(self, loader: Batches, stop: Stop, s: Settings, world: World) -> None:
        self.loader, self.stop, self.grace, self.world = loader, stop, s.stop_grace, world
        self.batch_hash, self.step_began = 0, 0.0  # on this rank
        # The same on all ranks:
        self.signal, self.failure = 0, ""  # why they stop
        self.clock = 0.0  # rank 0's, as the last step ended
        self.long_steps = True  # longer than stop_grace, or not yet timed
        self.must_meet = True  # before the next step

    @property
    def stopped(self) -> bool:
        return bool(self.signal or self.failure)

    def data_status(self, timeout: float) -> tuple[bool, str]:
        """Whether this rank's next batch is ready, and why it never will be."""
        try:
            return self.loader.ready(timeout), ""
        except (UserError, OSError) as error:
            return False, str(error)

    def next_batch(self, after_pause: bool) -> Batch:
        """While one waits for data the ranks meet every second, so a slow download never runs
        into a collective's time-out. They also meet after a pause, in which a signal may come."""
        while (after_pause or self.must_meet) and not self.stopped:
            ready, failure = self.data_status(timeout=1)
            reports = self.world.gather((ready, failure, self.stop.poll()))
            readies, failures, signals = zip(*reports, strict=True)
            self.signal, self.failure = max(signals), max(failures)
            if all(readies):
                break
        if self.stopped:
            raise Stopped
        batch = next(self.loader)
        self.batch_hash = int(batch.hash[:13], 16)  # 52 bits, which a float64 holds exactly
        self.step_began = time.monotonic()
        return batch

    def flags(self) -> list[float]:
        """What this rank adds to the step's reduction."""
        ready, _ = self.data_status(timeout=0)
        now = time.monotonic()
        return [self.batch_hash, self.stop.poll(), ready, now, now - self.step_began]

    def agree(self, flags: np.ndarray, step: int) -> None:
        """Take in every rank's `flags`, a row each."""
        hashes, signals, readies, clocks, seconds = flags.T
        if len(set(hashes)) > 1:
            raise UserError(f"the processes disagree about the batch of step {step + 1}")
        self.clock = float(clocks[0])
        self.long_steps = bool(seconds.max() > self.grace)
        self.must_meet = bool(self.long_steps or signals.any() or not readies.all())

    def stop_if_overdue(self) -> None:
        """Collective: has a signal waited for longer than stop_grace?"""
        received = self.stop.poll()
        late = time.monotonic() - self.stop.received_at >= self.grace
        self.signal = max(self.world.gather(received if late else 0))
        if self.signal:
            raise Stopped

    def drop_step_if_overdue(self) -> None:
        """Between micro-steps. A short step just ends, with no word between the ranks."""
        if self.long_steps:
            self.stop_if_overdue()

    def exit_status(self, step: int, folder: str) -> int:
        """0 only if the run is finished, so that `train && next` does not go on too soon."""
        advice = f"stopped at step {step}; the same command continues the run in {folder}"
        if self.failure:
            raise UserError(f"{self.failure}. Saved and {advice}.")
        if self.signal and self.world.rank == 0:
            print(f"{signal.Signals(self.signal).name}: saved and {advice}", flush=True)
        return 128 + self.signal if self.signal else 0


def read_results(
    loss: Tensor, norm: Tensor, step: int, world: World, ranks: Lockstep | None
) -> tuple[float, float]:
    """The ranks' mean loss and the gradient's norm. Their flags share the one collective."""
    table = world.exchange(torch.stack([loss, norm]), ranks.flags() if ranks else [])
    losses, norms, flags = table[:, 0], table[:, 1], table[:, 2:]
    if ranks:
        ranks.agree(flags, step)
    return float(np.float32(losses.mean())), float(norms[0])
