"""When a run saves a checkpoint."""

import time
from collections.abc import Callable

from xsagpt.configurator import Settings
from xsagpt.parallel.world import World
from xsagpt.runs.checkpoint import Progress


def every(interval: int, step: int) -> bool:
    """An interval of 0 means never."""
    return interval > 0 and step % interval == 0


class Saver:
    """Every rank must decide alike, so all go by rank 0's clock."""

    def __init__(
        self,
        write: Callable[[], None],
        progress: Progress,
        resumed: bool,
        s: Settings,
        world: World,
    ) -> None:
        self.write, self.progress, self.s, self.world = write, progress, s, world
        self.saved_step = progress.step if resumed else None
        self.saved_at = world.on_first(time.monotonic)

    def due(self, evaluated: bool, clock: float) -> bool:
        s, step = self.s, self.progress.step
        is_best = self.progress.best_step == step
        return (
            (evaluated and (s.always_save_checkpoint or is_best))
            or every(s.checkpoint_interval, step)
            or every(s.milestone_interval, step)
            or 0 < 60 * s.checkpoint_minutes <= clock - self.saved_at
        )

    def save(self) -> None:
        """Untrained weights follow from the seed, and are saved only if they are the result."""
        untrained = self.progress.step == 0 and self.s.max_iters > 0
        if untrained or self.progress.step == self.saved_step:
            return
        with self.world.patiently():
            self.write()
            self.saved_step, self.saved_at = self.progress.step, self.world.on_first(time.monotonic)
