"""Every setting, declared once and typed. Each is a config key and a flag.

The network's settings are the fields of `Architecture` in model.py.
"""

import re
from dataclasses import dataclass, fields, replace
from typing import Literal

from xsagpt.arguments import convert
from xsagpt.console import SettingError
from xsagpt.model import Architecture, GPTConfig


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
