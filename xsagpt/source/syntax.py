"""Reading Python's source without running it: what it says, and which files it imports."""

import ast
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import xsagpt
from xsagpt import pinned
from xsagpt.files import digest

# Read now, so that a run records the code that it has imported, whatever is saved later.
for file in (*Path(xsagpt.__path__[0]).rglob("*.py"), Path(xsagpt.__path__[-1], "train.py")):
    with suppress(OSError):  # an editor's lock may be a link to nothing
        pinned.read_once(file)


def is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def outline(node: object) -> object:
    """The syntax without comments, docstrings or layout. Empty fields are left out, so that it is
    the same in every version of Python."""
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.AST):
        parts = {name: outline(value) for name, value in ast.iter_fields(node) if value}
        return [type(node).__name__, {name: part for name, part in parts.items() if part}]
    if isinstance(node, list):
        return [outline(item) for item in node if not is_docstring(item)]
    return node


def meaning(node: object) -> str:
    return digest(outline(node))[:12]


def imports_in(tree: ast.AST, package: str) -> Iterator[str]:
    """Every name that may be a module: `from a import b` gives a and a.b."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def installed(place: str) -> bool:
    return bool({"site-packages", "dist-packages"} & set(Path(place).parts))


def file_among(bases: Iterable[str], names: list[str]) -> Path | None:
    for path in (Path(base, *names) for base in bases):
        for file in (path / "__init__.py", path.with_name(f"{path.name}.py")):
            if file.is_file():
                return file
    return None


@cache
def our_file(module: str) -> Path | None:
    return file_among(xsagpt.__path__, module.split(".")[1:])


def file_of(module: str) -> Path | None:
    """Of one of our modules, or of one of the user's own. None for an installed package."""
    top, *rest = module.split(".")
    if top == "xsagpt":
        return our_file(module)
    if top == "torch" or top in sys.stdlib_module_names:
        return None
    with suppress(ImportError, ValueError, AttributeError):
        if spec := importlib.util.find_spec(top):
            places = spec.submodule_search_locations or [str(spec.origin).removesuffix(".py")]
            return file_among([place for place in places if not installed(place)], rest)
    return None


@cache
def summary(source: bytes, package: str) -> tuple[str, list[str]]:
    """A file's meaning, and what it imports."""
    try:
        tree = ast.parse(source)
        return meaning(tree), list(imports_in(tree, package))
    except (SyntaxError, ImportError, ValueError):  # in a file that the run never imports
        return digest(source.hex())[:12], []


def with_imports(modules: Iterable[str], apart: Iterable[str]) -> dict[str, str]:
    """Module -> its meaning, for these and all that they import, other than those in `apart`."""
    found, waiting, seen = {}, list(modules), set(apart)
    while waiting:
        if (name := waiting.pop()) not in seen and (file := file_of(name)):
            package = name if file.name == "__init__.py" else name.rpartition(".")[0]
            found[name], imported = summary(pinned.read_once(file), package)
            waiting += imported
        seen.add(name)
    return found
