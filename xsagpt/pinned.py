"""Import the network's files from bytes that are read once, and remember those bytes.

Importing torch takes seconds, and people edit model.py meanwhile. Reading the file again later
would keep a copy of code that never ran.
"""

import os
import re
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import Any

import xsagpt

# A run's folder, or its copy of model.py, to import instead. Or "current": use today's code anyway.
VARIABLE, CURRENT = "XSAGPT_CODE", "current"


@cache
def read_once(path: Path) -> bytes:
    return path.read_bytes()


def chosen_model() -> Path | None:
    """The model.py that the user has asked for in place of the project's."""
    if (choice := os.environ.get(VARIABLE, "")) in ("", CURRENT):
        return None
    path = Path(choice).expanduser().absolute()
    path = path / "model.py" if path.is_dir() else path
    if not path.is_file() or path.suffix != ".py":
        raise SystemExit(f"error: {VARIABLE}={choice} is no model.py, nor a folder that holds one")
    return path


@cache
def network_paths() -> dict[str, Path]:
    """Module -> file: model.py, and all that it reaches by `from .name import ...`."""
    folders, ending = list(map(Path, xsagpt.__path__)), ".py"
    paths = {"model": folders[-1] / "model.py"}
    if chosen := chosen_model():  # model.from-step-9.py goes with ops.from-step-9.py
        ending = "." + chosen.name.partition(".")[2]
        paths, folders = {"model": chosen}, [chosen.parent]
    waiting = list(paths.values())
    while waiting:
        for match in re.findall(rb"^\s*from \.(\w+) import", read_once(waiting.pop()), re.M):
            name = match.decode()
            found = [path for folder in folders if (path := folder / f"{name}{ending}").is_file()]
            if chosen and not found:
                raise SystemExit(f"error: {chosen} needs {name}{ending} beside it")
            if found and name not in paths:
                paths[name] = found[0]
                waiting.append(found[0])
    return paths


class Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(read_once(Path(self.path)), self.path)


class Finder:
    @staticmethod
    def find_spec(fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, name = fullname.partition(".")
        if package != "xsagpt" or name not in network_paths():
            return None
        file = network_paths()[name]
        if target:  # importlib.reload, as in a notebook
            read_once.cache_clear()
        return spec_from_file_location(fullname, file, loader=Loader(fullname, str(file)))
