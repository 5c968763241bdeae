"""Who may write in a run's folder, and whether every node sees it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from xsagpt.configurator import Settings
from xsagpt.console import UserError
from xsagpt.corpus.index import Index
from xsagpt.runs.record import Record, write_record
from xsagpt.runs.resume import check_same_experiment
from xsagpt.training.parallel import World


@contextmanager
def claim(s: Settings, world: World) -> Iterator[Record | None]:
    """Hold the folder against other jobs, and give the record of the run to continue, if any."""
    lock = FileLock(Path(s.out_dir) / ".lock")  # the system frees it when the process dies

    def take() -> Record | None:
        try:
            if not s.eval_only:
                lock.acquire(timeout=5)  # a job that was just killed may still be exiting
        except Timeout:
            raise UserError(
                f"another job is training in {s.out_dir}. Wait for it, or choose another out_dir."
            ) from None
        return check_same_experiment(s)

    try:
        yield world.on_first(take)
    finally:
        lock.release()


def begin(s: Settings, old: Record | None, index: Index, step: int, world: World) -> Record:
    """Record this launch, and make sure that every node sees the same folder."""
    record = world.on_first(lambda: write_record(s, old, index, step, world))

    def look() -> None:
        for _ in range(40):  # a network file system may take a moment
            with suppress(OSError):
                if record["launch_id"] in (Path(s.out_dir) / "config.json").read_text():
                    return
            time.sleep(0.25)
        raise UserError(f"out_dir={s.out_dir} must be on a file system that all nodes share")

    world.together(look)
    return record
