"""Checkpoints: atomic, synced, checksummed and versioned. docs/cluster.md gives the format."""

import json
import re
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from xsagpt.configurator import Settings
from xsagpt.model import GPT
from xsagpt.parallel.shards import own
from xsagpt.parallel.world import World
from xsagpt.runs import optimizer_state, storage
from xsagpt.system.console import Diverged, UserError, notice, waiting
from xsagpt.system.files import digest, file_digest, read_json, sync, write_json
from xsagpt.tokens import tokenizer_files

FORMAT = 1
MANIFEST = "checkpoint.json"


@dataclass
class Progress:
    """All that a run must remember besides tensors. Dropout is seeded by the step."""

    step: int = 0
    shard: int = 0  # with `row`, the loader's position
    row: int = 0
    seconds: float = 0.0  # spent in training steps
    best_val_loss: float | None = None
    best_step: int | None = None
    scaler: dict[str, Any] = field(default_factory=dict)

    def note_step(self, position: tuple[int, int], seconds: float) -> None:
        self.step += 1
        self.shard, self.row = position
        self.seconds += seconds

    def note_evaluation(self, scores: dict[str, Any]) -> None:
        """The last evaluation may read more text. Its curve_loss is on that of the others."""
        loss = scores.get("curve_loss") or scores["val_loss"]
        if self.best_val_loss is None or loss < self.best_val_loss:
            self.best_val_loss, self.best_step = loss, self.step


class Damaged(Exception):
    """A checkpoint is not as it was written."""


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    found = [
        path for path in run.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", path.name)
    ]
    return sorted(found, key=step_of)


def step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest.pop("xxh3_128") != digest(manifest):
            raise ValueError
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        raise Damaged(f"{MANIFEST} is missing or fails its checksum") from None
    if manifest["format"] > FORMAT:
        raise UserError(
            f"{folder} has format {manifest['format']}, newer than {FORMAT}. Upgrade xsagpt."
        )
    return manifest


def find_damage(folder: Path, part: str, rank: int, size: int) -> str | None:
    """Check this rank's share of the files whose names start with `part`."""
    try:
        files = sorted(read_manifest(folder)["files"].items())
    except Damaged as error:
        return str(error)
    for name, expected in [item for item in files if item[0].startswith(part)][rank::size]:
        path = folder / name
        if not path.is_file() or path.stat().st_size != expected["bytes"]:
            return f"{name} is missing or cut short"
        if file_digest(path) != expected["xxh3_128"]:
            return f"{name} fails its checksum"
    return None


@waiting("verifying the checkpoint")
def newest_whole(run: Path, part: str = "", world: World | None = None) -> Path | None:
    """None if the run has no checkpoint. If it has only damaged ones, that is an error."""
    world = world or World(torch.device("cpu"), torch.float32)
    folders = [run] if (run / MANIFEST).exists() else world.on_first(lambda: list_checkpoints(run))
    for folder in reversed(folders):
        own = world.together(lambda: find_damage(folder, part, world.rank, world.size))  # noqa: B023
        if not (damage := [reason for reason in world.gather(own) if reason]):
            return folder
        notice(f"{folder} is damaged ({damage[0]}) and is not used")
    if folders:
        raise UserError(f"{run} has no whole checkpoint. Restore one, or start in another out_dir.")
    return None


def weights(model: GPT) -> dict[str, Tensor]:
    """A tensor with several names, such as a tied head, is stored once, under the first."""
    unique: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        unique.setdefault(id(tensor), (name, tensor))
    return {f"model/{name}": tensor.detach() for name, tensor in unique.values()}


def kinds_in(folder: Path) -> dict[str, str]:
    """Each weight's group in the optimiser, which a run keeps: see training/groups.py."""
    manifest = read_manifest(folder)
    if "kinds" in manifest:
        return manifest["kinds"]
    kinds = {}  # up to 0.3.0 a block's matrices were all Muon's or AdamW's, as their slots show
    for key, entry in manifest["tensors"].items():
        found = re.fullmatch(r"optimizer/(transformer\.h\..*)/(momentum_buffer|exp_avg)", key)
        if found and len(entry["shape"]) > 1:
            kinds[found[1]] = "hidden" if found[2] == "momentum_buffer" else "matrix"
    return kinds


@waiting("loading a checkpoint")
def load(folder: Path, model: GPT, optimizer: torch.optim.Optimizer | None = None) -> Progress:
    """In place and a tensor at a time, so that resuming needs no more memory than training."""
    manifest, tensors = read_manifest(folder), weights(model)
    stored = {name: entry["shape"] for name, entry in manifest["tensors"].items()}
    if not manifest.get("tied_once"):  # an early checkpoint repeats a variant's tied weights
        repeats = {f"model/{name}" for name in model.state_dict()} - tensors.keys()
        stored = {name: shape for name, shape in stored.items() if name not in repeats}
    for name in {f"model/{name}" for name in model.drawn} - stored.keys():
        del tensors[name]  # up to 0.3.0 these were not saved, and the run's seed draws them again
    for name in sorted(tensors.keys() | {name for name in stored if name.startswith("model/")}):
        needed = list(tensors[name].shape) if name in tensors else None
        if stored.get(name) != needed:
            raise UserError(
                f"{folder} does not fit the model: {name.removeprefix('model/')} is "
                f"{stored.get(name, 'missing')} there and {needed or 'absent'} in the model"
            )
    if optimizer:
        tensors |= optimizer_state.make_room(model, optimizer, manifest)
    storage.read(folder, manifest, tensors)
    return Progress(**manifest["progress"])


def remove(folder: Path) -> None:
    """Rename first: a half-deleted folder must not look like a checkpoint."""
    shutil.rmtree(folder.rename(folder.with_suffix(".deleting")))


def tidy(run: Path, resumed: Path | None) -> None:
    """Clear what a killed process left, and set aside damaged checkpoints newer than `resumed`."""
    for folder in run.glob("checkpoints/*.partial"):
        notice(f"the save of {folder.stem} never finished; going on from the last whole checkpoint")
        shutil.rmtree(folder)
    for folder in run.glob("checkpoints/*.deleting"):
        shutil.rmtree(folder)
    for folder in list_checkpoints(run):
        if resumed and step_of(folder) > step_of(resumed):
            shutil.rmtree(folder.with_suffix(".damaged"), ignore_errors=True)
            folder.rename(folder.with_suffix(".damaged"))


def is_milestone(folder: Path) -> bool:
    try:
        return bool(read_manifest(folder)["milestone"])
    except Damaged:
        return False


@waiting("saving a checkpoint")
def save(model: GPT, optimizer: Any, progress: Progress, s: Settings, world: World) -> Path:
    """Collective. Older checkpoints are deleted only once this one is whole on the disk."""
    run = Path(s.out_dir)
    final = run / "checkpoints" / f"step-{progress.step:08d}"
    partial = final.with_suffix(".partial")
    finite = torch.stack([own(p).isfinite().all() for p in model.parameters()]).all()
    if not all(world.gather(bool(finite))):
        raise Diverged(f"the weights are not finite after step {progress.step}; they are not saved")
    state, numbers = optimizer_state.to_save(model, optimizer, world)

    def commit(table: dict[str, Any]) -> None:
        manifest = {
            "format": FORMAT,
            "progress": asdict(progress),
            "milestone": bool(s.milestone_interval) and progress.step % s.milestone_interval == 0,
            "model": asdict(model.config),
            "tokenizer": s.tokenizer_name,
            "code": read_json(run / "config.json").get("code"),  # for one that is copied alone
            "tied_once": True,
            "kinds": optimizer.kinds,
            "numbers": numbers,
            **table,
        }
        tokenizer_files.keep(s.tokenizer_name, partial)
        write_json(partial / MANIFEST, {"xxh3_128": digest(manifest), **manifest}, indent=None)
        partial.rename(final)
        sync(final.parent)
        sync(run)
        for old in list_checkpoints(run)[: -s.keep_checkpoints]:
            best = not s.always_save_checkpoint and step_of(old) == progress.best_step
            if not best and not is_milestone(old):
                remove(old)

    try:
        world.on_first(lambda: partial.mkdir(parents=True, exist_ok=True))
        table = storage.write(partial, weights(model) | state, world.rank, world.control)
        world.on_first(lambda: commit(table))
    except (OSError, UserError) as error:
        for path in partial.glob("*"):  # give the space back; the folder tells the next start
            path.unlink(missing_ok=True)
        raise UserError(
            f"step {progress.step} could not be saved in {run}: {error}. Earlier checkpoints are "
            "untouched; the same command continues from the last one."
        ) from None
    return final
