"""What every command in eval/ does: read its flags, open its models, and measure each in turn."""

import importlib.util
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

import torch

from xsagpt.checks import fingerprint
from xsagpt.model import GPT
from xsagpt.settings.arguments import read_model_arguments
from xsagpt.study import scores
from xsagpt.study.arms import open_sweep
from xsagpt.system import device as devices
from xsagpt.system.console import UserError, notice, table
from xsagpt.system.files import save_json
from xsagpt.system.overwriting import check_outputs
from xsagpt.weights.load import SavedModel

S = TypeVar("S")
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
    source.config, source.conditions["block_size"] = longer, block_size


class Runner(Generic[S]):
    """Everything that can be checked is checked here, before a model is loaded."""

    def __init__(
        self,
        options: type[S],
        argv: Sequence[str],
        usage: str | None,
        sweeps: bool = False,
        translators: bool = False,
    ) -> None:
        names, self.s = read_model_arguments(options, argv, usage)
        self.flags, names = vars(self.s), [name for name in names if name]
        check_outputs(names, self.s)
        self.device = devices.choose_device(self.flags["device"])
        names, self.arms = open_sweep(names) if sweeps else (names, {})
        # A model's label is its path without the folders that all share.
        paths = [Path(name).parts for name in names]
        shared = len(os.path.commonprefix([path[:-1] for path in paths]))
        self.sources = {
            "/".join(path[shared:]) or ".": SavedModel(name, translators)
            for path, name in zip(paths, names, strict=True)
        }
        for source in self.sources.values():
            source.check_code()
            source.tell_step()
            if (self.flags.get("block_size") or 0) > source.config.block_size:
                lengthen(source, self.flags["block_size"])

    def length(self, wanted: int | None) -> int:
        """Tokens that every model can read at once: `wanted`, or as many as can be."""
        label, source = min(self.sources.items(), key=lambda item: item[1].config.block_size)
        if (wanted or 0) > (most := source.config.block_size):
            raise UserError(
                f"a length of {wanted} is beyond the block_size={most} of {label}. To measure "
                f"there all the same, give --block_size={wanted}. To extend a run, train on from "
                "it with init_from and a longer block_size."
            )
        return wanted or most

    def each(
        self,
        measure: Callable[[GPT, SavedModel], T],
        as_json: Callable[[dict[str, T]], Any] | None = dict,
    ) -> dict[str, T]:
        """The results by label, which also go to --json. One model is in memory at a time."""
        dtype, results = self.flags["dtype"], {}
        devices.tune(self.device)
        torch.set_float32_matmul_precision("highest")
        for label, source in self.sources.items():
            source.conditions["dtype"] = dtype
            with torch.no_grad(), devices.autocast(self.device, getattr(torch, dtype)):
                results[label] = measure(source.load(self.device), source)
        if as_json:
            save_json(self.flags["json"], as_json(results))
        return results


def print_rows(rows: list[dict[str, Any]]) -> None:
    """As a table, without the columns that are empty throughout, such as one model's gains."""
    names = dict.fromkeys(name for row in rows for name in row)
    shown = [name for name in names if any(row.get(name, "") != "" for row in rows)]
    print(table(shown, [[row.get(name, "") for name in shown] for row in rows]))


def require(module: str, extra: str, otherwise: str = "") -> None:
    if not importlib.util.find_spec(module):
        raise UserError(f"this needs {module}: pip install 'xsagpt[{extra}]'. {otherwise}".strip())


def keep_with_run(source: SavedModel, name: str, result: Any) -> None:
    """Where eval/report.py finds it, unless it was measured with code that is not the run's."""
    if source.checkpoint and source.record and source.code.usable:
        try:
            scores.keep(source.folder, name, source.step, result, source.conditions)
        except OSError as error:
            notice(f"the result is not kept with the run: {error}")
