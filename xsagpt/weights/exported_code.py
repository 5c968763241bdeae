"""The code in an export: the network's files and its ideas', in a form that needs no xsagpt."""

import ast
import re
from importlib.util import decode_source
from pathlib import Path

from xsagpt import pinned
from xsagpt.console import UserError
from xsagpt.modes import copy_name
from xsagpt.source import code, syntax

MODELING = Path(__file__).parent.parent / "modeling_xsagpt.py"


def public_names(attn_mode: str) -> dict[str, str]:
    """Each path in attn_mode that begins at the root or at home -> the file's bare name."""
    paths = [file for file in code.origins(attn_mode) if Path(file).expanduser().is_absolute()]
    names = [Path(path).name for path in paths]
    return {
        path: name if names.count(name) == 1 else f"{number}/{name}"
        for number, (path, name) in enumerate(zip(paths, names, strict=True))
    }


def standing_alone(name: str, source: bytes) -> bytes:
    """An idea's file, importing the network from beside it."""
    network = "|".join(pinned.network_paths())
    ours = rf"^(\s*from +)(?:xsagpt\.({network})|(model))(?= +import)"
    text = re.sub(ours, r"\1.\2\3", decode_source(source), flags=re.MULTILINE)
    text = re.sub(r"^(\s*)import model$", r"\1from . import model", text, flags=re.MULTILINE)
    for module in syntax.imports_in(ast.parse(text), package=""):
        if module.partition(".")[0] == "xsagpt" or syntax.file_of(module):
            raise UserError(
                f"{name} imports {module}, which an export would lack. Move that code into {name}, "
                "and take the network's names with `from xsagpt.model import ...`."
            )
    return re.sub(r"\A(.*\n)??#.*coding[:=].*\n", r"\1", text).encode()  # it is UTF-8 now


def files_for(attn_mode: str) -> dict[str, bytes]:
    """Name -> content."""
    files, modeling = code.network_sources(), MODELING.read_text("utf-8")
    renamed = public_names(attn_mode)
    for name, module in code.idea_modules(attn_mode).items():
        stem = copy_name(renamed.get(name, name))
        files[f"{stem}.py"] = standing_alone(name, module.__source__)
        modeling += "\nif False:  # model.py loads it. This line makes transformers fetch it.\n"
        modeling += f"    from .{stem} import __doc__\n"
    return files | {MODELING.name: modeling.encode()}
