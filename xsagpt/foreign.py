"""Weights and vocabularies that other programs wrote: OpenAI's GPT-2, and nanoGPT."""

import pickle
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import quote

import torch
from safetensors.torch import load_file
from torch import Tensor

from xsagpt.messages import UserError
from xsagpt.model import GPTConfig

GPT2: dict[str, dict[str, Any]] = {
    name: {"n_layer": layers, "n_head": width // 64, "n_embd": width}
    for name, layers, width in [
        ("gpt2", 12, 768),
        ("gpt2-medium", 24, 1024),
        ("gpt2-large", 36, 1280),
        ("gpt2-xl", 48, 1600),
    ]
}
CLASSIC: dict[str, Any] = {"pos_emb": "learned", "embed_norm": False}
MASKS = (".attn.bias", ".attn.masked_bias")  # causal masks, stored as if they were weights


def gpt2_config(name: str) -> GPTConfig:
    return GPTConfig(**CLASSIC | GPT2[name], bias=True, gelu="tanh")


def gpt2_weights(name: str) -> dict[str, Tensor]:
    from huggingface_hub import hf_hub_download

    try:
        stored = load_file(hf_hub_download(f"openai-community/{name}", "model.safetensors"))
    except Exception as error:  # the hub's client raises many kinds
        reason = " ".join(str(error).split())[:200]
        raise UserError(f"openai-community/{name} could not be downloaded: {reason}") from None
    return {
        f"transformer.{key.removeprefix('transformer.')}": w.T
        if ".c_" in key and w.dim() == 2
        else w
        for key, w in stored.items()
        if not key.endswith(MASKS)
    }


class PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to code, {module}.{name}")


def character_tokenizer(dataset: str | None, root: Path = Path()) -> str | None:
    """The tokenizer in the meta.pkl of a nanoGPT data folder, if it has one."""
    for folder in (Path(dataset).expanduser(), root / "data" / dataset) if dataset else ():
        if (path := folder / "meta.pkl").is_file():
            try:
                with path.open("rb") as file:
                    characters = PlainData(file).load()["itos"]
                alphabet = "".join(characters[i] for i in range(len(characters)))
                if not alphabet or len(alphabet) != len(characters):
                    raise ValueError("its tokens are not single characters")
            except Exception as error:  # as for any pickle
                raise UserError(f"{path} is not nanoGPT's table of characters: {error}") from None
            return f"chars:{quote(alphabet, safe='')}"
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
