"""The files that define the network. A run and an export each carry a copy of them."""

import importlib
import re
import sys
from pathlib import Path

from xsagpt import pinned
from xsagpt.files import write_atomic
from xsagpt.model import ATTENTION


def network_files() -> list[Path]:
    """model.py first. They import one another relatively, and otherwise only torch."""
    modules = [importlib.import_module(f"xsagpt.{name}") for name in pinned.network_paths()]
    return [Path(module.__file__ or "") for module in modules]


def network_sources() -> dict[str, bytes]:
    """File name -> content as it was imported, whatever has been saved there since."""
    names = [f"{name}.py" for name in pinned.network_paths()]
    return dict(zip(names, map(pinned.read_once, network_files()), strict=True))


def copy_network(folder: Path, ending: str = ".py") -> None:
    for name, source in network_sources().items():
        write_atomic(folder / (name.removesuffix(".py") + ending), source)


def self_contained() -> bool:
    """False if code from other files can take part, so that equal text proves nothing."""
    text = b"\n".join(network_sources().values())
    packages = {name.decode() for name in re.findall(rb"^\s*(?:import|from) (\w+)", text, re.M)}
    own = {f"xsagpt.{name}" for name in pinned.network_paths()}
    inside = all(variant.__module__ in own for variant in ATTENTION.values())
    return inside and packages <= {"torch", *sys.stdlib_module_names}
