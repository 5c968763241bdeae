"""Where a run's numbers go: metrics.jsonl, the terminal or log, and wandb on request."""

import json
import math
import mmap
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from tqdm import tqdm

from xsagpt.configurator import Settings
from xsagpt.system.console import bar, notice
from xsagpt.tasks.task import Row


def evaluation_lines(row: Row, step: int, exact: bool = False) -> list[str]:
    """What is printed of an evaluation. The validation loss comes last."""
    lines = []
    for name in [key.removeprefix("val_loss/") for key in row if key.startswith("val_loss/")]:
        bits = f", {row[f'val_bpb/{name}']:.4f} bits per byte" if f"val_bpb/{name}" in row else ""
        text = f"{row[f'val_tokens/{name}']:,} tokens of {name}"
        lines.append(f"loss {row[f'val_loss/{name}']:.4f} on {text}{bits}")
    if "val_bpb" in row:
        lines.append(f"{row['val_bpb']:.4f} bits per byte")
    if "val_accuracy" in row:
        lines.append(f"{row['val_accuracy']:.1%} of the answers are right")
    lines.append(f"val_loss {row['val_loss']:{'' if exact else '.4f'}}")
    return [f"step {step}: {line}" for line in lines]


def rewind(path: Path, step: int) -> Row | None:
    """Drop a torn line and the rows past `step`, and return the last row that stays.

    Reads from the end, so the length of the run costs nothing.
    """
    end, last = path.stat().st_size if path.exists() else 0, None
    if end:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            while end and last is None:
                start = text.rfind(b"\n", 0, end - 1) + 1
                with suppress(ValueError, KeyError, TypeError):
                    row = json.loads(text[start:end])
                    last = row if text[end - 1 : end] == b"\n" and row["iter"] <= step else None
                end = end if last else start
        os.truncate(path, end)
    return last


class Metrics:
    """Does nothing on any rank but 0."""

    def __init__(self, s: Settings, step: int, record: dict[str, Any], rank: int) -> None:
        self.s, self.active = s, rank == 0
        self.evaluation: Row | None = None  # of the step that the run goes on from
        self.wandb: Any = None
        if not self.active:
            return
        path = Path(s.out_dir) / "metrics.jsonl"
        last = rewind(path, step or -1)
        reached = last["iter"] if last else 0
        if reached < step:
            notice(f"{path} is cut short: steps {reached + 1} to {step} will stay missing from it")
        if last and last["iter"] == step and "val_loss" in last:
            self.evaluation = last
        if s.wandb_log:
            from xsagpt.training.wandb_log import WandbLog

            self.wandb = WandbLog(s, record)
        self.file = path.open("a", buffering=1)
        shape = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} in {elapsed}{postfix}"
        self.bar: tqdm[None] = bar(shape, total=s.max_iters, initial=step, leave=True)
        self.pace = 0.0  # seconds a step, smoothed
        self.pass_to_mention = 2

    def write(self, row: Row) -> None:
        if not self.active:
            return
        # JSON has no infinity, and a step that the loss scaler skips has an infinite norm.
        row = {
            k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()
        }
        print(json.dumps(row), file=self.file)
        step = row["iter"]
        if self.wandb:
            self.wandb.write(row)
        if "val_loss" in row:
            for line in evaluation_lines(row, step):
                self.say(line)
            return
        if (data_pass := row.get("epoch", 0) + 1) >= self.pass_to_mention:
            notice(f"the run repeats its data: this is pass {data_pass} over {self.s.dataset}")
            self.pass_to_mention = 2 * data_pass
        seconds = self.s.step_tokens / row["tokens_per_s"]
        self.pace = 0.9 * (self.pace or seconds) + 0.1 * seconds
        left = tqdm.format_interval(self.pace * (self.s.max_iters - step))
        status = (
            f"loss {row['loss']:.4f}, {self.s.step_tokens / self.pace:,.0f} tokens/s, {left} left"
        )
        self.bar.set_postfix_str(status, refresh=False)
        self.bar.update()
        if self.bar.disable and (step % self.s.log_interval == 0 or step == 1):
            self.say(f"step {step}/{self.s.max_iters}: {status}")

    def say(self, line: str) -> None:
        if self.active:
            with suppress(OSError):  # a closed terminal or pipe must not cost the last save
                tqdm.write(line)
                sys.stdout.flush()

    def sync(self) -> None:
        """Before a checkpoint, so that no saved step can lack its row."""
        if self.active:
            os.fsync(self.file.fileno())

    def close(self) -> None:
        if self.active:
            self.bar.close()
            self.file.close()
            if self.wandb:
                self.wandb.close()
