"""A run's folder: who may write in it, and whether a command continues the run that it holds."""

import json
import os
import platform
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import xsagpt
from xsagpt import model as network
from xsagpt.checkpoint import list_checkpoints
from xsagpt.configurator import Settings, build
from xsagpt.corpus.index import Index, open_index, pin_revision
from xsagpt.corpus.sources import HubName, locate
from xsagpt.disk import file_digest, write_atomic, write_json
from xsagpt.foreign import character_tokenizer
from xsagpt.messages import UserError, notice
from xsagpt.model import Architecture
from xsagpt.parallel import World
from xsagpt.pretrained import Source

FORMAT = 1
Record = dict[str, Any]  # the content of config.json
NETWORK = [field.name for field in fields(Architecture) if field.name != "dropout"]
# Changing one of these makes it another experiment. So does other data, known by its fingerprint.
EXPERIMENT = [*NETWORK, "tokenizer", "seed", "tokens_per_step", "val_fraction", "shuffle_mb"]
EXPERIMENT += ["optimizer"]
# These may change in mid-run, but they move the curve.
RECIPE = ["dropout", "learning_rate", "decay_lr", "warmup_iters", "lr_decay_iters", "min_lr"]
RECIPE += ["weight_decay", "beta1", "beta2", "grad_clip", "eval_tokens", "dtype"]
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


def settle(given: dict[str, Any]) -> Settings:
    """Resolve the settings. With init_from, those of the network default to the weights' own."""
    folder = Path(given.get("out_dir", Settings.out_dir)).expanduser()
    given = given | {"out_dir": str(folder)} if given.get("out_dir") else given
    init = given.get("init_from", "auto")
    record = None if given.get("dry_run") else read_record(folder)
    if init not in ("auto", "scratch") and record and list_checkpoints(folder):
        given = {name: record["settings"][name] for name in (*NETWORK, "tokenizer")} | given
    elif init not in OWN_INIT:
        source = Source(init)
        theirs = {name: getattr(source.config, name) for name in NETWORK} | {
            "tokenizer": source.tokenizer
        }
        for name in theirs.keys() & given.keys() - {"block_size", "rope_base"}:
            if given[name] not in (theirs[name], None):
                raise UserError(
                    f"{name}={given[name]}, but the weights of {init} have {name}={theirs[name]}"
                )
        given = theirs | {name: value for name, value in given.items() if value is not None}
        if given["pos_emb"] == "learned" and given["block_size"] > theirs["block_size"]:
            raise UserError(
                f"block_size={given['block_size']}, but {init} has learned only "
                f"{theirs['block_size']} positions"
            )
    if not given.get("tokenizer") and (found := character_tokenizer(given.get("dataset"))):
        given = given | {"tokenizer": found}
    s = build(Settings, given)
    if record and s.eval_tokens is None and s.eval_iters == record["settings"]["eval_iters"]:
        s = replace(s, eval_tokens=record["settings"]["eval_tokens"])  # whatever batch_size is now
    return s.resolved()


def refuse(s: Settings, differences: list[str]) -> UserError:
    return UserError(
        f"{s.out_dir} holds another experiment: {'; '.join(differences)}. "
        "Nothing was changed. Restore the setting, or choose another out_dir."
    )


def refuse_changes(s: Settings, old: dict[str, Any], names: list[str]) -> None:
    if changed := [name for name in names if old[name] != getattr(s, name)]:
        raise refuse(s, [f"{n} is {old[n]} there and {getattr(s, n)} now" for n in changed])


def check_same_experiment(s: Settings) -> Record | None:
    record = read_record(Path(s.out_dir))
    saved = list_checkpoints(Path(s.out_dir))
    if s.init_from == "resume" and not saved:
        theirs = Path(s.out_dir, "ckpt.pt")
        hint = f". To start from nanoGPT's weights: --init_from={theirs}" * theirs.exists()
        raise UserError(f"init_from=resume, but {s.out_dir} holds no checkpoint of xsagpt{hint}")
    if s.init_from == "scratch" and saved:
        raise UserError(
            f"init_from=scratch would overwrite the run in {s.out_dir}. Use init_from=auto to "
            "continue it, or choose another out_dir."
        )
    if record:
        refuse_changes(s, record["settings"], EXPERIMENT)
    return record


@contextmanager
def claim(s: Settings, world: World) -> Iterator[Record | None]:
    """Hold the folder against other jobs, and give the record of the run to continue, if any."""
    lock = FileLock(Path(s.out_dir) / ".lock")  # the system frees it when the process dies

    def take() -> Record | None:
        try:
            if not s.eval_only:
                lock.acquire(timeout=5)  # a job that was just killed may still be exiting
        except Timeout:
            raise UserError(
                f"another job is training in {s.out_dir}. Wait for it, or choose another out_dir."
            ) from None
        return check_same_experiment(s)

    try:
        yield world.on_first(take)
    finally:
        lock.release()


def open_data(s: Settings, record: Record | None, world: World) -> Index:
    """The data's index, at the revision that the run began with."""
    source, revision = world.together(lambda: locate(s.dataset, quiet=True)), None
    if record:
        old, data = record["settings"], record["data"]
        if data["hub"] != ([source.repo, source.config] if isinstance(source, HubName) else None):
            raise refuse(s, [f"dataset is {old['dataset']} there and {s.dataset} now"])
        revision = (
            data["revision"] if s.dataset_revision in (None, old["dataset_revision"]) else None
        )
    revision = revision or world.on_first(lambda: pin_revision(s))
    index = world.together(lambda: open_index(s, revision))
    if len(set(world.gather(index.fingerprint))) > 1:
        raise UserError(f"dataset={s.dataset} does not have the same content on every node")
    if record and index.fingerprint != data["fingerprint"]:
        then = f"{old['dataset']} (content {(data['revision'] or data['fingerprint'])[:12]}"
        now = f"{s.dataset} (content {(revision or index.fingerprint)[:12]}"
        columns = [f", text_column={c})" if c else ")" for c in (old["text_column"], s.text_column)]
        raise refuse(s, [f"dataset is {then}{columns[0]} there and {now}{columns[1]} now"])
    return index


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


def begin(s: Settings, old: Record | None, index: Index, step: int, world: World) -> Record:
    """Record this launch, and make sure that every node sees the same folder."""
    record = world.on_first(lambda: write_record(s, old, index, step, world))

    def look() -> None:
        for _ in range(40):  # a network file system may take a moment
            with suppress(OSError):
                if record["launch_id"] in (Path(s.out_dir) / "config.json").read_text():
                    return
            time.sleep(0.25)
        raise UserError(f"out_dir={s.out_dir} must be on a file system that all nodes share")

    world.together(look)
    return record
