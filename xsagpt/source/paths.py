"""The paths of ideas' files in a run's settings, which are read again from other folders."""

import re
from pathlib import Path
from typing import Any

from xsagpt.model import ATTENTION, Architecture
from xsagpt.net.modes import FILE, file_in
from xsagpt.system.console import SettingError
from xsagpt.system.files import read_json

NAMING = ("attn_mode", "idea")  # the settings that name ideas
Stored = dict[str, Any]  # settings, or a network's config


def origins(config: Architecture | Stored) -> dict[str, str]:
    """Each path as it was typed -> the same from the root."""
    given = config if isinstance(config, dict) else vars(config)
    names = [given[setting] for setting in NAMING if ".py" in (given.get(setting) or "")]
    parts = [part for name in names for part in ATTENTION.split(name)]
    files = [file_in(part) for part in parts if FILE.fullmatch(part)]
    return {file: str(Path(file).expanduser().resolve()) for file in files}


def with_files(stored: Stored, files: dict[str, str]) -> Stored:
    """The settings that name ideas, with some of their paths replaced."""
    naming = {setting: stored[setting] for setting in NAMING if stored.get(setting)}
    for old, new in files.items():
        whole_path = re.compile(rf"(?<![^+\s]){re.escape(old)}(?![^+:\s])")
        naming = {k: whole_path.sub(new.replace("\\", r"\\"), v) for k, v in naming.items()}
    return naming


def respelled(record: dict[str, Any], asked: Architecture) -> Stored:
    """`asked`'s names for its ideas, if they are the run's own in any spelling. Otherwise empty."""
    theirs, ours = record["settings"], with_files(vars(asked), {})
    same_files = with_files(theirs, record["code"]["ideas"]) == with_files(ours, origins(asked))
    return ours if same_files or with_files(theirs, {}) == ours else {}


def located(stored: Stored, folder: Path) -> Stored:
    """Settings from `folder`, with paths that hold from the working directory. Raises an error
    rather than name a file of that folder's, which nobody has asked to run."""
    recorded = read_json(folder / "config.json").get("code", {}).get("ideas", {})
    moved = {
        typed: origin
        for typed, origin in recorded.items()
        if ATTENTION.locate(typed) == Path(typed).expanduser().resolve() != Path(origin)
        if Path(origin).is_file()
    }
    stored, folder = stored | with_files(stored, moved), folder.resolve()
    theirs = folder.parent if (folder.parent / "sweep.json").exists() else folder
    for typed, origin in origins(stored).items():
        path = ATTENTION.locate(typed)
        if path == Path(origin) and path.is_relative_to(theirs) and path not in ATTENTION.modules:
            raise SettingError(f"{typed} lies inside {theirs}, whose code is run only on request")
    return stored
