"""nanoGPT's checkpoints, and its tables of characters."""

import pickle
from pathlib import Path
from typing import NoReturn
from urllib.parse import quote

import torch
from torch import Tensor

from xsagpt.model import GPTConfig
from xsagpt.system.console import UserError
from xsagpt.weights.gpt2 import CLASSIC, MASKS


class NoAlphabet(UserError):
    """A meta.pkl that does not say which tokenizer wrote the data."""


class PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to code, {module}.{name}")


def read_alphabet(path: Path) -> str:
    try:
        with path.open("rb") as file:
            meta = dict(PlainData(file).load())
    except Exception as error:  # as for any pickle
        raise UserError(f"{path} is not nanoGPT's table of characters: {error}") from None
    if "itos" not in meta:
        raise NoAlphabet(
            f"{path} holds {', '.join(map(str, meta)) or 'nothing'}, but no table of characters "
            "(itos), so it does not say what the ids mean. Set tokenizer to the one that wrote "
            "them, such as --tokenizer=gpt2."
        )
    try:
        characters = [meta["itos"][i] for i in range(len(meta["itos"]))]
    except (KeyError, TypeError):
        raise UserError(f"{path}: itos does not number its characters from 0 up") from None
    if not characters or not all(isinstance(c, str) and len(c) == 1 for c in characters):
        raise UserError(f"{path}: the tokens in itos are not single characters")
    return "".join(characters)


def character_tokenizer(dataset: str | None, root: Path = Path()) -> str | None:
    """The tokenizer in the meta.pkl of a nanoGPT data folder, if it has one."""
    for folder in (Path(dataset).expanduser(), root / "data" / dataset) if dataset else ():
        if (path := folder / "meta.pkl").is_file():
            return f"chars:{quote(read_alphabet(path), safe='')}"
    return None


def read_nanogpt(path: Path) -> tuple[GPTConfig, str, dict[str, Tensor]]:
    try:
        stored = torch.load(path, "cpu", weights_only=True, mmap=True)
        shape = {k: v for k, v in stored["model_args"].items() if k != "dropout"}
        weights = {k.removeprefix("_orig_mod."): w for k, w in stored["model"].items()}
        size, dataset = shape.pop("vocab_size"), stored.get("config", {}).get("dataset")
        config = GPTConfig(**CLASSIC, **shape, vocab_size=50257 if size == 50304 else size)
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).splitlines()[:1]}"[:150]
        raise UserError(
            f"{path} is not a whole nanoGPT checkpoint of plain data ({reason})"
        ) from None
    tokenizer: str | None = "gpt2"
    if config.vocab_size != 50257:
        beside = character_tokenizer(dataset, path.absolute().parent.parent)
        tokenizer = beside or character_tokenizer(dataset)
    if not tokenizer:
        raise UserError(f"{path} has {size} tokens, so it needs data/{dataset}/meta.pkl")
    return config, tokenizer, {k: w for k, w in weights.items() if not k.endswith(MASKS)}
