"""A model's folder as transformers lays it out: someone else's model, or an export."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from xsagpt import tokenizer_files
from xsagpt.console import UserError
from xsagpt.tokenizer import Tokenizer
from xsagpt.tokenizer_files import Name, Roles

INDEX = "model.safetensors.index.json"
Finder = Callable[[str], Path | None]  # a file of the model by its name, if there is one


def finder(folder: Path) -> Finder:
    return lambda name: folder / name if (folder / name).exists() else None


def read_settings(path: Path | None) -> dict[str, Any]:
    """Empty if there is no such file. A damaged one is an error, since its settings matter."""
    try:
        stored = json.loads(path.read_bytes()) if path else {}
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(stored, dict):
        raise UserError(f"{path} holds no JSON object")
    return stored


def read_weights(name: str, file: Finder) -> dict[str, Tensor]:
    shards = ["model.safetensors"]
    if not file(shards[0]):
        if not isinstance(places := read_settings(file(INDEX)).get("weight_map"), dict):
            raise UserError(
                f"{name} holds no model.safetensors, nor a weight_map in {INDEX}. "
                "Pickles are not read."
            )
        shards = sorted(set(map(str, places.values())))
    stored: dict[str, Tensor] = {}
    for shard in shards:
        if not (path := file(shard)):
            raise UserError(f"{name} lacks {shard}")
        stored |= load_file(path)
    return {key.removeprefix("gpt."): tensor for key, tensor in stored.items()}


def sampling_settings(file: Finder) -> dict[str, Any]:
    """What generation_config.json asks for besides its special tokens, such as top_p."""
    aside = ("_from_model_config", "transformers_version", "use_cache", "cache_implementation")
    return {
        key: value
        for key, value in read_settings(file("generation_config.json")).items()
        if value is not None and not key.endswith("_token_id") and not key.startswith("output_")
        if key not in aside
    }


def stop_tokens(file: Finder) -> tuple[int, ...]:
    """generation_config.json overrules config.json, as in transformers."""
    for path in map(file, ("generation_config.json", "config.json")):
        if (stated := read_settings(path).get("eos_token_id")) not in (None, []):
            ids = stated if isinstance(stated, list) else [stated]
            if not all(type(i) is int and i >= 0 for i in ids):
                raise UserError(f"{path}: eos_token_id={stated!r} is not an id or a list of ids")
            return tuple(ids)
    return ()


def read_roles(file: Finder, name: Name | None) -> Roles:
    """`name` is that of the model's tokenizer.json, if it came with one."""
    tokenizer = name and Tokenizer(str(name)).theirs
    path = file("tokenizer_config.json")
    named = read_settings(path)
    if "added_tokens_decoder" not in named:  # the older layout
        named |= read_settings(file("special_tokens_map.json"))

    def token_id(key: str) -> int | None:
        token = named.get(key)
        token = token.get("content") if isinstance(token, dict) else token
        found = tokenizer.token_to_id(token) if tokenizer and isinstance(token, str) else None
        if tokenizer and token and found is None and key != "pad_token":  # nothing here pads
            raise UserError(f"{path}: {key}={token!r} is no token of {tokenizer_files.FILE}")
        return found

    return Roles(stop_tokens(file), *map(token_id, ("bos_token", "eos_token", "pad_token")))


def fit_to_model(found: Name, size: int, roles: Roles | None, model: str) -> Name:
    """The tokenizer `found`, for a model with `size` ids. Tokens that were added to it later,
    such as one for padding, may lie past the embedding."""
    if found.size > size:
        added = Tokenizer(str(found)).theirs.get_added_tokens_decoder()
        if not all(i in added for i in range(size, found.size)):
            raise UserError(f"the tokenizer has {found.size:,} ids, but {model} only {size:,}")
    eot = found.eot
    if eot >= size or found.digest in tokenizer_files.GIVEN_AN_END:
        stated = (roles.eos, *roles.stops, roles.bos) if roles else ()
        if not (own := [i for i in (*stated, eot) if i is not None and i < size]):
            raise UserError(f"{model} names no eos_token_id, so nothing can part its documents")
        eot = own[0]
    return Name(size, eot, found.digest, roles)


def exported_tokenizer(folder: Path, name: str) -> str:
    """transformers rewrites a tokenizer.json as it saves it, which changes its digest."""
    own, file = tokenizer_files.parse(name), finder(folder)
    if not (own and (path := file(tokenizer_files.FILE))):
        return name
    found = tokenizer_files.read(path)
    if not own.roles and (found.eot != own.eot or found.size > own.size):
        return name  # another tokenizer, which is refused once it is needed
    roles, own = read_roles(file, found), own._replace(digest=found.digest)
    return str(own if roles == Tokenizer(str(own)).roles else own._replace(roles=roles))
