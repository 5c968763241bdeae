"""From a model argument to a network and its tokenizer."""

import shlex
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, get_type_hints

import torch
from torch import Tensor

from xsagpt import CODE_VARIABLE, CURRENT
from xsagpt.model import GPT, GPTConfig
from xsagpt.net.initial import unsaved
from xsagpt.runs import checkpoint, identity
from xsagpt.runs.record import read_config
from xsagpt.runs.upgrade import upgraded
from xsagpt.settings.arguments import convert
from xsagpt.settings.plugins import network_for, plugin_of
from xsagpt.source import paths
from xsagpt.system.console import UserError, notice, waiting
from xsagpt.system.files import read_json
from xsagpt.tokens import tokenizer_files
from xsagpt.tokens.tokenizer import Tokenizer
from xsagpt.weights import gpt2, llama
from xsagpt.weights.nanogpt import read_nanogpt
from xsagpt.weights.saved import Folder

EXPORT_FORMAT = 2
FAMILIES = dict.fromkeys(llama.FAMILIES, llama) | {"gpt2": gpt2}  # by model_type


class SavedModel:
    """Trained weights, not yet loaded: a run or one of its checkpoints, an export, a GPT-2 name,
    nanoGPT's ckpt.pt, or a model of GPT-2's or Llama's family in a folder or on the hub."""

    config: GPTConfig
    tokenizer: str  # its name
    weights: Callable[[], dict[str, Tensor]]

    def __init__(self, name: str | Path, plugged_in: bool = False) -> None:
        """With `plugged_in`, it must be a plug-in's network. Otherwise it must be a GPT."""
        self.name, path = str(name), Path(name).expanduser()
        self.checkpoint: Path | None = None
        self.step: int | None = None
        self.record: dict[str, Any] = {}  # config.json, if these are the weights of a run
        self.folder, self.code = path, identity.Finding("current")
        self.made_by: dict[str, Any] = {}  # what holds its "code", until that has been checked
        self.older_export = False  # of 0.3.0 or before, which drew an idea's random tensors anew
        self.conditions: dict[str, Any] = {}  # of a measurement: its dtype, the tokens it read
        self.sampling: dict[str, Any] = {}  # from its generation_config.json
        stored = read_json(path / "config.json")
        if (short := self.name.removeprefix("openai-community/")) in gpt2.GPT2:
            if short == self.name and path.exists():
                raise UserError(f"{name} is ambiguous. Give openai-community/{name} or ./{name}")
            self.config, self.tokenizer = GPTConfig(**gpt2.settings_from(gpt2.GPT2[short])), "gpt2"
            self.weights = lambda: gpt2.download(short)
        elif stored.get("model_type") == "xsagpt":
            self.open_export(stored)
        elif "model_type" in stored or "architectures" in stored:
            self.open_pretrained(Folder(self.name))
        elif not path.exists() and tokenizer_files.is_hub_name(self.name):
            self.open_pretrained(Folder(self.name, on_hub=True))
        elif folder := checkpoint.newest_whole(path, "model"):
            self.open_checkpoint(folder)
        elif (file := path / "ckpt.pt" if path.is_dir() else path).is_file():
            self.config, self.tokenizer, weights = read_nanogpt(file)
            self.weights = lambda: weights
        else:
            Folder(self.name).settings("config.json")  # which says so, if that is damaged
            raise UserError(
                f"{name} {'holds no model' if path.is_dir() else 'does not exist'}. Give a run's "
                f"folder, an export, nanoGPT's ckpt.pt, the folder or owner/name of a "
                f"model of GPT-2's or Llama's family, or one of {', '.join(gpt2.GPT2)}."
            )
        if plugged_in != bool(plugin := plugin_of(self.config)):
            kind = plugin.network.__name__.lower() if plugin else "language model"
            raise UserError(f"{name} is a {kind}, which this command does not take")

    def open_pretrained(self, files: Folder) -> None:
        stored = files.settings("config.json")
        try:
            if not (family := FAMILIES.get(kind := str(stored.get("model_type")))):
                raise ValueError(f"model_type={kind} is not one of {', '.join(FAMILIES)}")
            self.config = GPTConfig(**family.settings_from(stored))
        except (TypeError, ValueError, ZeroDivisionError) as error:
            raise UserError(f"the config.json of {self.name} cannot be used: {error}") from None
        self.tokenizer, self.sampling = files.tokenizer(self.config.vocab_size), files.sampling()
        self.weights = lambda: family.weights_from(files.weights())

    def open_export(self, export: dict[str, Any]) -> None:
        files, kinds = Folder(self.name), get_type_hints(GPTConfig)
        try:  # its config.json may have been edited by hand
            if export["format"] not in (1, EXPORT_FORMAT):
                raise UserError(f"{self.name} has format={export['format']!r}. Upgrade xsagpt.")
            for key in kinds.keys() & export["model"].keys():
                export["model"][key] = convert(key, export["model"][key], kinds[key])
            self.describe(export["model"], upgraded(export, self.folder))
            self.tokenizer = files.exported_tokenizer(export["tokenizer"])
        except (KeyError, ValueError, TypeError, AttributeError) as error:
            raise UserError(f"the config.json of {self.name} cannot be used: {error!r}") from None
        self.older_export = export["format"] == 1
        self.sampling, self.weights = files.sampling(), files.weights

    def open_checkpoint(self, folder: Path) -> None:
        manifest = checkpoint.read_manifest(folder)
        self.checkpoint, self.step = folder, manifest["progress"]["step"]
        if folder == self.folder:
            run = folder.resolve().parent.parent
            if folder.resolve().parent.name == "checkpoints" or (run / "config.json").exists():
                self.folder = run
        if "settings" in read_json(self.folder / "config.json"):
            self.record = read_config(self.folder) or {}
        for change in reversed(self.record.get("changes", ())):  # back to the code of this step
            if "code" in change and self.step <= change["iter"]:
                self.record["code"] = change["code"]
        self.describe(manifest["model"], self.record or (manifest if manifest.get("code") else {}))
        self.tokenizer, self.weights = manifest["tokenizer"], lambda: self.build().state_dict()
        tokenizer_files.recall(self.tokenizer, folder, self.folder)
        if self.step:
            self.tokenizer = tokenizer_files.also_stopping_between_documents(self.tokenizer)

    def describe(self, network: dict[str, Any], made_by: dict[str, Any]) -> None:
        """`made_by` is empty for a checkpoint of 0.3.0 or before that has lost its config.json."""
        self.made_by, unchecked = made_by, "has no config.json, so its code cannot be checked"
        if made_by:
            self.code = identity.examine(made_by, self.folder)
        elif ideas := paths.origins(network):
            self.code = identity.Finding("stale", f"it needs {min(ideas)}, but {unchecked}")
        else:
            notice(f"{self.name} {unchecked}")
        if self.code.state == "unknown":
            self.check_code()
        try:
            self.config = identity.stored_config(network, self.folder)
            if not made_by and (gone := network.keys() - vars(self.config).keys()):
                raise ValueError(f"{min(gone)} is no longer a setting")
        except (TypeError, ValueError) as error:
            raise UserError(f"{self.name} needs the model.py that made it ({error})") from None

    def check_code(self) -> None:
        """Refuse weights that today's code would turn into another network. Speaks only once."""
        if self.checkpoint and not self.record:  # alone, so no copy of its code lies beside it
            if not (self.code.usable or identity.reusing()):
                raise UserError(
                    f"{self.name} is not known to fit today's code: {self.code.reason}. Give its "
                    f"run's folder, or use today's code with {CODE_VARIABLE}={CURRENT}."
                )
        elif self.made_by:
            identity.require_current(self.made_by, self.folder, self.name)
        self.made_by = {}

    @cached_property
    def codec(self) -> Tokenizer:
        return Tokenizer(self.tokenizer, self.cache_dir)

    @property
    def cache_dir(self) -> str | None:
        """A run's own, unless it comes from a machine with other folders."""
        own = self.record and self.record["settings"]["cache_dir"]
        return own if own and Path(own).expanduser().parent.is_dir() else None

    def tell_step(self) -> None:
        """For a run's folder that kept a better checkpoint than the last, which is loaded."""
        if self.checkpoint and self.checkpoint != Path(self.name).expanduser():
            step = checkpoint.read_manifest(self.checkpoint)["progress"]["best_step"]
            for best in checkpoint.list_checkpoints(self.folder):
                if checkpoint.step_of(best) == step != self.step:
                    notice(
                        f"{self.name}: using its last checkpoint, step {self.step}. "
                        f"For the best, step {step}, give {shlex.quote(str(best))}"
                    )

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
        stored = self.weights()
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

    @waiting("loading the model")
    def build(self) -> GPT:
        model = network_for(self.config)(self.config, self.record.get("settings", {}).get("seed"))
        if not self.checkpoint:
            self.fill(model)
            return model
        # 0.3.0 did not save the tensors that an idea drew, but they follow from the run's seed.
        saved = checkpoint.read_manifest(self.checkpoint)["tensors"]
        lost = [name for name in model.drawn if f"model/{name}" not in saved]
        if lost and self.record.get("device") != "cpu":
            raise UserError(
                f"{self.name} lacks {lost[0]}, which only its own seed and device can draw again. "
                "Train the run one step further there, which saves it."
            )
        checkpoint.load(self.checkpoint, model)
        return model

    def load(self, device: str | torch.device = "cpu") -> GPT:
        self.check_code()
        return self.build().to(device).eval()
