"""From what the user gave to a run's settings, with those that follow from other things."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from xsagpt.configurator import LONGEST_WARMUP, Settings
from xsagpt.runs import outcome
from xsagpt.runs.checkpoint import list_checkpoints
from xsagpt.runs.record import NETWORK, OWN_INIT, read_record
from xsagpt.settings.plugins import build_settings
from xsagpt.source import paths
from xsagpt.system.console import SettingError, UserError, notice
from xsagpt.tasks.alphabet import with_alphabet
from xsagpt.tasks.choose import task_of
from xsagpt.tokens import tokenizer_files
from xsagpt.tokens.tokenizer import identify


def with_own_tokenizer(given: dict[str, Any], folder: Path, own: str) -> dict[str, Any]:
    """A run that has a copy of its tokenizer.json does not need the original again."""
    if not (tokenizer_files.parse(own) and given.get("tokenizer")):
        return given
    tokenizer_files.recall(own, folder, *list_checkpoints(folder))
    try:
        if not tokenizer_files.same(identify(given["tokenizer"]), own):
            raise UserError(
                f"{folder} holds another experiment: tokenizer={given['tokenizer']} is not what it "
                f"began with. Nothing was changed. To go on with its own, give --tokenizer={folder}"
            )
    except (SettingError, tokenizer_files.NotDownloaded):
        notice(f"tokenizer={given['tokenizer']} cannot be found, so the run uses its own copy")
    return given | {"tokenizer": own}


def scored_as_before(s: Settings, given: dict[str, Any], old: dict[str, Any]) -> Settings:
    """A run is scored on its own number of tokens, whatever batch_size is now, unless another
    number is asked for. `old` has its settings."""
    other_count = given.get("eval_iters", old["eval_iters"]) != old["eval_iters"]
    tokens = s.eval_tokens or (None if other_count else old["eval_tokens"])
    if s.eval_only and tokens == old["eval_tokens"] and "final_eval_tokens" not in given:
        s = replace(s, final_eval_tokens=old["final_eval_tokens"])
    return replace(s, eval_tokens=tokens)


def refuse_omissions(s: Settings, given: dict[str, Any], old: dict[str, Any]) -> None:
    """A run's recipe changes only where that is asked for, and not because a flag was forgotten.
    A default may follow what it depends on, as min_lr follows learning_rate."""
    followed = ["max_iters", "learning_rate", *({"lr_decay_iters"} & given.keys())]
    now, then = s.resolved(), replace(s, **{name: old[name] for name in followed}).resolved()
    for name in s.with_role("recipe"):
        if name in given or name in ("dtype", "eval_tokens") or old[name] == getattr(now, name):
            continue
        if name == "learning_rate" or old[name] != getattr(then, name):
            raise UserError(
                f"{s.out_dir} has {name}={old[name]}, which this command leaves out. Nothing was "
                f"changed. Give --{name}={old[name]} to go on as before, or "
                f"--{name}={getattr(now, name)} to change it."
            )


def settle(given: dict[str, Any], look: bool = True) -> Settings:
    """Resolve the settings. With `look`, a run in out_dir supplies those that it has fixed."""
    folder = Path(given.get("out_dir", Settings.out_dir)).expanduser()
    given = given | {"out_dir": str(folder)} if given.get("out_dir") else given
    init = given.get("init_from", "auto")
    record = read_record(folder) if look and not given.get("dry_run") else None
    begun = record and (list_checkpoints(folder) or outcome.finished_at(folder, record))
    origin: dict[str, Any] = {}  # the record of the run that init_from names
    if init not in ("auto", "scratch") and record and begun:
        fixed = {name: record["settings"][name] for name in (*NETWORK, "tokenizer")}
        left_out = {name: value for name, value in fixed.items() if name not in given}
        given = paths.located(left_out, folder) | given
    elif init not in OWN_INIT:
        from xsagpt.training.inherit import inherit  # with the readers of other models' formats

        given, origin = inherit(given)
    if record:
        given = with_own_tokenizer(given, folder, record["settings"]["tokenizer"])
    if not (begun and given.get("tokenizer")):  # a run that has begun goes on as it began
        given = with_alphabet(given)
    s = build_settings(given)
    try:
        task_of(s).check(s)
    except ValueError as error:
        raise SettingError(str(error)) from None
    if scored := record or (s.eval_only and origin):
        s = scored_as_before(s, given, scored["settings"])
    if record and begun and not s.eval_only:
        old = vars(s) | record["settings"]
        if s.warmup_iters is None and old["warmup_iters"] == LONGEST_WARMUP:
            s = replace(s, warmup_iters=LONGEST_WARMUP)  # once the default at any length
        if s.max_iters > (outcome.finished_at(folder, record) or -1):  # there are steps to take
            refuse_omissions(s, given, old)
    return s.resolved()
