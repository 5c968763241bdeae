"""A run's config.json: what was trained, on what, and with which code."""

import itertools
import json
import os
import platform
import subprocess
from contextlib import suppress
from dataclasses import asdict, fields
from importlib.metadata import version
from pathlib import Path
from typing import Any

import xsagpt
from xsagpt.configurator import Settings
from xsagpt.model import Architecture
from xsagpt.parallel.world import World
from xsagpt.runs import identity, outcome
from xsagpt.runs.checkpoint import list_checkpoints
from xsagpt.runs.upgrade import upgraded
from xsagpt.settings.plugins import claimed
from xsagpt.source import code, tree
from xsagpt.system.console import UserError, notice
from xsagpt.system.files import read_json, write_atomic, write_json

FORMAT = 2
Record = dict[str, Any]  # the content of config.json
EXPERIMENT = Settings.with_role("experiment")
NETWORK = [field.name for field in fields(Architecture) if field.name in EXPERIMENT]
OWN_INIT = ("auto", "scratch", "resume")


class Unreadable(UserError):
    """A folder holds part of a run, but no config.json that can be read."""


def with_defaults(stored: dict[str, Any]) -> dict[str, Any]:
    """A setting that was added after a run had its default there."""
    own = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
    kind, own = claimed(own)
    return asdict(kind()) | own


def read_config(folder: Path) -> Record | None:
    """The config.json in `folder`. None if no run was launched there."""
    path = folder / "config.json"
    if folder.exists() and not folder.is_dir():
        raise UserError(f"out_dir={folder} is a file, not a folder")
    try:
        record = json.loads(path.read_bytes())
        if not (newer := record["format"] > FORMAT):
            record["settings"] = with_defaults(record["settings"])
            record = upgraded(record, folder)
            _ = record["data"]["fingerprint"], record["changes"], record["code"]["fingerprint"]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        traces = (path.name, "code", "model.py", "metrics.jsonl", "checkpoints")
        if found := [name for name in traces if (folder / name).exists()]:
            raise Unreadable(
                f"{folder} holds {found[0]} but no readable config.json of an xsagpt run. "
                "Nothing was changed; choose another out_dir."
            ) from None
        return None
    if newer:
        raise UserError(
            f"{path} has format {record['format']}; this xsagpt reads up to {FORMAT}. Upgrade it."
        )
    return record


def read_record(folder: Path) -> Record | None:
    """As `read_config`, but None also for a run that never took a step."""
    record = read_config(folder)
    with suppress(FileNotFoundError), (folder / "metrics.jsonl").open("rb") as metrics:
        if b'"loss"' in metrics.read(4096):
            return record
    return record if list_checkpoints(folder) or (folder / "finished.json").exists() else None


def git_commit() -> str | None:
    root = xsagpt.TOP
    if (root / "COMMIT").is_file():  # a sweep's snapshot
        return (root / "COMMIT").read_text() or None
    if (root / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(
                command, cwd=root, capture_output=True, text=True, check=True
            ).stdout.strip()
    return None


def recipe_changes(old: Record, s: Settings, new: Record, step: int) -> list[dict[str, Any]]:
    changed = [name for name in s.with_role("recipe") if old[name] != new[name]]
    return [{"iter": step, "setting": name, "from": old[name], "to": new[name]} for name in changed]


def carry_code(record: Record, old: Record, s: Settings, step: int) -> None:
    """A run that goes on under edited files says so, and keeps a copy of those too."""
    folder, before, now = Path(s.out_dir), old["code"], record["code"]
    now["ideas"], now["earlier"] = before["ideas"] | now["ideas"], before["earlier"]
    if (before["shared"], before["own"]) != (now["shared"], now["own"]):
        then = {"until": step, "shared": before["shared"], "own": before["own"]}
        now["earlier"] = [*before["earlier"], then]
    kept = tree.under(folder / before["copy"], "**/*.py")
    same = code.files_of(s.model_config()).items() <= kept.items()
    now["copy"] = before["copy"] if same else f"code/from-step-{step}"
    if not identity.examine(old, folder, s).usable:  # the user has set XSAGPT_CODE=current
        record["changes"].append({"iter": step, "setting": "model.py", "code": before})


def refuse_new_recipe(s: Settings, old: Record) -> None:
    recipe = s.with_role("recipe")
    if unused := [n for n in recipe if getattr(s, n) not in (old["settings"][n], "auto")]:
        raise UserError(
            f"{s.out_dir} is finished, so the new {', '.join(unused)} would have no effect. "
            "Choose another out_dir, or raise max_iters to train it further."
        )


def guard_results(folder: Path, finished: int | None, step: int) -> None:
    """Before training goes on from `step`."""
    (folder / "failure.json").unlink(missing_ok=True)
    if finished is not None and finished > step:  # its last checkpoint is damaged or gone
        names = (f"metrics.finished-{n}.jsonl" for n in itertools.count(1))
        kept = next(folder / name for name in names if not (folder / name).exists())
        with suppress(FileNotFoundError):
            write_atomic(kept, (folder / "metrics.jsonl").read_bytes())
            notice(f"steps {step + 1} to {finished} are trained again; {kept} keeps the results")
        (folder / "finished.json").unlink(missing_ok=True)
    elif finished is not None:
        outcome.note_finished(folder, finished)


def write_record(s: Settings, old: Record | None, data: Record, step: int, world: World) -> Record:
    """Write config.json and the copy of the network's code."""
    folder, launch = Path(s.out_dir), {"launch_id": os.urandom(8).hex()}
    finished = outcome.finished_at(folder, old) if old else None
    if old and step == finished and step >= max(s.max_iters, old["settings"]["max_iters"]):
        refuse_new_recipe(s, old)
        guard_results(folder, finished, step)
        # Nothing is left to train, so the record goes on saying how the run was made.
        write_json(folder / "config.json", read_json(folder / "config.json") | launch)
        return old | launch

    guard_results(folder, finished, step)
    settings = asdict(s) | {"dtype": str(world.dtype).removeprefix("torch.")}
    record: Record = {
        "format": FORMAT,
        "settings": settings,
        "data": data,
        "versions": {"xsagpt": xsagpt.__version__, "python": platform.python_version()}
        | {name: version(name) for name in ("torch", "numpy", "tiktoken")},
        "commit": git_commit(),
        "device": world.device.type,
        "processes": world.size,
        "run_id": old["run_id"] if old else os.urandom(8).hex(),
        **launch,
        "changes": [],
        "unchecked": not s.model_check,
        "init_path": None if s.init_from in OWN_INIT else locate_weights(s.init_from),
        "code": identity.identify(s.model_config()),
    }
    if old and step:
        settings["init_from"] = old["settings"]["init_from"]  # where the weights began
        record["init_path"] = old.get("init_path")
        record["unchecked"] |= old.get("unchecked", False)
        record["changes"] = old["changes"] + recipe_changes(old["settings"], s, settings, step)
        carry_code(record, old, s, step)
    write_json(folder / "config.json", record)
    # Second, since a folder called code with no config.json is not ours to write in.
    for name, content in code.files_of(s.model_config()).items():
        write_atomic(folder / record["code"]["copy"] / name, content)
    return record


def locate_weights(name: str) -> str:
    """One spelling for a path. A GPT-2 name stays a name."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else name.removeprefix("openai-community/")
