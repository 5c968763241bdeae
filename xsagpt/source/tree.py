"""A folder of xsagpt's code: reading it, copying it, running from it, and its digests."""

import ast
import os
from functools import cache
from pathlib import Path

import xsagpt
from xsagpt.source import syntax

Files = dict[str, bytes]  # by their paths inside the package, as a wheel lays it out

# The files behind a loss: model.py, all that it imports, and these. An edit to any other makes no
# run stale. The loader is judged by what it delivered, a run's batch_hash and val_hash.
COUNTED = ("train.py", "optim.py", "parallel/", "kernels/", "tasks/", "training/")
NOT_COUNTED = (  # in those folders, what only checks, reports or stops
    "parallel/loopback.py",
    "training/check_optimizer.py",
    "training/costs.py",
    "training/inherit.py",
    "training/memory.py",
    "training/metrics.py",
    "training/resolve.py",
    "training/stopping.py",
    "training/wandb_log.py",
    "training/work.py",
)
AT_THE_TOP = ("config", "eval", "ideas")  # in a clone, beside the scripts and any plug-ins


def under(folder: Path, pattern: str = "**/*") -> Files:
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in sorted(folder.glob(pattern))
        if path.suffix not in (".pyc", ".pyi") and not path.name.startswith(".") and path.is_file()
    }


def read(folder: Path) -> Files:
    """`folder` holds xsagpt/: it is a clone, site-packages, or what `write` wrote."""
    files = under(folder / "xsagpt")
    if "model.py" not in files:
        files = under(folder, "*.py") | files
        for name in (*AT_THE_TOP, *(file.parent.name for file in folder.glob("*/plugin.py"))):
            files = under(folder, f"{name}/**/*") | files
    return files


def write(files: Files, folder: Path) -> None:
    for name, content in files.items():
        path = folder / "xsagpt" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def environment(folder: Path) -> dict[str, str]:
    """Of a `python -P` that imports xsagpt from `folder`. The user's own modules stay in reach."""
    path = [str(folder), str(xsagpt.PACKAGE.parent), os.environ.get("PYTHONPATH")]
    kept = {name: value for name, value in os.environ.items() if name != xsagpt.CODE_VARIABLE}
    return kept | {"PYTHONPATH": os.pathsep.join(filter(None, path))}


@cache
def imported_files(name: str, source: bytes) -> list[str]:
    """The paths that a file's imports from this package may have."""
    package = ".".join(["xsagpt", *Path(name).parent.parts])
    modules = [module.split(".") for module in syntax.imports_in(ast.parse(source), package)]
    stems = ["/".join(rest) for top, *rest in modules if top == "xsagpt" and rest]
    return [f"{stem}.py" for stem in stems] + [f"{Path(stem).parent}/__init__.py" for stem in stems]


def network(files: Files) -> Files:
    """model.py, and all of the package that it leads to."""
    found, waiting = {}, ["model.py"]
    while waiting:
        if (name := waiting.pop()) in files and name not in found:
            found[name] = files[name]
            waiting += imported_files(name, files[name])
    return found


def digests(files: Files) -> dict[str, str]:
    """Of the syntax of each file that counts. Losses are compared only if these are equal."""
    counted = [name for name in files if name.startswith(COUNTED) and name not in NOT_COUNTED]
    names = sorted({*network(files), *(name for name in counted if name.endswith(".py"))})
    return {name: syntax.meaning(files[name]) for name in names}
