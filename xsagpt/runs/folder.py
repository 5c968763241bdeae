"""Who may write in a run's folder, and whether every node sees it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from xsagpt.configurator import Settings
from xsagpt.parallel.world import World
from xsagpt.runs import outcome
from xsagpt.runs.record import Record, write_record
from xsagpt.runs.resume import check_same_experiment
from xsagpt.system.console import Diverged, UserError, notice

LOCK_SECONDS = 5  # a job that was just killed may still be exiting
NFS_SECONDS = 75  # by default NFS remembers for up to 60 s that a file was missing


@contextmanager
def claim(s: Settings, world: World) -> Iterator[Record | None]:
    """Hold the folder against other jobs, and give the record of the run to continue, if any."""
    lock = FileLock(Path(s.out_dir) / ".lock")  # the system frees it when the process dies

    def take() -> Record | None:
        try:
            if not s.eval_only:
                lock.acquire(timeout=LOCK_SECONDS)
        except Timeout:
            raise UserError(
                f"another job is training in {s.out_dir}. Wait for it, or choose another out_dir."
            ) from None
        return check_same_experiment(s)

    try:
        yield world.on_first(take)
    finally:
        lock.release()


def begin(s: Settings, old: Record | None, data: Record, step: int, world: World) -> Record:
    """Record this launch, and make sure that every node sees the same folder."""
    record = world.on_first(lambda: write_record(s, old, data, step, world))

    def look() -> None:
        for second in range(NFS_SECONDS):
            with suppress(OSError):
                if record["launch_id"] in (Path(s.out_dir) / "config.json").read_text():
                    return
            if second == 5:
                notice(f"rank {world.rank} does not see {s.out_dir} yet, and waits a minute", True)
            time.sleep(1)
        raise UserError(f"out_dir={s.out_dir} must be on a file system that all nodes share")

    world.together(look)
    return record


@contextmanager
def training_in(folder: Path, rank: int) -> Iterator[None]:
    """Notes a divergence. A crash leaves `.training` behind, and scripts/train.slurm then
    requeues the job: torchrun's exit status does not tell a crash from a stop or a mistake."""
    if rank != 0:
        yield
        return
    marker = folder / ".training"
    marker.touch()
    try:
        yield
    except UserError as error:
        if isinstance(error, Diverged):
            outcome.note_failure(folder, str(error), diverged=True)
        marker.unlink(missing_ok=True)
        raise
    marker.unlink(missing_ok=True)
