"""The code in an export: the network's files and its ideas', in a form that needs no xsagpt."""

import ast
import importlib.util
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from xsagpt.model import ATTENTION, GPTConfig
from xsagpt.net.modes import copy_name
from xsagpt.source import code, tree
from xsagpt.system.console import UserError

MODELING = "modeling_xsagpt.py"


def public_names(config: GPTConfig) -> dict[str, str]:
    """The path of each idea and helper that begins at the root or at home -> one that does not."""
    files = ATTENTION.files_of(config)
    folders = sorted({Path(typed).parent for typed in files if typed.endswith(".py")})
    return {
        typed: f"{folders.index(path.parent)}/{path.name}" if len(folders) > 1 else path.name
        for typed in files
        if (path := Path(typed)).expanduser().is_absolute()
    }


def installed(package: str) -> bool:
    """Whether it is Python's own or one that pip has installed, and not a file of the user's."""
    if package in sys.stdlib_module_names or not (spec := importlib.util.find_spec(package)):
        return True  # one that is missing here is optional
    places = spec.submodule_search_locations or [spec.origin or ""]
    return any(re.search(r"(site|dist)-packages", place) for place in places)


class HideImports(ast.NodeTransformer):
    """The loader of ideas serves their imports of the network and of helpers. transformers would
    look for packages of those names, unless the import stands in a `try`."""

    def __init__(self, typed: str, helpers: Iterable[str]) -> None:
        self.typed, self.served = typed, {"model", *helpers}

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> ast.stmt:
        modules, served = [alias.name for alias in node.names], self.served
        if isinstance(node, ast.ImportFrom):
            modules = [] if node.level else [node.module or ""]
            served = served | {"xsagpt.model", "xsagpt.optim"}
        for module in set(modules) - served:
            if (package := module.partition(".")[0]) == "xsagpt" or not installed(package):
                raise UserError(
                    f"{self.typed} imports {module}, which an export would lack. Put that code in "
                    "a file beside it, and take our names with `from xsagpt.model import ...`."
                )
        hidden = f"try: {ast.unparse(node)}\nexcept ImportError: raise"
        return ast.parse(hidden).body[0] if served.intersection(modules) else node

    visit_ImportFrom = visit_Import


def side_by_side(source: bytes) -> bytes:
    """A file of the network, for a folder with no subfolders: transformers loads no other."""
    return re.sub(rb"(?m)^(\s*from )\.+(?:\w+\.)*(\w+ import)", rb"\1.\2", source)


def files_for(config: GPTConfig) -> tree.Files:
    """At the top, for transformers; and in code/ as a run keeps them, for XSAGPT_CODE."""
    modules = {GPTConfig.__module__, *(m.__name__ for m in ATTENTION.files_of(config).values())}
    for name, idea in ATTENTION.classes_of(config):
        if idea.__module__ not in modules:
            raise UserError(
                f"{name} was put in ATTENTION from outside model.py, so an export would lack it. "
                "Put its class in a file, and name that in attn_mode."
            )
    kept, renamed = tree.network(code.RUNNING), public_names(config)
    flat = {Path(name).name: side_by_side(source) for name, source in kept.items()}
    flat.pop("__init__.py", None)
    for typed, module in ATTENTION.files_of(config).items():
        copy = f"{copy_name(renamed.get(typed, typed))}.py"
        hidden = HideImports(typed, module.__helpers__).visit(ast.parse(module.__source__))
        kept[copy], flat[copy] = module.__source__, ast.unparse(hidden).encode() + b"\n"
    fetching = "\n\nif False:  # transformers 5.0 to 5.9 copy only what this very file imports\n"
    fetching += "".join(f"    from .{Path(name).stem} import __doc__\n" for name in flat)
    flat[MODELING] = side_by_side(code.RUNNING[f"weights/{MODELING}"]) + fetching.encode()
    return flat | {f"code/{name}": source for name, source in kept.items()}
