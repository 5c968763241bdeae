"""The code that this process runs, and the part of it that a run or an export keeps a copy of."""

import ast
import sys
from functools import cache
from pathlib import Path
from types import ModuleType

import xsagpt
from xsagpt.model import ATTENTION, GPTConfig
from xsagpt.net.modes import copy_name
from xsagpt.settings.plugins import plugin_of
from xsagpt.source import syntax, tree
from xsagpt.source.tree import Files

# Read as it is imported, so that a run records the code that it ran, whatever is saved later.
RUNNING = tree.read(xsagpt.PACKAGE.parent)
if xsagpt.__path__[0] == str(xsagpt.CHOSEN):
    RUNNING |= tree.network(tree.under(Path(xsagpt.__path__[0])))


def copies(modules: dict[str, ModuleType]) -> Files:
    """Ideas' files as they were loaded, under the names by which a copy of the code finds them."""
    return {f"{copy_name(typed)}.py": module.__source__ for typed, module in modules.items()}


def idea_files(config: GPTConfig) -> Files:
    return copies(ATTENTION.files_of(config))


@cache
def source_of(cls: type) -> bytes:
    """Its whole file. A notebook's class has none, and is known by its name."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return Path(file).read_bytes() if file and Path(file).is_file() else cls.__name__.encode()


def other_sources(config: GPTConfig) -> list[bytes]:
    """Of its plug-in, and of classes from elsewhere, such as a library or a notebook."""
    known = {"xsagpt", "torch", *sys.stdlib_module_names}  # ideas' files are loaded into xsagpt
    classes = [cls for _, idea in ATTENTION.classes_of(config) for cls in idea.__mro__]
    classes += ATTENTION["sa"].__mro__
    found = [source_of(cls) for cls in classes if cls.__module__.partition(".")[0] not in known]
    if plugin := plugin_of(config):
        folder = plugin.network.__module__.split(".")[1]
        found += [source for name, source in RUNNING.items() if name.startswith(f"{folder}/")]
    return found


def files_of(config: GPTConfig) -> Files:
    """What a run keeps a copy of."""
    return tree.network(RUNNING) | idea_files(config)


@cache
def packages_in(source: bytes) -> set[str]:
    """Those that it imports, other than torch, Python's own and the network."""
    names = syntax.imports_in(ast.parse(source), package="")
    found = {name.partition(".")[0] for name in names if not name.startswith("xsagpt.model")}
    return found - {"torch", "model", *sys.stdlib_module_names}


def self_contained(config: GPTConfig) -> bool:
    """False if code from other files can take part, so that equal text proves nothing."""
    return not other_sources(config) and not any(map(packages_in, files_of(config).values()))
