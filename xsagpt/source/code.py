"""The code that this process runs, and the part of it that a run or an export keeps a copy of."""

import ast
import sys
from functools import cache
from pathlib import Path
from types import ModuleType

import xsagpt
from xsagpt.model import ATTENTION, GPTConfig
from xsagpt.modes import copy_name, file_in, parts_of
from xsagpt.plugins import plugin_of
from xsagpt.source import syntax, tree
from xsagpt.source.tree import Files

# Read as it is imported, so that a run records the code that it ran, whatever is saved later.
RUNNING = tree.read(xsagpt.PACKAGE.parent)
if xsagpt.__path__[0] == str(xsagpt.CHOSEN):
    RUNNING |= tree.network(tree.under(Path(xsagpt.__path__[0])))


def classes_of(config: GPTConfig) -> list[type]:
    """Its ideas', and those that they inherit from, torch's aside."""
    named = [ATTENTION[part] for part in parts_of(config.attn_mode, ATTENTION)]
    found = [cls for kind in named for cls in kind.__mro__]
    return [c for c in dict.fromkeys(found) if not c.__module__.startswith(("torch.", "builtins"))]


def idea_modules(config: GPTConfig) -> dict[str, ModuleType]:
    """The files that those classes come from, by the names that were typed for them."""
    used = {cls.__module__ for cls in classes_of(config)}
    typed = {file_in(part) for part in parts_of(config.attn_mode, ATTENTION)}
    asked = {name: m for name, m in ATTENTION.asked.items() if m.__name__ in used}
    named = [asked[name] for name in typed & asked.keys()]  # and so wanted by no other spelling
    return {name: m for name, m in asked.items() if name in typed or m not in named}


def idea_files(config: GPTConfig) -> Files:
    """The name of each one's copy -> its content as it was loaded."""
    return {f"{copy_name(name)}.py": m.__source__ for name, m in idea_modules(config).items()}


def loaded_idea_files() -> Files:
    return {f"{copy_name(name)}.py": m.__source__ for name, m in ATTENTION.asked.items()}


@cache
def source_of(cls: type) -> bytes:
    """Its whole file. A notebook's class has none, and is known by its name."""
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return Path(file).read_bytes() if file and Path(file).is_file() else cls.__name__.encode()


def other_sources(config: GPTConfig) -> list[bytes]:
    """Of its plug-in, and of classes that are neither the network's nor in an idea's file."""
    ours = {f"xsagpt.{name[:-3].replace('/', '.')}" for name in tree.network(RUNNING)} | {"model"}
    others = [cls for cls in classes_of(config) if cls.__module__ not in ours]
    found = [
        source_of(c) for c in others if not hasattr(sys.modules.get(c.__module__), "__source__")
    ]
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
