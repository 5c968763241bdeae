"""From an idea's name to its classes: one of model.py's, a file in ideas/, or any file."""

import ast
import builtins
import difflib
import re
import sys
import traceback
import zlib
from collections.abc import Iterator, MutableMapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from .part import Part

FILE = re.compile(r"(?P<file>.+\.py)(:(?P<name>\w+))?")  # my_idea.py, or my_idea.py:Class
NEVER_BESIDE = {"model", "xsagpt", "torch", *sys.stdlib_module_names}  # an idea's imports


def file_in(name: str) -> str:
    """my_idea.py:Class -> my_idea.py"""
    return match["file"] if (match := FILE.fullmatch(name)) else name


def copy_name(file: str) -> str:
    """Of an idea's file as it was typed: the stem of its copy in a run, a sweep or an export."""
    stem = re.sub(r"\W", "_", Path(file).stem, flags=re.ASCII)
    return f"idea_{stem}_{zlib.crc32(file.encode(errors='replace')):08x}"


class Modes(MutableMapping[str, Any]):
    """A table of the kinds of attention, which also finds any idea by its name or its path."""

    def __init__(self, network: str, built_in: dict[str, Any]) -> None:
        self.network = sys.modules[network]  # model.py
        self.built_in, self.classes = set(built_in), built_in
        self.modules: dict[Path, ModuleType] = {}  # each file is read and run once
        self.asked: dict[str, ModuleType] = {}  # the same, by the name that was typed
        self.readings = 0  # how often those were forgotten
        package = sys.modules[self.network.__package__ or ""]
        self.folders = [Path(folder) for folder in package.__path__]
        files = sorted(file for folder in self.folders for file in folder.glob("ideas/[!_.]*.py"))
        self.shipped = {file.stem: file for file in files}

    # As a dictionary.

    def __iter__(self) -> Iterator[str]:
        return (name for name in self.short_names() if self.is_attention(name))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, name: object) -> bool:
        path = self.locate(str(name))
        return name in self.classes or bool(path and (path in self.modules or path.is_file()))

    def __getitem__(self, name: str) -> Any:
        if name not in self.classes and not self.locate(name):
            raise KeyError(name)
        return min(self.classes_in(name), key=lambda idea: idea.part_kind != "attention")

    def __setitem__(self, name: str, idea: Any) -> None:
        self.classes[name] = idea

    def __delitem__(self, name: str) -> None:
        del self.classes[name]

    # Names.

    def short_names(self) -> list[str]:
        return list(dict.fromkeys([*self.classes, *self.shipped]))

    def is_attention(self, name: str) -> bool:
        """And nothing else. A file with a fault is listed, so that using it names the fault."""
        try:
            return all(idea.part_kind == "attention" for idea in self.classes_in(name))
        except ValueError:
            return True

    def split(self, joined: str, setting: str = "attn_mode") -> list[str]:
        """xsa+gate -> [xsa, gate]. Raises ValueError if one is neither known nor a file."""
        known = self.short_names()
        names, pieces = [], [joined] if joined in known else joined.split("+")
        while pieces:
            ends = [n for n, piece in enumerate(pieces, 1) if FILE.fullmatch(piece.strip())]
            path = "+".join(pieces[: min(ends, default=1)])  # it may hold a +, as c++/idea.py does
            whole = pieces[0].strip() not in known and ("/" in path or path.strip() in self)
            names.append((path if whole else pieces[0]).strip())
            del pieces[: min(ends, default=1) if whole else 1]
        for name in names:
            if name not in self and not FILE.fullmatch(name):
                # Swapped letters are the commonest slip, and the one that difflib ranks worst.
                close = [f"{name}.py"] if Path(f"{name}.py").is_file() else []
                close += [other for other in known if sorted(other) == sorted(name.lower())]
                close += difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.3)
                hint = f" Did you mean {close[0]}?" if close else ""
                subject = f"{setting}={joined}" + (f": {name!r}" if len(names) > 1 else "")
                listed = ", ".join(self if setting == "attn_mode" else known)
                raise ValueError(f"{subject} is not one of {listed}, nor a .py file.{hint}")
        return names

    def names_in(self, config: Any) -> list[str]:
        """What attn_mode and idea name, in that order. A plain `sa` is no idea."""
        names = [] if config.attn_mode == "sa" else self.split(config.attn_mode)
        return names + (self.split(config.idea, "idea") if config.idea else [])

    # Classes and their files.

    def classes_in(self, name: str) -> list[Any]:
        """One for each part that the idea changes."""
        if name in self.built_in:
            for path in (self.shipped.get(name), Path("ideas", f"{name}.py")):
                if path and path.is_file():
                    raise ValueError(f"{name} is one of model.py's, and also {path}: rename that")
        if name in self.classes:
            return [self.classes[name]]
        file = file_in(name)
        self.asked[file] = self.run(self.read(file, self.locate(name)), file)
        return ideas_in(self.asked[file], file, name[len(file) + 1 :])

    def classes_of(self, config: Any) -> list[tuple[str, Any]]:
        """(name, class) of each part of each of its ideas."""
        return [(name, idea) for name in self.names_in(config) for idea in self.classes_in(name)]

    def files_of(self, config: Any) -> dict[str, ModuleType]:
        """Its ideas' files, those that they build on and those that they import from beside them,
        by the names that their copies get. Each module has the bytes that ran, as `__source__`."""
        typed = {file_in(name) for name in self.names_in(config)}
        used = {base.__module__ for _, idea in self.classes_of(config) for base in idea.__mro__}
        named = [self.asked[name] for name in typed & self.asked.keys()]
        return with_helpers(
            {
                name: module
                for name, module in self.asked.items()
                if name in typed or (module.__name__ in used and module not in named)
            }
        )

    def files_loaded(self) -> dict[str, ModuleType]:
        return with_helpers(self.asked)

    def locate(self, name: str) -> Path | None:
        """A copy of the code, as in a run or an export, comes with copies of its ideas."""
        for folder in self.folders:
            if (carried := folder / f"{copy_name(file_in(name))}.py").is_file():
                return carried
        if FILE.fullmatch(name):
            return Path(file_in(name)).expanduser().resolve()
        return self.shipped.get(name)

    def forget_edited(self) -> None:
        """For a process that runs one command after another, as a notebook does."""
        if any(not p.is_file() or p.read_bytes() != m.__source__ for p, m in self.modules.items()):
            self.modules.clear()  # all, since one idea may build on another
            self.asked.clear()
            self.readings += 1

    # Loading. Each file is a module under a name of its own, so two called helper.py do not clash.

    def read(self, typed: str, path: Any) -> ModuleType:
        """The file, and those beside it that it imports. None of them is run yet."""
        if path in self.modules:
            return self.modules[path]
        try:
            source = path.read_bytes()
            tree = ast.parse(source, path)
        except OSError as error:
            raise ValueError(f"{typed}: cannot read {path}: {error.strerror}") from None
        except (SyntaxError, ValueError) as error:
            raise ValueError(f"{typed}{what_failed(error, path)}") from None
        module: Any = ModuleType(f"{self.network.__name__}_{copy_name(str(path))}")
        module.__file__, module.__package__ = str(path), self.network.__package__
        module.__source__, module.__helpers__ = source, {}
        self.modules[path] = module
        for name in imported_by(tree):
            helper = helper_name(typed, name)
            found: Any = self.locate(helper)
            if found.parent not in self.folders or found.stem != copy_name(helper):  # no copy
                found = path.with_name(f"{name}.py")
            if name not in NEVER_BESIDE and found.is_file() and found != path:
                module.__helpers__[name] = self.read(helper, found)
        return module

    def run(self, module: Any, typed: str) -> ModuleType:
        if "__builtins__" in vars(module):  # it has run, or is running
            return module
        module.__builtins__ = vars(builtins) | {"__import__": partial(self.importing, module)}
        sys.modules[module.__name__] = module  # where dataclasses and torch.compile look for it
        try:
            exec(compile(module.__source__, module.__file__, "exec", 0, True), vars(module))
        except (Exception, SystemExit) as error:  # the user's code, which may raise anything
            del self.modules[Path(module.__file__)], module.__builtins__
            raise ValueError(f"{typed}{what_failed(error, module.__file__)}") from None
        return module

    def importing(self, module: Any, name: str, *arguments: Any) -> Any:
        """`import` in an idea. It gets the very network that loads it, as an export's must."""
        takes_names = len(arguments) > 2 and arguments[2]  # from name import ...
        if name == "model" or (name == "xsagpt.model" and takes_names):
            return self.network
        if name in module.__helpers__:
            return self.run(module.__helpers__[name], f"{name}.py")
        if name == "xsagpt.optim" and not self.network.__name__.startswith("xsagpt."):
            return Untrained(name)
        return builtins.__import__(name, *arguments)


class Untrained(ModuleType):
    """xsagpt.optim in an export, which is not trained by it and may lack xsagpt."""

    def __getattr__(self, name: str) -> type:
        return type(name, (Part,), {"part_kind": name.lower()})


def imported_by(tree: ast.AST) -> list[str]:
    """The plain names in its import statements, wherever they stand."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names.append(node.module or "")
    return [name for name in names if name.isidentifier()]


def helper_name(typed: str, imported: str) -> str:
    folder = Path(typed).parent if FILE.fullmatch(typed) else Path("ideas")
    return str(folder / f"{imported}.py")


def with_helpers(files: dict[str, ModuleType]) -> dict[str, ModuleType]:
    found, waiting = {}, list(files.items())
    while waiting:
        typed, module = waiting.pop()
        if typed not in found:
            found[typed] = module
            waiting += [(helper_name(typed, n), m) for n, m in module.__helpers__.items()]
    return dict(sorted(found.items()))


def what_failed(error: BaseException, path: Path | str) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines, message = [frame.lineno for frame in frames if frame.filename == str(path)], str(error)
    if isinstance(error, SyntaxError) and not lines:
        lines, message = [error.lineno] if error.lineno else [], error.msg
    place = f", line {lines[-1]}" if lines else ""
    return f"{place}: {type(error).__name__}: {message}"


def ideas_in(module: ModuleType, file: str, wanted: str) -> list[Any]:
    """The class that is named; or else those whose names do not begin with an underscore."""
    ideas = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Part)
        if value.__module__ == module.__name__
    }
    if wanted in ideas:
        return [ideas[wanted]]
    public = {value: name for name, value in ideas.items() if not name.startswith("_")}
    if not public:
        raise ValueError(
            f"{file} holds no idea: a class that inherits from Attention, Mixer, MLP, Norm, Block, "
            "GPT, Muon, AdamW or Schedule"
        )
    if not wanted and len({idea.part_kind for idea in public}) == len(public):
        return list(public)
    problem = f"has no idea called {wanted}" if wanted else "holds several ideas"
    choices = ", ".join(f"{file}:{name}" for name in public.values())
    raise ValueError(f"{file} {problem}. Name one of {choices}")
