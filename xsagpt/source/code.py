"""The files that define a network, its ideas' included. Runs, sweeps and exports carry copies."""

import importlib
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from xsagpt import pinned
from xsagpt.console import SettingError
from xsagpt.files import read_json, write_atomic
from xsagpt.model import ATTENTION
from xsagpt.modes import FILE, Modes, copy_name, file_in, parts_of

# A run's own model.py, under XSAGPT_CODE, may be older than ideas in files.
TABLE: Any = ATTENTION if isinstance(ATTENTION, Modes) else None


def network_files() -> list[Path]:
    """model.py first. They import one another relatively, and otherwise only torch."""
    modules = [importlib.import_module(f"xsagpt.{name}") for name in pinned.network_paths()]
    return [Path(module.__file__ or "") for module in modules]


def network_sources() -> dict[str, bytes]:
    """File name -> content as it was imported, whatever has been saved there since."""
    names = [f"{name}.py" for name in pinned.network_paths()]
    return dict(zip(names, map(pinned.read_once, network_files()), strict=True))


def classes_of(attn_mode: str) -> list[type]:
    """Those that it names, and those that they inherit from, torch's aside."""
    found = [cls for part in parts_of(attn_mode, ATTENTION) for cls in ATTENTION[part].__mro__]
    return [c for c in dict.fromkeys(found) if not c.__module__.startswith(("torch.", "builtins"))]


def idea_modules(attn_mode: str) -> dict[str, ModuleType]:
    """The files that those classes come from, by the names that were typed for them."""
    used = {cls.__module__ for cls in classes_of(attn_mode)}
    typed = {file_in(part) for part in parts_of(attn_mode, ATTENTION)}
    asked = {name: m for name, m in TABLE.asked.items() if m.__name__ in used} if TABLE else {}
    named = [asked[name] for name in typed & asked.keys()]  # and so wanted by no other spelling
    return {name: m for name, m in asked.items() if name in typed or m not in named}


def idea_sources(attn_mode: str) -> dict[str, bytes]:
    """The name of each one's copy -> its content as it was loaded."""
    modules = sorted(idea_modules(attn_mode).items())
    return {f"{copy_name(name)}.py": module.__source__ for name, module in modules}


def copy_network(folder: Path, attn_mode: str = "sa", ending: str = ".py") -> None:
    for name, source in (network_sources() | idea_sources(attn_mode)).items():
        write_atomic(folder / (name.removesuffix(".py") + ending), source)


def self_contained(attn_mode: str) -> bool:
    """False if code from other files can take part, so that equal text proves nothing."""
    text = b"\n".join((network_sources() | idea_sources(attn_mode)).values())
    imported = {
        name.decode() for name in re.findall(rb"^\s*(?:import|from) (\w[\w.]*)", text, re.M)
    }
    own = {f"xsagpt.{name}" for name in pinned.network_paths()}
    own |= {"model", *(module.__name__ for module in idea_modules(attn_mode).values())}
    packages = {name.partition(".")[0] for name in imported - own}
    inside = all(cls.__module__ in own for cls in classes_of(attn_mode))
    return inside and packages <= {"torch", *sys.stdlib_module_names}


def origins(attn_mode: str) -> dict[str, str]:
    """Each path in attn_mode -> the same from the root, to find the file from any folder."""
    files = [file_in(part) for part in parts_of(attn_mode, ATTENTION) if FILE.fullmatch(part)]
    return {file: str(Path(file).expanduser().resolve()) for file in files}


def with_files(attn_mode: str, files: dict[str, str]) -> str:
    """attn_mode with some of its paths replaced."""
    for old, new in files.items():
        whole_path = rf"(?<![^+\s]){re.escape(old)}(?![^+:\s])"
        attn_mode = re.sub(whole_path, new.replace("\\", r"\\"), attn_mode)
    return attn_mode


def stored_origins(record: dict[str, Any]) -> dict[str, str]:
    return record.get("code", {}).get("ideas", {})


def located(attn_mode: str, folder: Path) -> str:
    """The attn_mode that is stored in `folder`, with paths that hold from the working directory.
    Raises an error rather than name a file of that folder's, which nobody has asked to run."""
    if not TABLE or ".py" not in attn_mode:
        return attn_mode
    moved = {
        typed: origin
        for typed, origin in stored_origins(read_json(folder / "config.json")).items()
        if TABLE.locate(typed) == Path(typed).expanduser().resolve() != Path(origin)
        if Path(origin).is_file()
    }
    attn_mode, folder = with_files(attn_mode, moved), folder.resolve()
    theirs = folder.parent if (folder.parent / "sweep.json").exists() else folder
    for typed, origin in origins(attn_mode).items():
        path = TABLE.locate(typed)
        if path == Path(origin) and path.is_relative_to(theirs) and path not in TABLE.modules:
            raise SettingError(f"{typed} lies inside {theirs}, whose code is run only on request")
    return attn_mode
