"""From a model argument to a network and its tokenizer."""

import json
from contextlib import suppress
from pathlib import Path

from xsagpt import checkpoint
from xsagpt import model as network
from xsagpt.disk import file_digest
from xsagpt.messages import UserError, notice
from xsagpt.model import GPT, GPTConfig
from xsagpt.tokenizer import Tokenizer


class Source:
    """Trained weights: a run's folder, or one of its checkpoints."""

    def __init__(self, name: str | Path) -> None:
        run = Path(name).expanduser()
        folder = checkpoint.newest_whole(run, "model")
        if folder is None:
            problem = "holds no checkpoint of an xsagpt run" if run.is_dir() else "is not a folder"
            raise UserError(f"{name} {problem}")
        self.folder, manifest = folder, checkpoint.read_manifest(folder)
        self.tokenizer: str = manifest["tokenizer"]
        stored = {k: tuple(v) if isinstance(v, list) else v for k, v in manifest["model"].items()}
        try:
            self.config = GPTConfig(**stored)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"{name} needs another model.py; its folder has a copy ({error})"
            ) from None
        with suppress(OSError, ValueError, KeyError):
            record = json.loads((folder.parent.parent / "config.json").read_bytes())
            if record["model_digest"] != file_digest(Path(network.__file__)):
                notice(f"model.py has been edited since {name} was trained; using it as it is now")

    def fill(self, model: GPT) -> None:
        checkpoint.load(self.folder, model)


def load_model(name: str | Path, device: str = "cpu") -> tuple[GPT, Tokenizer]:
    source = Source(name)
    model = GPT(source.config)
    source.fill(model)
    return model.to(device).eval(), Tokenizer(source.tokenizer)
