"""Which tokenizer wrote a .bin file. nanoGPT's character data has its alphabet in a meta.pkl."""

from contextlib import suppress
from typing import Any

from xsagpt.corpus.sources import token_files
from xsagpt.runs.record import OWN_INIT
from xsagpt.system.console import UserError
from xsagpt.tokens.tokenizer import alphabet
from xsagpt.weights.nanogpt import NoAlphabet, character_tokenizer


def spelled(tokenizer: str) -> str:
    return f"the characters {alphabet(tokenizer)!r}" if alphabet(tokenizer) else tokenizer


def holds_ids(dataset: str) -> bool:
    return bool(token_files(dataset))


def with_alphabet(given: dict[str, Any]) -> dict[str, Any]:
    """Ids that come with a meta.pkl mean its characters, whatever else would read them."""
    dataset, tokenizer = given.get("dataset"), given.get("tokenizer")
    if not tokenizer:
        found = character_tokenizer(dataset)
        return given | {"tokenizer": found} if found else given
    with suppress(NoAlphabet):
        found = character_tokenizer(dataset)
        if found and found != tokenizer and holds_ids(given["dataset"]):
            init = given.get("init_from", "auto")
            reader = "this run" if init in OWN_INIT else init
            raise UserError(
                f"the ids in {dataset} stand for {spelled(found)} (its meta.pkl), but the "
                f"tokenizer of {reader} is {spelled(tokenizer)}. Give the data as text."
            )
    return given
