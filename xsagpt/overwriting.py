"""No command writes its results over a file that it reads."""

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from xsagpt.console import UserError
from xsagpt.files import check_writable, read_json

OUTPUTS = ("json", "outputs", "plot")  # the flags that name a file to write
PICTURES = (".png", ".pdf", ".svg")
# What is read in a folder. Results may lie beside these files, and be written again.
NUMBERED = (".*", "[0-9]*", "[-_][0-9]*")
EXAMPLES = [f"{split}{rest}" for split in ("train", "test") for rest in NUMBERED]
MODEL = ["*config.json", "checkpoint.json", "sweep.json", "metrics.jsonl", "eval/*-step-*.json"]
MODEL += ["tokenizer.json", "special_tokens_map.json", "vocab.json", "bpe.json", "*.jinja"]
MODEL += ["*.safetensors*", "*.pt", "*.bin", "*.pkl", "*.py"]
IN_MODEL = [f"**/{pattern}" for pattern in MODEL]
INPUTS = {
    "data": EXAMPLES,
    "calibrate": EXAMPLES,
    "dataset": ["**"],
    "task_data": [f"*/{pattern}" for pattern in [*EXAMPLES, "*.jsonl*"]],
    "task": [],
    "tasks": [],
    "judge": IN_MODEL,
}


def real(name: str | Path) -> Path:
    return Path(os.path.realpath(Path(name).expanduser()))


def files_of(name: str, patterns: list[str]) -> Iterator[Path]:
    """Of a file, a folder, a glob, a name under data/, or the stem of two aligned files."""
    path = Path(name).expanduser()
    for place in (path, Path("data") / path):
        if place.is_dir():
            for pattern in patterns:
                found = (place / n for n in glob.iglob(pattern, root_dir=place, recursive=True))
                yield from (file for file in found if file.suffix.lower() not in PICTURES)
            return
        if place.exists():
            yield place
            return
    if "**" in patterns:
        yield from map(Path, glob.iglob(str(path), recursive=True))
        yield from map(Path, glob.iglob(f"{glob.escape(str(path))}.*"))


def files_read(models: Sequence[str], s: object) -> Iterator[Path]:
    datasets = set()  # a run's own data is read though no flag names it
    for model in filter(None, models):
        if real(model).parent.name == "checkpoints":  # its run's record is read too
            model = str(real(model).parent.parent)
        for file in files_of(model, IN_MODEL):
            yield file
            settings = read_json(file).get("settings") if file.name == "config.json" else None
            if isinstance(settings, dict):
                datasets.add(settings.get("dataset"))
    for dataset in filter(None, datasets):
        yield from files_of(dataset, INPUTS["dataset"])
    for flag, patterns in INPUTS.items():
        names = getattr(s, flag, None) or ()
        for name in [names] if isinstance(names, str) else names:
            yield from files_of(name, patterns)


def check_outputs(models: Sequence[str], s: object) -> None:
    """`models` are a command's arguments, and `s` its flags. Files are compared, not their names,
    so a link or another spelling is seen through."""
    outputs = {flag: real(name) for flag in OUTPUTS if (name := getattr(s, flag, None))}
    check_writable(*(getattr(s, flag) for flag in outputs))
    if "plot" in outputs and outputs["plot"] == outputs.get("json"):
        raise UserError(f"--json and --plot both name {outputs['plot']}")
    existing = {flag: path for flag, path in outputs.items() if path.exists()}
    for file in files_read(models, s) if existing else ():
        for flag, path in existing.items():
            if file.exists() and file.samefile(path):
                raise UserError(
                    f"--{flag}={getattr(s, flag)} would overwrite {file}, which is an input. "
                    "Nothing was changed. Choose another file."
                )
