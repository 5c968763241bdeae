"""Every setting, declared once and typed. Each is a config key and a flag.

The network's settings are the fields of `Architecture` in model.py. A plain field defines the
experiment: a run cannot change it, and a report names it where arms differ. The types `Recipe`,
`Indirect` and `Free` declare the exceptions.
"""

import re
from dataclasses import dataclass, fields, replace
from typing import Annotated, Literal, TypeVar, get_type_hints

from xsagpt.model import Architecture, GPTConfig
from xsagpt.system.console import SettingError
from xsagpt.tokens.tokenizer import end_of_text, identify
from xsagpt.tokens.tokenizer import vocab_size as size_of

T = TypeVar("T")
Recipe = Annotated[T, "recipe"]  # moves the curve; a run may change it halfway, and records that
Indirect = Annotated[T, "indirect"]  # runs are compared by its effect, such as the data read
Free = Annotated[T, "free"]  # moves no result, beyond rounding and dropout's draws
LONGEST_WARMUP = 2000  # by default. It is nanoGPT's.


@dataclass(kw_only=True)
class Settings(Architecture):
    """Names that nanoGPT also has keep its meanings."""

    # Data
    dataset: Indirect[str] = "stdlib"  # a path, a name on the hub, or one in data/README.md
    dataset_revision: Indirect[str | None] = None  # on the hub; None: main as the run begins
    text_column: Indirect[str | None] = None  # None: the one named text or content, or the only one
    document_separator: Indirect[str | None] = None  # splits text files; None: <|endoftext|>
    named_splits: Indirect[bool] = True  # files named val, dev or test are held out
    tokenizer: str | None = None  # gpt2 (None), gpt2-4k, python-1k, bytes, or a tokenizer.json
    val_fraction: float | None = None  # held out; None: 0.05%, raised to 2 MB but not past 10%
    shuffle_mb: float = 64.0  # text that is shuffled together
    cache_dir: Free[str | None] = None  # None: $XSAGPT_CACHE, else ~/.cache/xsagpt
    cache_gb: Free[float] = 10.0  # bound on cached tokens
    data_workers: Free[int] = 2  # tokenising processes per training process
    data_timeout: Free[float] = 600.0  # seconds of failed requests before a run saves and exits
    # Batch
    batch_size: Free[int] = 12  # sequences per micro-step and process
    larger_batch_size: Free[int | None] = None  # in its place, on GPUs where it fits and divides
    tokens_per_step: int | None = None  # the global batch; None: set by the accumulation steps
    gradient_accumulation_steps: Indirect[int | None] = None  # over all processes; None: 40
    seed: int = 1337  # of the initial weights, the order of the data, and dropout
    # Optimiser
    optimizer: Literal["adamw", "muon"] = "adamw"  # muon: the blocks' matrices; AdamW for the rest
    max_iters: Indirect[int] = 600_000  # optimiser steps
    learning_rate: Recipe[float] = 6e-4  # the peak
    embedding_lr_scale: Recipe[float] = 1.0  # the embeddings' rate over learning_rate
    head_lr_scale: Recipe[float] = 1.0  # an untied head's rate over learning_rate
    lr_width: Recipe[int | None] = None  # matrices' rates are scaled from this n_embd; None: off
    decay_lr: Recipe[bool] = True  # False: constant, with no warm-up
    warmup_iters: Recipe[int | None] = None  # linear; None: a tenth of lr_decay_iters, up to 2,000
    schedule: Recipe[Literal["cosine", "wsd"]] = "cosine"  # wsd: warm-up, stable, decay
    decay_fraction: Recipe[float] = 0.65  # wsd decays over this last share of lr_decay_iters
    lr_decay_iters: Recipe[int | None] = None  # where the decay ends; None: max_iters
    min_lr: Recipe[float | None] = None  # None: a tenth of the peak
    weight_decay: Recipe[float] = 0.1  # on matrices only
    beta1: Recipe[float] = 0.9  # AdamW's first moment
    beta2: Recipe[float] = 0.95  # AdamW's second moment
    muon_momentum: Recipe[float] = 0.95  # Muon's first moment
    grad_clip: Recipe[float] = 1.0  # largest gradient norm; 0: no clipping
    # Evaluation and logs
    eval_interval: Free[int] = 2000  # steps between evaluations
    eval_iters: Indirect[int] = 200  # micro-batches per evaluation, over all processes
    eval_tokens: Recipe[int | None] = None  # tokens per evaluation; None: set by eval_iters
    final_eval_tokens: Recipe[int | None] = None  # at the last step; None: eval_tokens
    val_datasets: Free[tuple[str, ...]] = ()  # other corpora, scored at the last step
    split_repeats: Free[bool] = False  # at the end, split the loss: copying, and new tokens
    eval_only: Free[bool] = False  # print the validation loss of out_dir's run, or of init_from
    log_interval: Free[int] = 10  # steps between printed lines; metrics.jsonl gets every step
    wandb_log: Free[bool] = False  # also log to Weights & Biases
    wandb_project: Free[str] = "xsagpt"  # its project
    wandb_run_name: Free[str | None] = None  # None: the name of out_dir
    # Checkpoints
    out_dir: Free[str] = "out"  # the run's folder
    init_from: Indirect[str] = "auto"  # auto, scratch, resume, or a model to start a new run from
    always_save_checkpoint: Free[bool] = True  # at each evaluation; False: only at a new best
    checkpoint_interval: Free[int] = 0  # also save every so many steps; 0: off
    checkpoint_minutes: Free[float] = 30.0  # also save after so many minutes; 0: off
    keep_checkpoints: Free[int] = 3  # the newest so many are kept
    milestone_interval: Free[int] = 0  # save every so many steps, and keep for good; 0: off
    stop_grace: Free[float] = 5.0  # seconds that a step may go on after a signal
    # Machine
    device: Free[str] = "auto"  # auto, cpu, mps, cuda or cuda:N
    dtype: Recipe[Literal["auto", "float32", "bfloat16", "float16"]] = "auto"  # of the matmuls
    compile: Free[bool] = True  # torch.compile each block
    backend: Free[Literal["auto", "nccl", "gloo"]] = "auto"  # auto: NCCL on CUDA, else gloo
    parallel: Free[Literal["ddp", "fsdp"]] = "ddp"  # fsdp shards weights, gradients and moments
    activation_checkpointing: Free[bool] = False  # recompute each block in the backward pass
    memory_check: Free[bool] = True  # refuse a run that clearly cannot fit
    model_check: Indirect[bool] = True  # refuse a network that leaks; False: train it unchecked
    deterministic: Free[bool] = False  # repeatable GPU runs, at some cost in speed
    collective_timeout: Free[float] = 180.0  # seconds of silence after which a rank is dead
    dry_run: Free[bool] = False  # print sizes and costs; no allocation, no network
    dry_run_devices: Free[int | None] = None  # processes to plan for; None: as launched

    @staticmethod
    def config_class() -> type[GPTConfig]:
        """Of what `model_config` gives."""
        return GPTConfig

    def check(self) -> None:
        super().check()
        positive = """batch_size tokens_per_step gradient_accumulation_steps eval_interval
            eval_iters eval_tokens log_interval keep_checkpoints shuffle_mb cache_gb data_workers
            data_timeout val_fraction collective_timeout dry_run_devices embedding_lr_scale
            head_lr_scale lr_width decay_fraction final_eval_tokens larger_batch_size"""
        not_negative = """seed max_iters learning_rate warmup_iters lr_decay_iters min_lr
            weight_decay beta1 beta2 grad_clip checkpoint_interval checkpoint_minutes
            milestone_interval stop_grace muon_momentum"""
        for field in fields(self):
            value = getattr(self, field.name)
            if isinstance(value, int | float) and value <= 0 and field.name in positive.split():
                raise ValueError(f"{field.name}={value} must be positive")
            if isinstance(value, int | float) and value < 0 and field.name in not_negative.split():
                raise ValueError(f"{field.name}={value} must not be negative")
            if value == "" and field.default != "":
                raise ValueError(f"{field.name} is empty")
        for name in ("beta1", "beta2", "muon_momentum", "val_fraction"):
            if (getattr(self, name) or 0) >= 1:
                raise ValueError(f"{name}={getattr(self, name)} must be below 1")
        if self.decay_fraction > 1:
            raise ValueError(f"decay_fraction={self.decay_fraction} must be at most 1")
        if self.tie_head and self.head_lr_scale != 1:
            raise ValueError(
                f"head_lr_scale={self.head_lr_scale} needs tie_head=False: a tied head has the "
                "embedding's rate. Give head_lr_scale=1."
            )
        if self.document_mask and (self.tokenizer or "").startswith("chars:"):
            raise ValueError("document_mask needs an end-of-text token, which characters lack")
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
        small = self.dataset == "stdlib" or self.dataset.startswith("skill:")
        return identify(self.tokenizer or ("bytes" if small else "gpt2"))

    def resolved(self) -> "Settings":
        """A copy in which the defaults that follow from other settings are filled in."""
        decay_end = self.max_iters if self.lr_decay_iters is None else self.lr_decay_iters
        warmup = min(LONGEST_WARMUP, decay_end // 10)
        return replace(
            self,
            head_dim=self.head_size,
            tokenizer=self.tokenizer_name,
            tokens_per_step=self.step_tokens,
            eval_tokens=self.eval_tokens or self.eval_iters * self.batch_size * self.block_size,
            lr_decay_iters=decay_end,
            warmup_iters=warmup if self.warmup_iters is None else self.warmup_iters,
            min_lr=self.learning_rate / 10 if self.min_lr is None else self.min_lr,
        )

    def model_config(self, vocab_size: int | None = None) -> GPTConfig:
        """By default, with the tokenizer's vocabulary."""
        kind = self.config_class()
        network = {f.name: getattr(self, f.name) for f in fields(kind) if hasattr(self, f.name)}
        if self.tokenizer_name.startswith("json:"):  # a tokenizer.json need not put it last
            network["end_of_text"] = end_of_text(self.tokenizer_name)
        return kind(**network, vocab_size=vocab_size or size_of(self.tokenizer_name))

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

    @classmethod
    def roles(cls) -> dict[str, str]:
        """Each setting's declared role: experiment, recipe, indirect or free."""
        kinds = get_type_hints(cls, include_extras=True)
        declared = {f.name: getattr(kinds[f.name], "__metadata__", ()) for f in fields(cls)}
        found = {name: marks[0] if marks else "experiment" for name, marks in declared.items()}
        return found | {"dropout": "recipe"}  # declared in model.py, which needs only torch

    @classmethod
    def with_role(cls, *wanted: str) -> list[str]:
        return [name for name, role in cls.roles().items() if role in wanted]
