"""A command writes its results over an earlier result, and over nothing else."""

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from xsagpt.system.console import UserError
from xsagpt.system.files import check_writable, read_json

SUFFIXES = {"json": [".json"], "outputs": [".json"], "plot": [".png", ".pdf", ".svg", ".jpg"]}
# The JSON files of runs, sweeps and models.
RESERVED = ["config", "*_config", "checkpoint", "sweep", "tuned", "*-step-*", "*.index"]
RESERVED += ["tokenizer", "special_tokens_map", "vocab", "bpe"]
READ_IN_FOLDER = {"dataset": "**/*.json", "data": "test*", "calibrate": "test*"}


def data_read(models: Sequence[str], s: object) -> Iterator[str]:
    """The files that the flags name, and those that the runs among `models` were trained on."""
    named = [(flag, getattr(s, flag, None)) for flag in READ_IN_FOLDER]
    for model in (Path(name).expanduser().resolve() for name in models if name):
        run = model.parents[1] if model.parent.name == "checkpoints" else model
        records = map(read_json, run.glob("**/config.json"))
        named += [("dataset", record.get("settings", {}).get("dataset")) for record in records]
    for flag, names in named:
        for name in map(os.path.expanduser, [names] if isinstance(names, str) else names or ()):
            for place in (name, glob.escape(name), glob.escape(f"data/{name}")):
                yield from glob.iglob(place, recursive=True)
                yield from glob.iglob(f"{place}/{READ_IN_FOLDER[flag]}", recursive=True)


def check_outputs(models: Sequence[str], s: object) -> None:
    """Before the work. `models` are a command's arguments, and `s` its flags."""
    seen: dict[Path, str] = {}
    for flag, name in ((flag, name) for flag in SUFFIXES if (name := getattr(s, flag, None))):
        check_writable(name)
        path = Path(name).expanduser().resolve()
        if seen.setdefault(path, flag) != flag:
            raise UserError(f"--{seen[path]} and --{flag} both name {path}")
        if not (path.is_file() and path.stat().st_size):
            continue
        if path.suffix.lower() not in SUFFIXES[flag]:
            what = f"a file whose name does not end in {' or '.join(SUFFIXES[flag])}"
        elif any(path.match(f"{stem}.json") for stem in RESERVED):
            what = "a file of a run or a model"
        elif any(os.path.exists(file) and path.samefile(file) for file in data_read(models, s)):
            what = "an input"
        else:
            continue
        raise UserError(f"--{flag}={name} would overwrite {what}. Choose another file.")
