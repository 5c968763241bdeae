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
from xsagpt import model as network
from xsagpt.configurator import Settings, with_role
from xsagpt.console import UserError, notice
from xsagpt.files import write_atomic, write_json
from xsagpt.model import Architecture
from xsagpt.runs import identity, outcome
from xsagpt.runs.checkpoint import list_checkpoints
from xsagpt.source.code import copy_network
from xsagpt.world import World

FORMAT = 1
Record = dict[str, Any]  # the content of config.json
EXPERIMENT, RECIPE = with_role("experiment"), with_role("recipe")
NETWORK = [field.name for field in fields(Architecture) if field.name in EXPERIMENT]
OWN_INIT = ("auto", "scratch", "resume")


class Unreadable(UserError):
    """A folder holds part of a run, but no config.json that can be read."""


def with_defaults(stored: dict[str, Any]) -> dict[str, Any]:
    """A setting that was added after a run had its default there."""
    own = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
    return asdict(Settings()) | own


def read_config(folder: Path) -> Record | None:
    """The config.json in `folder`. None if no run was launched there."""
    path = folder / "config.json"
    if folder.exists() and not folder.is_dir():
        raise UserError(f"out_dir={folder} is a file, not a folder")
    try:
        record = json.loads(path.read_bytes())
        if not (newer := record["format"] > FORMAT):
            record["settings"] = with_defaults(record["settings"])
            _ = record["data"]["fingerprint"], record["changes"], record["model_digest"]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        traces = (path.name, "model.py", "metrics.jsonl", "checkpoints")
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
    root = Path(network.__file__).parent
    if (root / "COMMIT").is_file():  # a sweep's snapshot
        return (root / "COMMIT").read_text() or None
    if (root / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(
                command, cwd=root, capture_output=True, text=True, check=True
            ).stdout.strip()
    return None


def recipe_changes(old: dict[str, Any], new: dict[str, Any], step: int) -> list[dict[str, Any]]:
    changes = []
    for name in RECIPE:
        if old[name] != new[name]:
            changes.append({"iter": step, "setting": name, "from": old[name], "to": new[name]})
            moves = name == "lr_decay_iters" and new["decay_lr"]
            effect = "; this moves the learning-rate schedule" if moves else ""
            notice(f"from step {step}, {name} is {new[name]} instead of {old[name]}{effect}")
    for name in sorted(old.keys() - new.keys()):
        notice(f"{name} was {old[name]} up to step {step}, and is no longer a setting")
    return changes


def carry_code(record: Record, old: Record, folder: Path, step: int) -> None:
    """A run that goes on under edited files keeps a copy of those too."""
    before, code = old.get("code", {}), record["code"]
    mode, now = record["settings"]["attn_mode"], (code["shared"], code["own"])
    computes_the_same = identity.examine(old, folder, mode).usable
    code["ideas"] = before.get("ideas", {}) | code["ideas"]
    code["earlier"] = before.get("earlier", [])
    if (then := (before.get("shared"), before.get("own"))) != now:
        own = then[1] or code["own"]  # older releases recorded neither
        code["earlier"] = [*code["earlier"], {"until": step, "shared": then[0], "own": own}]
    if before.get("text") == code["text"]:
        code["copy"] = before.get("copy", "model.py")
    else:
        code["copy"] = f"model.from-step-{step}.py"
        copy_network(folder, mode, f".from-step-{step}.py")
        notice(
            f"model.py or an idea's file has been edited since step {step}; "
            f"the new one is kept as {folder / code['copy']}"
        )
    if not computes_the_same:  # the user has asked for this, with XSAGPT_CODE=current
        digests = {"from": old["model_digest"], "to": record["model_digest"]}
        record["changes"].append({"iter": step, "setting": "model.py", **digests, "code": before})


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
    """Write config.json and the copy of the network's code, with a notice of what has changed."""
    folder, launch = Path(s.out_dir), {"launch_id": os.urandom(8).hex()}
    finished = outcome.finished_at(folder, old) if old else None
    guard_results(folder, finished, step)
    if old and step == finished and step >= max(s.max_iters, old["settings"]["max_iters"]):
        # Nothing is left to train, so the record goes on saying how the run was made.
        if unused := [n for n in RECIPE if getattr(s, n) not in (old["settings"][n], "auto")]:
            notice(f"{folder} is finished, so the new {', '.join(unused)} has no effect")
        write_json(folder / "config.json", old | launch)
        return old | launch

    settings = asdict(s) | {"dtype": str(world.dtype).removeprefix("torch.")}
    record: Record = {
        "format": FORMAT,
        "settings": settings,
        "data": data,
        "versions": {"xsagpt": xsagpt.__version__, "python": platform.python_version()}
        | {name: version(name) for name in ("torch", "numpy", "tiktoken")},
        "commit": git_commit(),
        "model_digest": identity.model_digest(),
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
        record["changes"] = old["changes"] + recipe_changes(old["settings"], settings, step)
        carry_code(record, old, folder, step)
    write_json(folder / "config.json", record)
    if not (old and step):  # second, since a model.py with no config.json is not ours to replace
        copy_network(folder, s.attn_mode)
    return record


def locate_weights(name: str) -> str:
    """One spelling for a path. A GPT-2 name stays a name."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else name.removeprefix("openai-community/")
