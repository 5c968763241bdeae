"""From what the user gave to a run's settings, with those that follow from other things."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from xsagpt import tokenizer_files
from xsagpt.arguments import gather_options
from xsagpt.configurator import Settings
from xsagpt.console import SettingError, UserError, notice
from xsagpt.plugins import build_settings
from xsagpt.runs import outcome
from xsagpt.runs.checkpoint import list_checkpoints
from xsagpt.runs.record import NETWORK, OWN_INIT, read_record
from xsagpt.source import code
from xsagpt.task import task_of
from xsagpt.tasks.alphabet import holds_ids, with_alphabet  # noqa: F401
from xsagpt.tokenizer import identify
from xsagpt.weights.growing import starts_as_identity
from xsagpt.weights.load import SavedModel
from xsagpt.weights.saved import fit_to_model

# Settings that have no weights, so that init_from may change them: positions and masks.
WEIGHTLESS = {"block_size", "rope_base", "rope_scaling", "window", "document_mask"}


def inherited_tokenizer(source: SavedModel, asked: str | None) -> str:
    own = tokenizer_files.parse(source.tokenizer)
    if own and own.digest == tokenizer_files.MISSING:
        found = tokenizer_files.parse(identify(asked)) if asked else None
        if not found:
            raise UserError(
                f"{source.name} holds no tokenizer.json. Set tokenizer to the one that it was "
                f"trained with, which has at most {own.size:,} ids."
            )
        return str(fit_to_model(found, own.size, own.roles, source.name))
    if asked and not tokenizer_files.same(identify(asked), source.tokenizer):
        raise UserError(
            f"tokenizer={asked}, but the weights of {source.name} have tokenizer={source.tokenizer}"
        )
    return source.tokenizer


def inherit(given: dict[str, Any]) -> dict[str, Any]:
    """The network's settings default to those of the weights that init_from names."""
    init = given["init_from"]
    source = SavedModel(init)
    if given.get("eval_only"):
        source.check_code()
    elif source.code.state == "stale":  # a new run belongs to today's code
        notice(f"{init} was trained with other code: {source.code.reason}")
    theirs = {name: getattr(source.config, name) for name in NETWORK}
    if given.keys() - (names := {field.name for field in fields(Settings)}):  # an idea's options
        its_idea = {name: theirs[name] for name in ("attn_mode", "options") if name in theirs}
        given = gather_options(its_idea | given, names)
    changes = {
        name: given[name]
        for name in sorted(theirs.keys() & given.keys() - WEIGHTLESS)
        if given[name] not in (theirs[name], None)
    }
    if changes and not starts_as_identity(source.config, changes):
        ours, own = (", ".join(f"{n}={side[n]}" for n in changes) for side in (changes, theirs))
        raise UserError(
            f"{ours}, but the weights of {init} have {own}. Only a variant that starts by "
            "changing nothing can be added to them, such as --attn_mode=xsa --xsa_gate=True."
        )
    tokenizer = inherited_tokenizer(source, given.get("tokenizer"))
    given = theirs | {name: value for name, value in given.items() if value is not None}
    given["tokenizer"] = tokenizer
    if given["pos_emb"] == "learned" and given["block_size"] > theirs["block_size"]:
        raise UserError(
            f"block_size={given['block_size']}, but {init} has learned only "
            f"{theirs['block_size']} positions"
        )
    return given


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


def settle(given: dict[str, Any], look: bool = True) -> Settings:
    """Resolve the settings. With `look`, a run in out_dir supplies those that it has fixed."""
    folder = Path(given.get("out_dir", Settings.out_dir)).expanduser()
    given = given | {"out_dir": str(folder)} if given.get("out_dir") else given
    init = given.get("init_from", "auto")
    record = read_record(folder) if look and not given.get("dry_run") else None
    begun = record and (list_checkpoints(folder) or outcome.finished_at(folder, record))
    if init not in ("auto", "scratch") and record and begun:
        fixed = {name: record["settings"][name] for name in (*NETWORK, "tokenizer")}
        if "attn_mode" not in given:
            fixed["attn_mode"] = code.located(fixed["attn_mode"], folder)
        given = fixed | given
    elif init not in OWN_INIT:
        given = inherit(given)
    if record:
        given = with_own_tokenizer(given, folder, record["settings"]["tokenizer"])
    if not (begun and given.get("tokenizer")):  # a run that has begun goes on as it began
        given = with_alphabet(given)
    s = build_settings(given)
    try:
        task_of(s).check(s)
    except ValueError as error:
        raise SettingError(str(error)) from None
    if record and s.eval_tokens is None and s.eval_iters == record["settings"]["eval_iters"]:
        s = replace(s, eval_tokens=record["settings"]["eval_tokens"])  # whatever batch_size is now
    return s.resolved()
