"""One copy of the code for all the cells of a sweep, so that it can be edited meanwhile."""

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

import xsagpt
from xsagpt.model import ATTENTION
from xsagpt.runs.record import git_commit
from xsagpt.source import code, tree
from xsagpt.system.console import notice


def running() -> tree.Files:
    """The code as this process has read it, with every idea that it has loaded."""
    files = code.RUNNING | code.copies(ATTENTION.files_loaded())
    return {name: content for name, content in files.items() if name != "COMMIT"}


def write(folder: Path) -> None:
    tree.write(running() | {"COMMIT": (git_commit() or "").encode()}, folder)


@contextmanager
def taken() -> Iterator[dict[str, str]]:
    """Gives the environment of a process that runs from the copy."""
    with tempfile.TemporaryDirectory(prefix="xsagpt-sweep-") as folder:
        write(Path(folder))
        yield tree.environment(Path(folder))


def share_with_job(root: Path, command: Sequence[str]) -> None:
    """The tasks of a Slurm array, and a job that is requeued, start hours apart. The first leaves
    a snapshot, and the others start again from that if the code has been edited. `command` is the
    module that is running, and its arguments."""
    job = os.environ.get("SLURM_ARRAY_JOB_ID") or os.environ.get("SLURM_JOB_ID")
    folder = root.resolve() / ".code" / f"job-{job}"
    if not job or xsagpt.PACKAGE.resolve().parent == folder:
        return
    later = "SLURM_ARRAY_JOB_ID" in os.environ or int(os.environ.get("SLURM_RESTART_COUNT", 0))
    if not later and os.environ.get("RANK", "0") != "0":
        return
    with FileLock(folder.with_suffix(".lock")):
        if not (later and (folder / "xsagpt/COMMIT").exists()):  # the last file to be written
            shutil.rmtree(folder, ignore_errors=True)
            write(folder)
            return
    if running().items() <= tree.read(folder).items():
        return
    notice(f"the code has been edited since job {job} began; using the job's own, in {folder}")
    os.execve(sys.executable, [sys.executable, "-P", "-m", *command], tree.environment(folder))
