"""Someone else's model, of a family whose network model.py has."""

from contextlib import suppress
from pathlib import Path

from torch import Tensor

from xsagpt import tokenizer_files
from xsagpt.console import UserError
from xsagpt.weights import gpt2, llama
from xsagpt.weights.saved import finder, fit_to_model, read_roles, read_settings, read_weights

# model_type -> what turns its config.json, and its weights, into ours
FAMILIES = dict.fromkeys(llama.DEFAULTS, (llama.llama_config, llama.llama_weights))
FAMILIES["gpt2"] = gpt2.config_from, gpt2.weights_from


class Pretrained:
    """In a folder, or on the hub. The weights are downloaded only once they are needed."""

    def __init__(self, name: str) -> None:
        self.name, self.folder = name, Path(name).expanduser()
        self.revision: str | None = None
        if not self.folder.is_dir():
            self.folder = tokenizer_files.download(name, "config.json").parent
            self.revision = self.folder.name  # the hub's cache has a folder for each commit
        stored = read_settings(self.folder / "config.json")
        if (family := str(stored.get("model_type"))) not in FAMILIES:
            raise UserError(
                f"{name} has model_type={family}, which is not one of {', '.join(FAMILIES)}"
            )
        config_from, self.weights_from = FAMILIES[family]
        self.config = config_from(name, stored)

    def file(self, name: str) -> Path | None:
        """None if the model has no such file."""
        if self.revision:
            with suppress(tokenizer_files.NoSuchFile):
                return tokenizer_files.download(self.name, name, self.revision)
        return finder(self.folder)(name)

    def tokenizer(self) -> str:
        size, path = self.config.vocab_size, self.file(tokenizer_files.FILE)
        if path is None:  # it still gives logits
            roles = read_roles(self.file, None)
            return str(tokenizer_files.Name(size, size - 1, tokenizer_files.MISSING, roles))
        found = tokenizer_files.read(path)
        return str(fit_to_model(found, size, read_roles(self.file, found), self.name))

    def weights(self) -> dict[str, Tensor]:
        return self.weights_from(read_weights(self.name, self.file))
