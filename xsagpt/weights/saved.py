"""A model's folder as transformers lays it out: someone else's model, or an export."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from xsagpt.system.console import UserError
from xsagpt.tokens import tokenizer_files
from xsagpt.tokens.tokenizer import Tokenizer
from xsagpt.tokens.tokenizer_files import Name, Roles

INDEX = "model.safetensors.index.json"


class Folder:
    """On this machine, or on the hub. There, a file is downloaded only once it is needed."""

    def __init__(self, name: str, on_hub: bool = False) -> None:
        self.name = name
        # The hub's cache has a folder for each commit.
        self.commit = tokenizer_files.download(name, "config.json").parent.name if on_hub else None

    def file(self, name: str) -> Path | None:
        """None if the model has no such file."""
        if not self.commit:
            path = Path(self.name, name).expanduser()
            return path if path.exists() else None
        try:
            return tokenizer_files.download(self.name, name, self.commit)
        except tokenizer_files.NoSuchFile:
            return None

    def settings(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file. A damaged one is an error, since its settings matter."""
        path = self.file(name)
        try:
            return dict(json.loads(path.read_bytes())) if path else {}
        except (ValueError, TypeError) as error:
            raise UserError(f"{path} cannot be read as a JSON object: {error}") from None

    def weights(self) -> dict[str, Tensor]:
        shards = {"model.safetensors"}
        if not self.file("model.safetensors"):
            shards = set(self.settings(INDEX).get("weight_map", {}).values()) or shards
        stored: dict[str, Tensor] = {}
        for shard in sorted(shards):
            if not (path := self.file(shard)):
                raise UserError(f"{self.name} lacks {shard}. Pickles are not read.")
            try:
                stored |= load_file(path)
            except SafetensorError as error:
                raise UserError(f"the weights in {path} are damaged: {error}") from None
        return {key.removeprefix("gpt."): tensor for key, tensor in stored.items()}

    def sampling(self) -> dict[str, Any]:
        """What generation_config.json asks for besides its special tokens, such as top_p."""
        aside = ("_from_model_config", "transformers_version", "use_cache", "cache_implementation")
        return {
            key: value
            for key, value in self.settings("generation_config.json").items()
            if value is not None and not key.endswith("_token_id") and not key.startswith("output_")
            if key not in aside
        }

    def stop_tokens(self) -> tuple[int, ...]:
        """generation_config.json overrules config.json, as in transformers."""
        for file in ("generation_config.json", "config.json"):
            if (stated := self.settings(file).get("eos_token_id")) not in (None, []):
                ids = stated if isinstance(stated, list) else [stated]
                if not all(type(i) is int and i >= 0 for i in ids):
                    raise UserError(f"{self.file(file)}: eos_token_id={stated!r} is not an id")
                return tuple(ids)
        return ()

    def roles(self, found: Name) -> Roles:
        """`found` is its tokenizer.json."""
        tokenizer, named = Tokenizer(str(found)).theirs, self.settings("tokenizer_config.json")
        if "added_tokens_decoder" not in named:  # the older layout
            named |= self.settings("special_tokens_map.json")

        def token_id(key: str) -> int | None:
            token = named.get(key)
            token = token.get("content") if isinstance(token, dict) else token
            i = tokenizer.token_to_id(token) if isinstance(token, str) else None
            if token and i is None and key != "pad_token":  # nothing here pads
                raise UserError(f"{self.name}: {key}={token!r} is no token of its tokenizer.json")
            return i

        return Roles(self.stop_tokens(), *map(token_id, ("bos_token", "eos_token", "pad_token")))

    def tokenizer(self, size: int) -> str:
        """Of someone else's model with `size` ids. One that came with none still gives logits."""
        if not (path := self.file(tokenizer_files.FILE)):
            roles = Roles(self.stop_tokens(), None, None, None)
            return str(Name(size, size - 1, tokenizer_files.MISSING, roles))
        found = tokenizer_files.read(path)
        return str(fit_to_model(found, size, self.roles(found), self.name))

    def exported_tokenizer(self, name: str) -> str:
        """transformers rewrites a tokenizer.json as it saves it, which changes its digest."""
        if not ((own := tokenizer_files.parse(name)) and (path := self.file(tokenizer_files.FILE))):
            return name
        found = tokenizer_files.read(path)
        if not own.roles and (found.eot != own.eot or found.size > own.size):
            return name  # another tokenizer, which is refused once it is needed
        roles, own = self.roles(found), own._replace(digest=found.digest)
        return str(own if roles == Tokenizer(str(own)).roles else own._replace(roles=roles))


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
