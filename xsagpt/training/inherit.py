"""The settings that a new run takes from the weights that init_from names."""

from dataclasses import fields
from typing import Any

from xsagpt.configurator import Settings
from xsagpt.runs.record import NETWORK
from xsagpt.settings.arguments import gather_options
from xsagpt.system.console import UserError, notice
from xsagpt.tokens import tokenizer_files
from xsagpt.tokens.tokenizer import identify
from xsagpt.weights.growing import starts_as_identity
from xsagpt.weights.load import SavedModel
from xsagpt.weights.saved import fit_to_model

# Settings that have no weights, so that init_from may change them: positions and masks.
WEIGHTLESS = {"block_size", "rope_base", "rope_scaling", "window", "document_mask"}
# Here None leaves a size to be worked out, and the weights settle it. Elsewhere None is a value.
SIZES = {"head_dim", "n_kv_head", "mlp_width"}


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


def inherit(given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """`given`, with the network's settings defaulting to those of the weights. And the record of
    the run that made them, which is empty if none did."""
    init = given["init_from"]
    source = SavedModel(init)
    given = {name: v for name, v in given.items() if v is not None or name not in SIZES}
    if given.get("eval_only"):
        source.check_code()
    elif source.code.state == "stale":  # a new run belongs to today's code
        notice(f"{init} was trained with other code: {source.code.reason}")
    theirs = {name: getattr(source.config, name) for name in NETWORK}
    if given.keys() - (names := {field.name for field in fields(Settings)}):  # an idea's options
        its_idea = {name: theirs[name] for name in ("attn_mode", "idea", "options")}
        given = gather_options(its_idea | given, names)
    changes = {
        name: given[name]
        for name in sorted(theirs.keys() & given.keys() - WEIGHTLESS)
        if given[name] != theirs[name]
    }
    if changes and not starts_as_identity(source.config, changes):
        ours, own = (", ".join(f"{n}={side[n]}" for n in changes) for side in (changes, theirs))
        raise UserError(
            f"{ours}, but the weights of {init} have {own}. Only a variant that starts by "
            "changing nothing can be added to them, such as --attn_mode=xsa --xsa_gate=True."
        )
    tokenizer = inherited_tokenizer(source, given.get("tokenizer"))
    given = theirs | given | {"tokenizer": tokenizer}
    if given["pos_emb"] == "learned" and given["block_size"] > theirs["block_size"]:
        raise UserError(
            f"block_size={given['block_size']}, but {init} has learned only "
            f"{theirs['block_size']} positions"
        )
    return given, source.record
