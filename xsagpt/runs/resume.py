"""Whether a command continues the run that its folder holds."""

from pathlib import Path

from xsagpt.configurator import Settings
from xsagpt.runs import identity, outcome
from xsagpt.runs.checkpoint import list_checkpoints
from xsagpt.runs.record import OWN_INIT, Record, locate_weights, read_record
from xsagpt.settings.plugins import claimed
from xsagpt.source import paths
from xsagpt.system.console import UserError
from xsagpt.tokens import tokenizer_files


def refuse(s: Settings, differences: list[str]) -> UserError:
    return UserError(
        f"{s.out_dir} holds another experiment: {'; '.join(differences)}. "
        "Nothing was changed. Restore the setting, or choose another out_dir."
    )


def refuse_changes(s: Settings, record: Record, names: list[str]) -> None:
    old = record["settings"] | paths.respelled(record, s)
    now = vars(s)
    one_sided = sorted(claimed(old)[0].roles().keys() ^ now.keys())  # a plug-in's settings
    if changed := [name for name in one_sided or names if old.get(name) != now.get(name)]:
        raise refuse(s, [f"{n} is {old.get(n)} there and {now.get(n)} now" for n in changed])


def refuse_other_start(s: Settings, record: Record) -> None:
    """init_from may be left out once a run has begun, but it may not name other weights."""
    began = record["settings"]["init_from"]
    same = {record.get("init_path"), locate_weights(began), locate_weights(s.out_dir)}
    if s.init_from not in (*OWN_INIT, began) and locate_weights(s.init_from) not in same:
        began = "scratch" if began in OWN_INIT else began
        raise refuse(s, [f"init_from is {began} there and {s.init_from} now"])


def refuse_other_tokenizer(s: Settings) -> None:
    """A new run writes a copy of its own, which must not replace a file of the user's."""
    found = Path(s.out_dir) / tokenizer_files.FILE
    in_the_way = tokenizer_files.parse(s.tokenizer_name) and found.exists()
    if in_the_way and not tokenizer_files.same(str(tokenizer_files.read(found)), s.tokenizer_name):
        raise refuse(s, [f"{found} is not this run's tokenizer"])


def check_same_experiment(s: Settings) -> Record | None:
    folder = Path(s.out_dir)
    record, saved = read_record(folder), list_checkpoints(folder)
    if s.init_from == "resume" and not saved:
        theirs = Path(s.out_dir, "ckpt.pt")
        hint = f". To start from nanoGPT's weights: --init_from={theirs}" * theirs.exists()
        raise UserError(f"init_from=resume, but {s.out_dir} holds no checkpoint of xsagpt{hint}")
    if s.eval_only and s.init_from == "auto" and not saved:
        raise UserError(
            f"eval_only=True, but out_dir={s.out_dir} holds no checkpoint. Give a run's folder, or "
            "a model as init_from. init_from=scratch scores untrained weights."
        )
    if s.init_from == "scratch" and saved:
        raise UserError(
            f"init_from=scratch would overwrite the run in {s.out_dir}. Use init_from=auto to "
            "continue it, or choose another out_dir."
        )
    if not (folder / "config.json").exists():
        refuse_other_tokenizer(s)
    if record:
        refuse_changes(s, record, s.with_role("experiment"))
    if record and saved:
        refuse_other_start(s, record)
        identity.require_current(record, folder, s.out_dir, s)
    elif record and (step := outcome.finished_at(folder, record)):
        raise UserError(
            f"{folder} finished at step {step}, but its checkpoints are gone. Its results are "
            "kept; to train it again, choose another out_dir."
        )
    return record


def check_steps_left(s: Settings, record: Record | None, step: int) -> None:
    """Before a run goes on from `step`: it must learn in each step, and end with an evaluation."""
    decay_end = s.lr_decay_iters or 0
    if s.decay_lr and s.min_lr == 0 and s.max_iters > max(step, decay_end):
        raise UserError(
            f"max_iters={s.max_iters} lies past lr_decay_iters={decay_end}, from where the "
            "learning rate is min_lr=0 and a step changes nothing. Give "
            f"--lr_decay_iters={s.max_iters} too, which puts the run on that longer schedule."
        )
    if not record or step == outcome.finished_at(Path(s.out_dir), record):
        return
    if s.max_iters <= step < (planned := record["settings"]["max_iters"]):
        raise UserError(
            f"max_iters={s.max_iters}, but {s.out_dir} is already at step {step} of {planned}. "
            f"Nothing was changed. Give a max_iters above {step}, or --eval_only to score it."
        )
