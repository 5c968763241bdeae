"""From a name in attn_mode to a class: one of model.py's, one in ideas/, or one in any file."""

import ast
import copy
import difflib
import re
import sys
import traceback
import zlib
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from .mixer import Mixer

FILE = re.compile(r"(?P<file>.+\.py)(:(?P<name>\w+))?")  # my_idea.py, or my_idea.py:Class


def parts_of(mode: str, table: Mapping[str, Any]) -> list[str]:
    """xsa+gate -> [xsa, gate]. Raises ValueError if a part is neither in the table nor a file."""
    known = list(table)
    names, pieces = [], [mode] if mode in known else mode.split("+")
    while pieces:
        ends = [n for n, piece in enumerate(pieces, 1) if FILE.fullmatch(piece.strip())]
        path = "+".join(pieces[: min(ends, default=1)])  # it may hold a +, as c++/idea.py does
        whole = pieces[0].strip() not in known and ("/" in path or path.strip() in table)
        names.append((path if whole else pieces[0]).strip())
        del pieces[: min(ends, default=1) if whole else 1]
    for name in names:
        if name not in table and not FILE.fullmatch(name):
            # Swapped letters are the commonest slip, and the one that difflib ranks worst.
            close = [f"{name}.py"] if Path(f"{name}.py").is_file() else []
            close += [other for other in known if sorted(other) == sorted(name.lower())]
            close += difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.3)
            hint = f" Did you mean {close[0]}?" if close else ""
            subject = f"attn_mode={mode}" + (f": {name!r}" if len(names) > 1 else "")
            raise ValueError(f"{subject} is not one of {', '.join(known)}, nor a .py file.{hint}")
    return names


def file_in(name: str) -> str:
    """my_idea.py:Class -> my_idea.py"""
    return match["file"] if (match := FILE.fullmatch(name)) else name


def copy_name(file: str) -> str:
    """Of an idea's file as it was typed: the stem of its copy in a run, a sweep or an export."""
    stem = re.sub(r"\W", "_", Path(file).stem, flags=re.ASCII)
    return f"idea_{stem}_{zlib.crc32(file.encode(errors='replace')):08x}"


class Modes(MutableMapping[str, Any]):
    """Lists the classes that it was given and the files in ideas/. It also takes any path."""

    def __init__(self, network: str, network_file: str) -> None:
        self.network, self.network_file = network, Path(network_file)  # model.py
        self.classes: dict[str, Any] = {}
        self.modules: dict[Path, ModuleType] = {}  # each file is read and run once
        self.asked: dict[str, ModuleType] = {}  # the same, by the name that was typed
        self.readings = 0  # how often those were forgotten
        folders = (Path(folder, "ideas") for folder in sys.modules[__package__].__path__)
        files = sorted(file for folder in folders for file in folder.glob("[!_.]*.py"))
        self.shipped = {file.stem: file for file in files}

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self.classes, *self.shipped]))

    def __len__(self) -> int:
        return len(self.classes.keys() | self.shipped.keys())

    def __contains__(self, name: object) -> bool:
        path = self.locate(str(name))
        return name in self.classes or bool(path and (path in self.modules or path.is_file()))

    def __getitem__(self, name: str) -> Any:
        if name in self.classes:
            return self.classes[name]
        if not (path := self.locate(name)):
            raise KeyError(name)
        file = file_in(name)
        if path not in self.modules:
            self.modules[path] = self.execute(path, file)
        self.asked[file] = self.modules[path]
        return idea_in(self.modules[path], file, name[len(file) + 1 :])

    def __setitem__(self, name: str, idea: Any) -> None:
        self.classes[name] = idea

    def __delitem__(self, name: str) -> None:
        if not any([self.classes.pop(name, None), self.shipped.pop(name, None)]):
            raise KeyError(name)

    def __ior__(self, more: Mapping[str, Any]) -> "Modes":
        self.update(more)
        return self

    def __or__(self, more: Mapping[str, Any]) -> "Modes":
        return self.copy().__ior__(more)

    def __ror__(self, first: Mapping[str, Any]) -> dict[str, Any]:
        return {**first, **self}

    def __repr__(self) -> str:
        return f"Modes({', '.join(self)})"

    def copy(self) -> "Modes":
        other = copy.copy(self)
        other.classes, other.shipped = dict(self.classes), dict(self.shipped)
        return other

    def locate(self, name: str) -> Path | None:
        """A copy of model.py, as in an export, goes with the copies of ideas that lie beside it."""
        ending = self.network_file.name.partition(".")[2]  # py, or from-step-9.py
        carried = self.network_file.with_name(f"{copy_name(file_in(name))}.{ending}")
        if carried.is_file():
            return carried
        if FILE.fullmatch(name):
            return Path(file_in(name)).expanduser().resolve()
        return self.shipped.get(name)

    def forget_edited(self) -> None:
        """For a process that runs one command after another, as a notebook does."""
        for path, module in self.modules.items():
            if not path.is_file() or path.read_bytes() != module.__source__:
                self.modules.clear()  # all, since one idea may build on another
                self.asked.clear()
                self.readings += 1
                return

    def execute(self, path: Path, typed: str) -> ModuleType:
        try:
            source = path.read_bytes()
        except OSError as error:
            raise ValueError(f"attn_mode={typed}: cannot read {path}: {error.strerror}") from None
        module = ModuleType(f"{self.network}_{copy_name(str(path))}")
        vars(module).update(__file__=str(path), __package__=__package__, __source__=source)
        sys.modules[module.__name__] = module  # where dataclasses and pickle look for it
        folder = str(Path(typed).expanduser().resolve().parent)
        if FILE.fullmatch(typed) and folder not in sys.path:
            sys.path.append(folder)  # so that it can import the files beside it
        try:
            tree = ast.parse(source, path)
            if any(isinstance(node, ast.ClassDef) for node in ast.walk(tree)):  # else, no idea
                with known_as(sys.modules[self.network], "model", "xsagpt.model"):
                    exec(compile(tree, path, "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:  # the user's code, which may raise anything
            raise ValueError(f"{typed}{what_failed(error, path)}") from None
        return module


@contextmanager
def known_as(module: ModuleType, *names: str) -> Iterator[None]:
    """An idea must get the very classes of the network that loads it, by either name."""
    before = {name: sys.modules[name] for name in names if name in sys.modules}
    sys.modules.update(dict.fromkeys(names, module))
    try:
        yield
    finally:
        for name in names:
            del sys.modules[name]
        sys.modules.update(before)


def what_failed(error: BaseException, path: Path) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines, message = [frame.lineno for frame in frames if frame.filename == str(path)], str(error)
    if isinstance(error, SyntaxError) and not lines:
        lines, message = [error.lineno] if error.lineno else [], error.msg
    place = f", line {lines[-1]}" if lines else ""
    return f"{place}: {type(error).__name__}: {message}"


def idea_in(module: ModuleType, file: str, wanted: str) -> Any:
    """The class that is named, or the only one whose name does not begin with an underscore."""
    ideas = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Mixer)
        if value.__module__ == module.__name__
    }
    public = [name for name in ideas if not name.startswith("_")]
    if wanted in ideas or (not wanted and len({ideas[name] for name in public}) == 1):
        return ideas[wanted or public[0]]
    if not public:
        raise ValueError(f"{file} holds no idea: a class that inherits from Attention or Mixer")
    problem = f"has no idea called {wanted}" if wanted else "holds several ideas"
    raise ValueError(f"{file} {problem}. Name one of {', '.join(f'{file}:{n}' for n in public)}")
