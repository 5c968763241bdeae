"""The code in an export: the network's files and its ideas', in a form that needs no xsagpt."""

import ast
import importlib.util
import re
import sys
from pathlib import Path

from xsagpt.console import UserError
from xsagpt.model import GPTConfig
from xsagpt.modes import copy_name
from xsagpt.source import code, paths, syntax, tree

MODELING = "modeling_xsagpt.py"


def public_names(config: GPTConfig) -> dict[str, str]:
    """Each idea's path that begins at the root or at home -> the file's bare name."""
    files = [file for file in paths.origins(config) if Path(file).expanduser().is_absolute()]
    names = [Path(file).name for file in files]
    return {
        file: name if names.count(name) == 1 else f"{number}/{name}"
        for number, (file, name) in enumerate(zip(files, names, strict=True))
    }


def left_behind(package: str) -> bool:
    """Whether it is xsagpt or the user's own, and not Python's or one that pip has installed."""
    spec = importlib.util.find_spec(package)
    if package == "xsagpt" or not spec:
        return bool(spec)
    places = spec.submodule_search_locations or [spec.origin]
    return not any(re.search(r"(site|dist)-packages", str(place)) for place in places)


def standing_alone(name: str, source: bytes, network: tree.Files) -> bytes:
    """The file as it must be when all lie side by side, which is all that transformers can load."""
    stems = "|".join(Path(file).stem for file in network)
    ours = rf"^(\s*from +)(?:(?:xsagpt)?\.+(?:\w+\.)*({stems})|(model))(?= +import)"
    text = re.sub(ours, r"\1.\2\3", importlib.util.decode_source(source), flags=re.MULTILINE)
    text = re.sub(r"^(\s*)import model$", r"\1from . import model", text, flags=re.MULTILINE)
    for module in syntax.imports_in(ast.parse(text), package=""):
        package = module.partition(".")[0]
        if package not in sys.stdlib_module_names and left_behind(package):
            raise UserError(
                f"{name} imports {module}, which an export would lack. Move that code into {name}, "
                "and take the network's names with `from xsagpt.model import ...`."
            )
    return re.sub(r"\A(.*\n)??#.*coding[:=].*\n", r"\1", text).encode()  # it is UTF-8 now


def files_for(config: GPTConfig) -> tree.Files:
    """At the top, for transformers; and in code/ as a run keeps them, for XSAGPT_CODE."""
    network, renamed = tree.network(code.RUNNING), public_names(config)
    kept = dict(network)
    flat = {
        Path(name).name: standing_alone(name, source, network)
        for name, source in network.items()
        if not name.endswith("__init__.py")
    }
    for name, module in code.idea_modules(config).items():
        copy = f"{copy_name(renamed.get(name, name))}.py"
        kept[copy], flat[copy] = module.__source__, standing_alone(name, module.__source__, network)
    fetching = "\n\nif False:  # transformers 5.0 to 5.9 copy only what this very file imports\n"
    fetching += "".join(f"    from .{Path(name).stem} import __doc__\n" for name in flat)
    flat[MODELING] = standing_alone(MODELING, code.RUNNING[MODELING], network) + fetching.encode()
    return flat | {f"code/{name}": source for name, source in kept.items()}
