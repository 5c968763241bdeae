"""From a model argument to a network and its tokenizer."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_type_hints

import torch
from safetensors import SafetensorError
from torch import Tensor

from xsagpt import tokenizer_files
from xsagpt.arguments import convert
from xsagpt.console import SettingError, UserError, notice
from xsagpt.files import read_json
from xsagpt.initial import unsaved
from xsagpt.model import GPT, GPTConfig
from xsagpt.plugins import network_for, plugin_of
from xsagpt.runs import checkpoint, identity
from xsagpt.runs.record import read_config
from xsagpt.runs.upgrade import upgraded
from xsagpt.tokenizer import Tokenizer
from xsagpt.weights.gpt2 import GPT2, gpt2_config, gpt2_weights
from xsagpt.weights.nanogpt import read_nanogpt
from xsagpt.weights.pretrained import Pretrained
from xsagpt.weights.saved import (
    exported_tokenizer,
    finder,
    read_settings,
    read_weights,
    sampling_settings,
)

EXPORT_FORMAT = 2


def check_export(export: dict[str, Any], path: Path) -> None:
    """Its config.json may have been edited by hand."""
    if isinstance(export.get("format"), int) and export["format"] > EXPORT_FORMAT:
        raise UserError(f"{path.parent} has format {export['format']}. Upgrade xsagpt.")
    made_by = ("model_digest", str) if export.get("format") == 1 else ("code", dict)
    for key, kind in (("format", int), ("tokenizer", str), ("model", dict), made_by):
        if not isinstance(export.get(key), kind):
            raise UserError(f"{path}: {key} is missing, or is no {kind.__name__}")
    for key, kind in get_type_hints(GPTConfig).items():
        if key in export["model"]:
            try:
                export["model"][key] = convert(key, export["model"][key], kind)
            except SettingError as error:
                raise UserError(f"{path}: {error}") from None


class SavedModel:
    """Trained weights, not yet loaded: a run or one of its checkpoints, an export, a GPT-2 name,
    nanoGPT's ckpt.pt, or a model of GPT-2's or Llama's family in a folder or on the hub."""

    def __init__(self, name: str | Path, plugged_in: bool = False) -> None:
        """With `plugged_in`, it must be a plug-in's network. Otherwise it must be a GPT."""
        self.name, path = str(name), Path(name).expanduser()
        self.checkpoint: Path | None = None
        self.step: int | None = None
        self.record: dict[str, Any] = {}  # config.json, if these are the weights of a run
        self.folder, self.code = path, identity.Finding("current")
        self.made_by: dict[str, Any] = {}  # that or an export's, until its code has been checked
        self.older_export = False  # of 0.3.0 or before, which drew an idea's random tensors anew
        self.conditions: dict[str, Any] = {}  # of a measurement: its dtype, the tokens it read
        self.sampling: dict[str, Any] = {}  # from its generation_config.json
        self.weights: Callable[[], dict[str, Tensor]]
        if (short := self.name.removeprefix("openai-community/")) in GPT2:
            self.config, self.tokenizer = gpt2_config(short), "gpt2"
            self.weights = lambda: gpt2_weights(short)
            if short == self.name and path.exists():
                raise UserError(
                    f"{name} is both OpenAI's model and a path here. "
                    f"Give openai-community/{short} or ./{name}"
                )
        elif (export := read_json(path / "config.json")).get("model_type") == "xsagpt":
            check_export(export, path / "config.json")
            self.older_export = export["format"] == 1
            self.describe(export, upgraded(export, path))
            self.tokenizer = exported_tokenizer(path, self.tokenizer)
            self.sampling = sampling_settings(finder(path))
            self.weights = lambda: read_weights(self.name, finder(path))
        elif (
            "model_type" in export
            or "architectures" in export
            or (not path.exists() and tokenizer_files.is_hub_name(self.name))
        ):
            theirs = Pretrained(self.name)
            self.config, self.tokenizer = theirs.config, theirs.tokenizer()
            self.weights, self.sampling = theirs.weights, sampling_settings(theirs.file)
        elif folder := checkpoint.newest_whole(path, "model"):
            manifest = checkpoint.read_manifest(folder)
            self.checkpoint, self.step = folder, manifest["progress"]["step"]
            self.folder = folder.resolve().parent.parent if folder == path else path
            self.record = self.run_record()
            self.describe(manifest, self.record)
            tokenizer_files.recall(self.tokenizer, folder, self.folder)
            if self.step:
                self.tokenizer = tokenizer_files.also_stopping_between_documents(self.tokenizer)
            self.weights = lambda: self.restored(folder).state_dict()
        elif (file := path / "ckpt.pt" if path.is_dir() else path).is_file():
            self.config, self.tokenizer, weights = read_nanogpt(file)
            self.weights = lambda: weights
        else:
            read_settings(finder(path)("config.json"))  # which says so, if that is damaged
            raise UserError(
                f"{name} {'holds no model' if path.is_dir() else 'does not exist'}. Give a run's "
                f"folder, an export, nanoGPT's ckpt.pt, the folder or owner/name of a "
                f"model of GPT-2's or Llama's family, or one of {', '.join(GPT2)}."
            )
        if plugged_in != bool(plugin := plugin_of(self.config)):
            kind = plugin.network.__name__.lower() if plugin else "language model"
            raise UserError(f"{name} is a {kind}, which this command does not take")

    def run_record(self) -> dict[str, Any]:
        """With the code as it was at this checkpoint's step."""
        record = read_json(self.folder / "config.json")
        if "settings" not in record:
            return {}
        record = read_config(self.folder) or {}
        for change in reversed(record["changes"]):
            if "code" in change and self.step <= change["iter"]:
                record["code"] = change["code"]
        return record

    def describe(self, stored: dict[str, Any], record: dict[str, Any]) -> None:
        self.tokenizer, self.made_by = stored["tokenizer"], record
        if record:
            self.code = identity.examine(record, self.folder)
        else:
            notice(f"{self.name} has no readable config.json, so its code cannot be checked")
        if self.code.state == "unknown":
            self.check_code()
        try:
            self.config = identity.stored_config(stored["model"], self.folder)
            if not record and (gone := stored["model"].keys() - vars(self.config).keys()):
                raise ValueError(f"{min(gone)} is no longer a setting")
        except (TypeError, ValueError) as error:
            raise UserError(f"{self.name} needs the model.py that made it ({error})") from None

    def check_code(self) -> None:
        """Refuse weights that today's code would turn into another network. Speaks only once."""
        if self.made_by:
            identity.require_current(self.made_by, self.folder, self.name)
        self.made_by = {}

    @property
    def cache_dir(self) -> str | None:
        """A run's own, unless it comes from a machine with other folders."""
        own = self.record and self.record["settings"]["cache_dir"]
        return own if own and Path(own).expanduser().parent.is_dir() else None

    def which_step(self) -> str | None:
        """For a run's folder: the step that is loaded, and how to get its best."""
        if not self.checkpoint or self.checkpoint == Path(self.name).expanduser():
            return None
        progress = checkpoint.read_manifest(self.checkpoint)["progress"]
        said, best = (
            f"{self.name}: using its last checkpoint, step {self.step}",
            progress["best_step"],
        )
        for folder in checkpoint.list_checkpoints(self.folder):
            if checkpoint.step_of(folder) == best != self.step:
                return f"{said}. For the best, step {best}, give {shlex.quote(str(folder))}"
        return said if best in (None, self.step) else f"{said}; its best, step {best}, was not kept"

    def tell_sampling(self) -> None:
        """Before text is generated, which follows the command's settings and not the model's."""
        if self.sampling:
            asked = ", ".join(f"{key}={value}" for key, value in self.sampling.items())
            notice(f"not applied, from the generation_config.json of {self.name}: {asked}")

    def added_in(self, model: GPT) -> set[str]:
        """The weights that `model` has because its settings are not those of this network."""
        if model.config == self.config:
            return set()
        with torch.device("meta"):
            ours = network_for(self.config)(self.config)
        return model.state_dict().keys() - ours.state_dict().keys() - unsaved(ours).keys()

    @torch.no_grad()
    def fill(self, model: GPT) -> None:
        """`model` may have fewer learned positions, more padding in its vocabulary, and a variant
        that was added. That keeps its initial weights."""
        added = self.added_in(model)
        cropped = (
            self.config.pos_emb == "learned" and model.config.block_size < self.config.block_size
        )
        if model.drawn and self.older_export:
            raise UserError(f"{self.name} lacks its {model.drawn[0]}. Export its run again.")
        if self.checkpoint and not (cropped or added or model.drawn):
            checkpoint.load(self.checkpoint, model)
            return
        try:
            stored = self.weights()
        except SafetensorError as error:
            raise UserError(f"the weights of {self.name} are damaged: {error}") from None
        own = dict(model.named_parameters()) | dict(model.named_buffers())
        every = model.state_dict(keep_vars=True)  # a tied weight is here under each of its names
        constants = (own.keys() | unsaved(model).keys()) - every.keys()  # which it makes for itself
        own, stored = ({n: t for n, t in d.items() if n not in constants} for d in (own, stored))
        if extra := stored.keys() - every.keys():
            raise UserError(f"{self.name} holds {min(extra)}, which the model lacks")
        first = {id(tensor): name for name, tensor in own.items()}
        for name in stored.keys() - own.keys():
            tied = first.get(id(every[name]), name)
            if not stored.setdefault(tied, stored[name]).equal(stored[name]):
                raise UserError(f"the model ties {name} to {tied}, but in {self.name} they differ")
        for name, target in own.items():
            if name in added:
                continue
            source = stored.get(name, torch.empty(0))
            if name == "transformer.wpe.weight":
                source = source[: len(target)]
            by_token = name in ("transformer.wte.weight", "lm_head.weight")
            if by_token and self.config.vocab_size <= len(source) < len(target):
                target = target.zero_()[: len(source)]
            if source.shape != target.shape:
                raise UserError(f"{self.name} lacks {name} of shape {list(target.shape)}")
            target.copy_(source)

    def restored(self, folder: Path) -> GPT:
        """0.3.0 did not save the tensors that an idea drew, but they follow from the run's seed."""
        model = network_for(self.config)(self.config, self.record.get("settings", {}).get("seed"))
        saved = checkpoint.read_manifest(folder)["tensors"]
        lost = [name for name in model.drawn if f"model/{name}" not in saved]
        if lost and self.record.get("device") != "cpu":
            raise UserError(
                f"{self.name} lacks {lost[0]}, which only its own seed and device can draw again. "
                "Train the run one step further there, which saves it."
            )
        checkpoint.load(folder, model)
        return model

    def build(self) -> GPT:
        if self.checkpoint:
            return self.restored(self.checkpoint)
        model = network_for(self.config)(self.config)
        self.fill(model)
        return model

    def load(self, device: str | torch.device = "cpu") -> GPT:
        self.check_code()
        return self.build().to(device).eval()


def load_model(name: str | Path, device: str = "cpu") -> tuple[GPT, Tokenizer]:
    source = SavedModel(name)
    return source.load(device), Tokenizer(source.tokenizer, source.cache_dir)
