"""Whether a command continues the run that its folder holds."""

from pathlib import Path
from typing import Any

from xsagpt.configurator import Settings
from xsagpt.console import UserError
from xsagpt.corpus.index import Index, open_index, pin_revision
from xsagpt.corpus.sources import HubName, locate
from xsagpt.runs.checkpoint import list_checkpoints
from xsagpt.runs.record import EXPERIMENT, Record, read_record
from xsagpt.training.parallel import World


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
