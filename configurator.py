"""Every setting, declared once and typed. Defaults < config files < flags.

The network's settings are the fields of `Architecture` in model.py.
"""

import ast
import difflib
import inspect
import math
import re
import sys
import types
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from xsagpt.model import ATTENTION, Architecture, GPTConfig

PRESETS = Path(__file__).parent / "config"


class SettingError(ValueError):
    """A setting that cannot be used. The message names it."""


@dataclass(kw_only=True)
class Settings(Architecture):
    """Names that nanoGPT also has keep its meanings."""

    # Data
    dataset: str = "stdlib"  # stdlib, fineweb100b, fineweb10b, owner/name[:config], or a path
    dataset_revision: str | None = None  # of a hub data set; None: main as the run begins
    text_column: str | None = None  # None: found where there is one clear choice
    tokenizer: str | None = None  # gpt2, gpt2-4k or bytes; None: gpt2, but bytes for stdlib
    val_fraction: float | None = None  # held out; None: 0.05%, raised to 2 MB but not past 10%
    shuffle_mb: float = 64.0  # text that is shuffled together
    cache_dir: str | None = None  # None: $XSAGPT_CACHE, else ~/.cache/xsagpt
    cache_gb: float = 10.0  # bound on cached tokens
    data_workers: int = 2  # tokenising processes per training process
    data_timeout: float = 600.0  # seconds of failed requests before the run saves and exits
    # Batch
    batch_size: int = 12  # sequences per micro-step and process
    tokens_per_step: int | None = None  # the global batch; None: from the next setting
    gradient_accumulation_steps: int | None = None  # counted over all processes; None: 40
    seed: int = 1337  # of the initial weights, the order of the data, and dropout
    # Optimiser
    optimizer: Literal["adamw", "muon"] = "adamw"  # muon: the blocks' matrices; AdamW for the rest
    max_iters: int = 600_000  # optimiser steps
    learning_rate: float = 6e-4  # the peak
    decay_lr: bool = True  # False: constant, with no warm-up
    warmup_iters: int = 2000  # steps of linear warm-up
    lr_decay_iters: int | None = None  # where the cosine ends; None: max_iters
    min_lr: float | None = None  # None: a tenth of the peak
    weight_decay: float = 0.1  # on matrices only
    beta1: float = 0.9  # AdamW's first moment
    beta2: float = 0.95  # AdamW's second moment
    grad_clip: float = 1.0  # largest gradient norm; 0: no clipping
    # Evaluation and logs
    eval_interval: int = 2000  # steps between evaluations
    eval_iters: int = 200  # micro-batches per evaluation, over all processes
    eval_tokens: int | None = None  # the same, in a form that does not depend on batch_size
    eval_only: bool = False  # print the validation loss, write nothing
    log_interval: int = 10  # steps between printed lines; metrics.jsonl gets every step
    wandb_log: bool = False  # also log to Weights & Biases
    wandb_project: str = "xsagpt"  # its project
    wandb_run_name: str | None = None  # None: the name of out_dir
    # Checkpoints
    out_dir: str = "out"  # the run's folder
    init_from: str = "auto"  # auto, scratch, resume, or a model whose weights start a new run
    always_save_checkpoint: bool = True  # save at each evaluation; False: only at a new best
    checkpoint_interval: int = 0  # also save every so many steps; 0: off
    checkpoint_minutes: float = 30.0  # also save after so many minutes; 0: off
    keep_checkpoints: int = 3  # the newest so many are kept
    milestone_interval: int = 0  # save every so many steps and keep those for good; 0: off
    stop_grace: float = 5.0  # seconds that a step may go on after a signal
    # Machine
    device: str = "auto"  # auto, cpu, mps, cuda or cuda:N
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"  # of the matmuls
    compile: bool = True  # torch.compile each block
    backend: Literal["auto", "nccl", "gloo"] = "auto"  # auto: NCCL on CUDA, else gloo
    parallel: Literal["ddp", "fsdp"] = "ddp"  # fsdp shards weights, gradients and AdamW's state
    activation_checkpointing: bool = False  # recompute each block in the backward pass
    memory_check: bool = True  # refuse a run that clearly cannot fit
    dry_run: bool = False  # print sizes and costs; no allocation, no network
    dry_run_devices: int | None = None  # processes that a dry run plans for; None: as launched

    def check(self) -> None:
        super().check()
        positive = """batch_size tokens_per_step gradient_accumulation_steps eval_interval
            eval_iters eval_tokens log_interval keep_checkpoints shuffle_mb cache_gb data_workers
            data_timeout val_fraction dry_run_devices"""
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, int | float) and value <= 0 and field.name in positive.split():
                raise ValueError(f"{field.name}={value} must be positive")
            if value == "":
                raise ValueError(f"{field.name} is empty")
        for name in ("beta1", "beta2", "val_fraction"):
            if (getattr(self, name) or 0) >= 1:
                raise ValueError(f"{name}={getattr(self, name)} must be below 1")
        if not re.fullmatch(r"chars:.+", self.tokenizer_name):  # from nanoGPT's meta.pkl
            convert("tokenizer", self.tokenizer_name, Literal["gpt2", "gpt2-4k", "bytes"])
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", self.device):
            raise ValueError(f"device={self.device!r} is not auto, cpu, mps, cuda or cuda:N")
        if self.tokens_per_step and self.gradient_accumulation_steps:
            implied = self.gradient_accumulation_steps * self.batch_size * self.block_size
            if implied != self.tokens_per_step:
                raise ValueError(
                    f"tokens_per_step={self.tokens_per_step}, but gradient_accumulation_steps="
                    f"{self.gradient_accumulation_steps} makes {implied}; give one of them"
                )

    @property
    def step_tokens(self) -> int:
        micro_steps = self.gradient_accumulation_steps or 40
        return self.tokens_per_step or micro_steps * self.batch_size * self.block_size

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer or ("bytes" if self.dataset == "stdlib" else "gpt2")

    def resolved(self) -> "Settings":
        """A copy in which the defaults that follow from other settings are filled in."""
        return replace(
            self,
            head_dim=self.head_size,
            tokenizer=self.tokenizer_name,
            tokens_per_step=self.step_tokens,
            eval_tokens=self.eval_tokens or self.eval_iters * self.batch_size * self.block_size,
            lr_decay_iters=self.max_iters if self.lr_decay_iters is None else self.lr_decay_iters,
            min_lr=self.learning_rate / 10 if self.min_lr is None else self.min_lr,
        )

    def model_config(self, vocab_size: int) -> GPTConfig:
        network = {field.name: getattr(self, field.name) for field in fields(Architecture)}
        return GPTConfig(**network, vocab_size=vocab_size)

    def accumulation(self, processes: int) -> int:
        """Micro-steps per process and step. An uneven split is refused, never rounded."""
        tokens, unit = self.step_tokens, self.batch_size * self.block_size * processes
        if tokens % unit == 0:
            return tokens // unit
        near = sorted({max(1, tokens // unit) * unit, (tokens // unit + 1) * unit})
        fixes = [f"tokens_per_step={n}" for n in near]
        if self.gradient_accumulation_steps:
            micro = self.batch_size * self.block_size
            fixes = [f"gradient_accumulation_steps={n // micro}" for n in near]
        elif self.tokens_per_step and tokens % (self.block_size * processes) == 0:
            rows = tokens // (self.block_size * processes)
            sizes = [n for n in range(1, rows + 1) if rows % n == 0]
            fixes.insert(0, f"batch_size={min(sizes, key=lambda n: abs(n - self.batch_size))}")
        raise SettingError(
            f"tokens_per_step={tokens} is not a multiple of batch_size={self.batch_size} x "
            f"block_size={self.block_size} x {processes} process(es). "
            f"The nearest that work: {', '.join(fixes)}"
        )


S = TypeVar("S")
Layer = tuple[str, dict[str, Any]]  # (where they come from, assignments)
# Two ways to say one thing: the later file or flag replaces the other.
ALTERNATIVES = [{"tokens_per_step", "gradient_accumulation_steps"}, {"eval_tokens", "eval_iters"}]
BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def nearest(word: str, options: Collection[str]) -> str:
    close = difflib.get_close_matches(word.lower(), options, n=1, cutoff=0.3)
    return f" Did you mean {close[0]}?" if close else ""


def convert(name: str, value: Any, kind: Any) -> Any:
    """`value`, from a flag or a file, as the declared type `kind`."""
    if get_origin(kind) in (Union, types.UnionType):
        if value is None or value in ("None", "none"):
            return None
        kind = get_args(kind)[0]
    text = str(value).strip()
    if get_origin(kind) is dict:
        with suppress(ValueError, SyntaxError):
            if isinstance(
                value := value if isinstance(value, dict) else ast.literal_eval(text), dict
            ):
                return value
        raise SettingError(f'{name}={text} is not a dictionary, such as {{"seed": [1, 2, 3]}}')
    if get_origin(kind) is tuple:
        items = (
            value
            if isinstance(value, list | tuple | range | set)
            else re.findall(r"[^\s,()[\]'\"]+", text)
        )
        return tuple(convert(name, item, get_args(kind)[0]) for item in items)
    if name == "attn_mode" or get_origin(kind) is Literal:
        options = get_args(kind) or tuple(ATTENTION)
        if text in options:
            return text
        # Swapped letters are the commonest slip, and the one that difflib ranks worst.
        hint = nearest(text, [o for o in options if sorted(o) == sorted(text)] or options)
        raise SettingError(f"{name}={text} is not one of {', '.join(options)}.{hint}")
    if kind is str and isinstance(value, str | int | float | Path):
        return str(value)
    if kind is bool and text.lower() in BOOLEANS:
        return BOOLEANS[text.lower()]
    hint = ""
    if kind in (int, float):
        try:
            number = int(text) if kind is int and text.isdigit() else float(text)
        except ValueError:
            number = math.nan
        if math.isfinite(number):
            if kind is float or number == int(number):
                return kind(number)
            hint = f" The nearest are {math.floor(number)} and {math.ceil(number)}."
    wanted = {int: "a whole number", float: "a finite number", bool: "True or False", str: "text"}
    raise SettingError(f"{name}={value} is not {wanted[kind]}.{hint}")


def find_config(name: str, beside: Path = Path()) -> Path:
    """A file by its path, or a preset by its name."""
    preset = PRESETS / f"{name.removeprefix('config/').removesuffix('.py')}.py"
    for path in (beside / Path(name).expanduser(), preset):
        if path.is_file():
            return path
    hint = nearest(Path(name).stem, [path.stem for path in PRESETS.glob("*.py")])
    if "=" in name:
        hint = f" Did you mean --{name}?"
    raise SettingError(f"{name} is neither a config file nor a preset.{hint}")


def read_config(path: Path, parents: tuple[Path, ...] = ()) -> list[Layer]:
    """The assignments of a config file, after those of the files that it `extends`."""
    if path.resolve() in parents:
        raise SettingError(f"{path} extends itself")
    raw, names = path.read_bytes(), dict[str, Any]()
    try:
        source = raw.decode("utf-16") if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else raw
        exec(compile(source, str(path), "exec"), names)
    except Exception as error:
        raise SettingError(f"{path}: {type(error).__name__}: {error}") from None
    extends = names.pop("extends", ())
    bases = convert("extends", [extends] if isinstance(extends, str) else extends, tuple[str, ...])
    layers = [
        layer
        for base in bases
        for layer in read_config(find_config(base, path.parent), (*parents, path.resolve()))
    ]
    own = {
        k: v for k, v in names.items() if k[0] != "_" and not (callable(v) or inspect.ismodule(v))
    }
    return [*layers, (f"{path}: ", own)]


def split_arguments(argv: Sequence[str], kinds: dict[str, Any]) -> tuple[list[str], dict[str, str]]:
    """Positional words, and flags given as --key=value, --key value or a bare --switch."""
    words, flags, rest = [], {}, list(argv)
    while rest:
        word = rest.pop(0)
        if not word.startswith("--"):
            words.append(word)
            continue
        key, equals, value = word[2:].partition("=")
        key = key.replace("-", "_")
        if not equals and key in kinds:
            if kinds[key] is bool and not (rest and rest[0].lower() in BOOLEANS):
                value = "true"
            elif rest and not rest[0].startswith("--"):
                value = rest.pop(0)
            else:
                raise SettingError(f"{word} needs a value")
        flags[key] = value
    return words, flags


def show_help(cls: type, argv: Sequence[str], usage: str | None) -> None:
    if {"-h", "--help"} & set(argv):
        print(f"{usage}\nSettings, with their defaults:")
        for name, default, comment in describe(cls):
            print(f"  {f'--{name}={default}':<38} {comment}")
        sys.exit(0)


def merge(layers: list[Layer], kinds: dict[str, Any]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for origin, layer in layers:
        for names in ALTERNATIVES:
            if names & layer.keys():
                given = {key: value for key, value in given.items() if key not in names}
        for key, value in layer.items():
            if key not in kinds:
                raise SettingError(f"{origin}{key} is not a setting.{nearest(key, kinds)}")
            try:
                given[key] = convert(key, value, kinds[key])
            except SettingError as error:
                raise SettingError(f"{origin}{error}") from None
    return given


def read_layers(cls: type, argv: Sequence[str], usage: str | None) -> list[Layer]:
    """The config files in order, and last the flags."""
    show_help(cls, argv, usage)
    files, flags = split_arguments(argv, get_type_hints(cls))
    return [*(layer for name in files for layer in read_config(find_config(name))), ("", flags)]


def read_arguments(cls: type, argv: Sequence[str], usage: str | None) -> dict[str, Any]:
    """The settings of `cls` that config files and flags give, converted."""
    return merge(read_layers(cls, argv, usage), get_type_hints(cls))


def read_model_arguments(
    cls: type[S], argv: Sequence[str], usage: str | None
) -> tuple[list[str], S]:
    """For the commands that take one or more models, then flags."""
    show_help(cls, argv, usage)
    kinds = get_type_hints(cls)
    models, flags = split_arguments(argv, kinds)
    settings = build(cls, merge([("", flags)], kinds))
    if not models:
        raise SettingError("name a model first, such as a run's folder. See --help.")
    return models, settings


def build(cls: type[S], given: dict[str, Any]) -> S:
    """Checked settings. No number that any command takes can be negative."""
    settings = cls(**given)
    try:
        for name, value in given.items():
            if isinstance(value, int | float) and value < 0:
                raise ValueError(f"{name}={value} must not be negative")
        getattr(settings, "check", bool)()
    except ValueError as error:
        raise SettingError(str(error)) from None
    return settings


def describe(cls: type) -> list[tuple[str, Any, str]]:
    """(name, default, comment) of each setting, read from its declaration."""
    source = "".join(inspect.getsource(base) for base in reversed(cls.__mro__[:-1]))
    comments = dict(re.findall(r"^    (\w+): .*?  # (.*)$", source, re.MULTILINE))
    return [(name, default, comments.get(name, "")) for name, default in vars(cls()).items()]
