"""From a model argument to a network and its tokenizer."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from xsagpt import model as network
from xsagpt.console import UserError, notice
from xsagpt.files import file_digest, read_json
from xsagpt.model import GPT, GPTConfig
from xsagpt.runs import checkpoint
from xsagpt.tokenizer import Tokenizer
from xsagpt.weights.gpt2 import GPT2, gpt2_config, gpt2_weights
from xsagpt.weights.nanogpt import read_nanogpt

EXPORT_FORMAT = 1


class SavedModel:
    """Trained weights, not yet loaded: a run or one of its checkpoints, an export, a GPT-2 name,
    or nanoGPT's ckpt.pt."""

    def __init__(self, name: str | Path) -> None:
        self.name, path = str(name), Path(name).expanduser()
        self.checkpoint: Path | None = None
        self.step: int | None = None
        self.record: dict[str, Any] = {}  # config.json, if these are the weights of a run
        self.weights: Callable[[], dict[str, Tensor]]
        if (short := self.name.removeprefix("openai-community/")) in GPT2:
            self.config, self.tokenizer = gpt2_config(short), "gpt2"
            self.weights = lambda: gpt2_weights(short)
        elif (export := read_json(path / "config.json")).get("model_type") == "xsagpt":
            if export["format"] > EXPORT_FORMAT:
                raise UserError(f"{name} has format {export['format']}. Upgrade xsagpt.")
            self.describe(export, path)
            self.weights = lambda: load_file(path / "model.safetensors")
        elif folder := checkpoint.newest_whole(path, "model"):
            manifest = checkpoint.read_manifest(folder)
            self.checkpoint, self.step = folder, manifest["progress"]["step"]
            self.record = read_json(folder.parent.parent / "config.json")
            self.describe(self.record | manifest, folder.parent.parent)
            self.weights = lambda: self.load().state_dict()
        elif (file := path / "ckpt.pt" if path.is_dir() else path).is_file():
            self.config, self.tokenizer, weights = read_nanogpt(file)
            self.weights = lambda: weights
        else:
            raise UserError(
                f"{name} {'holds no model' if path.is_dir() else 'does not exist'}. Give a run's "
                f"folder, an export, nanoGPT's ckpt.pt, or one of {', '.join(GPT2)}."
            )

    def describe(self, stored: dict[str, Any], folder: Path) -> None:
        self.tokenizer = stored["tokenizer"]
        fields: Any = {
            k: tuple(v) if isinstance(v, list) else v for k, v in stored["model"].items()
        }
        try:
            self.config = GPTConfig(**fields)
        except (TypeError, ValueError) as error:
            raise UserError(f"{self.name} needs the model.py in {folder} ({error})") from None
        if stored.get("model_digest") not in (None, file_digest(Path(network.__file__))):
            notice(f"model.py has been edited since {self.name} was made; using it as it is now")

    @torch.no_grad()
    def fill(self, model: GPT) -> None:
        """`model` may have fewer learned positions, and more padding in its vocabulary."""
        cropped = (
            self.config.pos_emb == "learned" and model.config.block_size < self.config.block_size
        )
        if self.checkpoint and not cropped:
            checkpoint.load(self.checkpoint, model)
            return
        try:
            stored = self.weights()
        except SafetensorError as error:
            raise UserError(f"the weights of {self.name} are damaged: {error}") from None
        own = dict(model.named_parameters()) | dict(model.named_buffers())
        if extra := stored.keys() - own.keys() - {"lm_head.weight"}:
            raise UserError(f"{self.name} holds {min(extra)}, which the model lacks")
        for name, target in own.items():
            if name not in stored and name not in model.state_dict():
                continue  # a buffer that the model makes for itself
            source = stored.get(name, torch.empty(0))
            if name == "transformer.wpe.weight":
                source = source[: len(target)]
            if name == "transformer.wte.weight" and self.config.vocab_size <= len(source) < len(
                target
            ):
                target = target.zero_()[: len(source)]
            if source.shape != target.shape:
                raise UserError(f"{self.name} lacks {name} of shape {list(target.shape)}")
            target.copy_(source)

    def load(self, device: str | torch.device = "cpu") -> GPT:
        with torch.random.fork_rng(devices=[]):
            model = GPT(self.config)
        self.fill(model)
        return model.to(device).eval()


def load_model(name: str | Path, device: str = "cpu") -> tuple[GPT, Tokenizer]:
    source = SavedModel(name)
    return source.load(device), Tokenizer(source.tokenizer)
