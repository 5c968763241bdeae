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
from xsagpt import pinned
from xsagpt.console import notice
from xsagpt.modes import FILE, copy_name
from xsagpt.runs.record import git_commit
from xsagpt.source import code

PACKAGE, TOP = Path(xsagpt.__path__[0]), Path(xsagpt.__path__[-1])  # one folder, once installed


def write(folder: Path) -> None:
    """The package as a wheel lays it out, with the code as this process has read it."""
    package, caches = folder / "xsagpt", shutil.ignore_patterns("__pycache__", "*.pyi")

    def copy(source: str | Path, target: str | Path) -> None:
        Path(target).write_bytes(pinned.read_once(Path(source)))

    shutil.copytree(PACKAGE, package, ignore=caches, copy_function=copy)
    if TOP != PACKAGE:
        for name in ("config", "ideas", "translation"):
            shutil.copytree(
                TOP / name, package / name, ignore=caches, copy_function=copy, dirs_exist_ok=True
            )
        for script in TOP.glob("*.py"):
            if not (package / script.name).exists():  # the package's own comes first
                copy(script, package / script.name)
    code.copy_network(package)
    for typed, module in code.TABLE.asked.items() if code.TABLE else ():
        if FILE.fullmatch(typed):
            (package / f"{copy_name(typed)}.py").write_bytes(module.__source__)
        else:
            (package / "ideas" / f"{typed}.py").write_bytes(module.__source__)
    (package / "COMMIT").write_text(git_commit() or "")


def content(folder: Path) -> dict[Path, bytes]:
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.py")}


def environment(folder: Path) -> dict[str, str]:
    """Of a process that imports xsagpt from `folder`. The user's own modules stay in reach."""
    path = [str(folder), str(PACKAGE.parent), os.environ.get("PYTHONPATH")]
    kept = {name: value for name, value in os.environ.items() if name != pinned.VARIABLE}
    return kept | {"PYTHONPATH": os.pathsep.join(filter(None, path))}


@contextmanager
def taken() -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory(prefix="xsagpt-sweep-") as folder:
        write(Path(folder))
        yield environment(Path(folder))


def share_with_job(root: Path, command: Sequence[str]) -> None:
    """The tasks of a Slurm array, and a job that is requeued, start hours apart. The first leaves
    a snapshot, and the others start again from that if the code has been edited. `command` is the
    module that is running, and its arguments."""
    job = os.environ.get("SLURM_ARRAY_JOB_ID") or os.environ.get("SLURM_JOB_ID")
    folder = root.resolve() / ".code" / f"job-{job}"
    if not job or PACKAGE.resolve().parent == folder:
        return
    later = "SLURM_ARRAY_JOB_ID" in os.environ or int(os.environ.get("SLURM_RESTART_COUNT", 0))
    if not later and os.environ.get("RANK", "0") != "0":
        return
    with FileLock(folder.with_suffix(".lock")):
        if not (later and (folder / "xsagpt/COMMIT").exists()):  # the last file to be written
            shutil.rmtree(folder, ignore_errors=True)
            write(folder)
            return
    with tempfile.TemporaryDirectory() as now:
        write(Path(now))
        if content(Path(now)) == content(folder):
            return
    notice(f"the code has been edited since job {job} began; using the job's own, in {folder}")
    os.execve(sys.executable, [sys.executable, "-P", "-m", *command], environment(folder))
