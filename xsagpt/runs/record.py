"""A run's config.json: what was trained, on what, and with which code."""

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
from xsagpt.corpus.index import Index
from xsagpt.files import file_digest, write_atomic, write_json
from xsagpt.model import Architecture
from xsagpt.runs.checkpoint import list_checkpoints
from xsagpt.training.parallel import World

FORMAT = 1
Record = dict[str, Any]  # the content of config.json
EXPERIMENT, RECIPE = with_role("experiment"), with_role("recipe")
NETWORK = [field.name for field in fields(Architecture) if field.name in EXPERIMENT]
OWN_INIT = ("auto", "scratch", "resume")


def read_record(folder: Path) -> Record | None:
    """The config.json of the run in `folder`. None if there is no run, or one that never began."""
    path = folder / "config.json"
    if folder.exists() and not folder.is_dir():
        raise UserError(f"out_dir={folder} is a file, not a folder")
    try:
        record = json.loads(path.read_bytes())
        newer, _ = record["format"] > FORMAT, record["settings"]
    except (OSError, ValueError, KeyError, TypeError):
        if found := [
            n
            for n in (path.name, "model.py", "metrics.jsonl", "checkpoints")
            if (folder / n).exists()
        ]:
            raise UserError(
                f"{folder} holds {found[0]} but no readable config.json of an xsagpt run. "
                "Nothing was changed; choose another out_dir."
            ) from None
        return None
    if newer:
        raise UserError(
            f"{path} has format {record['format']}; this xsagpt reads up to {FORMAT}. Upgrade it."
        )
    stored = {k: tuple(v) if isinstance(v, list) else v for k, v in record["settings"].items()}
    record["settings"] = asdict(Settings()) | stored  # a setting added since then had its default
    with suppress(FileNotFoundError), (folder / "metrics.jsonl").open("rb") as metrics:
        if b'"loss"' in metrics.read(4096):
            return record
    return record if list_checkpoints(folder) else None


def git_commit() -> str | None:
    root = Path(network.__file__).parent
    if (root / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(
                command, cwd=root, capture_output=True, text=True, check=True
            ).stdout.strip()
    return None


def write_record(s: Settings, old: Record | None, index: Index, step: int, world: World) -> Record:
    """Write config.json and the copy of model.py, with a notice of what has changed."""
    folder, source = Path(s.out_dir), Path(network.__file__)
    settings = asdict(s) | {"dtype": str(world.dtype).removeprefix("torch.")}
    record: Record = {
        "format": FORMAT,
        "settings": settings,
        "data": {
            "fingerprint": index.fingerprint,
            "hub": index.hub and [index.hub.repo, index.hub.config],
            "revision": index.revision,
        },
        "versions": {"xsagpt": xsagpt.__version__, "python": platform.python_version()}
        | {name: version(name) for name in ("torch", "numpy", "tiktoken")},
        "commit": git_commit(),
        "model_digest": file_digest(source),
        "device": world.device.type,
        "processes": world.size,
        "run_id": old["run_id"] if old else os.urandom(8).hex(),
        "launch_id": os.urandom(8).hex(),
        "changes": old["changes"] if old and step else [],
        "unchecked": not s.model_check or bool(old and step and old.get("unchecked")),
    }
    copy = folder / "model.py"
    if old and step:
        if s.init_from in OWN_INIT:
            settings["init_from"] = old["settings"]["init_from"]  # where the weights began
        for name in RECIPE:
            if (before := old["settings"][name]) != settings[name]:
                record["changes"].append(
                    {"iter": step, "setting": name, "from": before, "to": settings[name]}
                )
                moved = (
                    "; this moves the learning-rate schedule"
                    if name == "lr_decay_iters" and s.decay_lr
                    else ""
                )
                notice(f"from step {step}, {name} is {settings[name]} instead of {before}{moved}")
        if old["model_digest"] != record["model_digest"]:
            copy = folder / f"model.from-step-{step}.py"
            record["changes"].append(
                {
                    "iter": step,
                    "setting": "model.py",
                    "from": old["model_digest"],
                    "to": record["model_digest"],
                }
            )
            notice(f"model.py has been edited since step {step}; the new one is kept as {copy}")
    write_json(folder / "config.json", record)
    if not step or not copy.exists() or copy.name != "model.py":
        write_atomic(copy, source.read_bytes())
    return record
