"""From what the user gave to a run's settings, with those that follow from other things."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from xsagpt.arguments import build
from xsagpt.configurator import Settings
from xsagpt.console import UserError
from xsagpt.runs.checkpoint import list_checkpoints
from xsagpt.runs.record import NETWORK, OWN_INIT, read_record
from xsagpt.weights.load import SavedModel
from xsagpt.weights.nanogpt import character_tokenizer


def settle(given: dict[str, Any]) -> Settings:
    """Resolve the settings. With init_from, those of the network default to the weights' own."""
    folder = Path(given.get("out_dir", Settings.out_dir)).expanduser()
    given = given | {"out_dir": str(folder)} if given.get("out_dir") else given
    init = given.get("init_from", "auto")
    record = None if given.get("dry_run") else read_record(folder)
    if init not in ("auto", "scratch") and record and list_checkpoints(folder):
        given = {name: record["settings"][name] for name in (*NETWORK, "tokenizer")} | given
    elif init not in OWN_INIT:
        source = SavedModel(init)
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
