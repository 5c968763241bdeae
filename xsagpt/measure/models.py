"""The models that a measurement is given, and the text that it gives them."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import torch

from xsagpt import device as devices
from xsagpt.checks import fingerprint
from xsagpt.configurator import Settings
from xsagpt.console import UserError, notice
from xsagpt.corpus.index import open_index, pin_revision
from xsagpt.corpus.shards import Corpus
from xsagpt.files import check_writable, digest
from xsagpt.model import GPT
from xsagpt.study import scores
from xsagpt.weights.load import SavedModel

T = TypeVar("T")


@dataclass(kw_only=True)
class Options:
    device: str = "auto"  # auto, cpu, mps, cuda or cuda:N
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"  # of the matmuls
    block_size: int | None = None  # let a model read this far, past the length it was trained on
    json: str | None = None  # write every number to this file

    def check(self) -> None:
        for name, value in vars(self).items():
            values = value if isinstance(value, tuple) else [value]
            numbers = [v for v in values if type(v) is int and name not in ("seed", "num_fewshot")]
            if not values or min(numbers, default=1) < 1:
                raise ValueError(f"{name}={value} must be positive and not empty")
            if name == "seed" and value >= 2**63:
                raise ValueError(f"seed={value} must be below 2**63")


@dataclass(kw_only=True)
class TextOptions(Options):
    dataset: str | None = None  # as in training; None: that of the first run given
    length: int | None = None  # tokens a sequence; None: the shortest block_size among the models
    samples: int = 16  # sequences


def lengthen(source: SavedModel, block_size: int) -> None:
    """The same weights in a network that takes longer sequences."""
    trained, longer = source.config, replace(source.config, block_size=block_size)
    cannot = f"{source.name} cannot read past its block_size={trained.block_size}"
    if trained.pos_emb == "learned":
        raise UserError(f"{cannot}, since it has learned only so many positions")
    if how := fingerprint.difference(fingerprint.take(GPT, trained, ["disturbed"]), longer):
        raise UserError(f"{cannot}: with block_size={block_size}, {how}")
    notice(f"{source.name} was trained on {trained.block_size} tokens, and now reads {block_size}")
    source.config, source.conditions["block_size"] = longer, block_size


def open_sources(
    names: list[str], s: Options, *outputs: str, translators: bool = False
) -> dict[str, SavedModel]:
    """By a short label. Everything that can be checked is checked before a model is loaded."""
    devices.choose_device(s.device)
    check_writable(s.json, *outputs)
    paths = [Path(name).parts for name in names]
    shared = min(len(os.path.commonprefix(paths)), *(len(path) - 1 for path in paths))
    labels = ["/".join(path[max(0, shared) :]) or "." for path in paths]
    sources = {
        label: SavedModel(name, translators) for label, name in zip(labels, names, strict=True)
    }
    for source in sources.values():
        source.check_code()
        keeps_its_best = source.record and not source.record["settings"]["always_save_checkpoint"]
        if keeps_its_best and (step := source.which_step()):
            notice(step)
        if s.block_size and s.block_size > source.config.block_size:
            lengthen(source, s.block_size)
    return sources


def context(sources: dict[str, SavedModel], wanted: int | None) -> int:
    label, source = min(sources.items(), key=lambda item: item[1].config.block_size)
    if (wanted or 0) > source.config.block_size:
        raise UserError(
            f"a length of {wanted} is beyond the block_size={source.config.block_size} of {label}. "
            f"To measure there all the same, give --block_size={wanted}. To extend a run, train on "
            "from it with init_from and a longer block_size."
        )
    return wanted or source.config.block_size


def each(
    sources: dict[str, SavedModel], s: Options, measure: Callable[[GPT, SavedModel], T]
) -> dict[str, T]:
    """One model in memory at a time."""
    device, results = devices.choose_device(s.device), {}
    devices.tune(device)
    torch.set_float32_matmul_precision("highest")
    for label, source in sources.items():
        source.conditions["dtype"] = s.dtype
        with torch.no_grad(), devices.autocast(device, getattr(torch, s.dtype)):
            results[label] = measure(source.load(device), source)
    return results


def data_settings(sources: dict[str, SavedModel], dataset: str | None) -> dict[str, Any]:
    """A run's own data is opened as the run opened it, so that the same text is held out."""
    for record in (source.record for source in sources.values() if source.record):
        if dataset in (None, record["settings"]["dataset"]):
            names = ["dataset", "text_column", "document_separator", "named_splits"]
            names += ["val_fraction", "shuffle_mb"]
            given, data = {name: record["settings"][name] for name in names}, record["data"]
            return given | {
                "dataset_revision": data["revision"],
                "fingerprint": data["fingerprint"],
            }
    if dataset is None:
        raise UserError("name the text to measure on with --dataset, such as --dataset=fineweb10b")
    return {"dataset": dataset}


@contextmanager
def open_corpus(data: dict[str, Any], source: SavedModel, length: int) -> Iterator[Corpus]:
    given = {name: value for name, value in data.items() if name != "fingerprint"}
    s = Settings(**given, tokenizer=source.tokenizer, block_size=length)
    with closing(Corpus(open_index(s, pin_revision(s), data.get("fingerprint")), s)) as corpus:
        yield corpus


def held_out(data: dict[str, Any], source: SavedModel, length: int, samples: int) -> torch.Tensor:
    """(samples or fewer, length)"""
    with open_corpus(data, source, length) as corpus:
        rows = corpus.validation(samples * length)[:, :-1]
    if len(rows) < samples:
        notice(f"{data['dataset']} holds out only {len(rows)} sequences of {length} tokens")
    source.conditions["tokens"] = digest(rows.tolist())
    return torch.from_numpy(rows.astype(np.int64))


def keep_with_run(source: SavedModel, name: str, result: Any) -> None:
    """Where eval/report.py finds it, unless it was measured with code that is not the run's."""
    if source.checkpoint and source.record and source.code.usable:
        try:
            scores.keep(source.folder, name, source.step, result, source.conditions)
        except OSError as error:
            notice(f"the result is not kept with the run: {error}")
