"""Try everything that only a GPU runs, and put the output in one folder.

    make gpu-check                         # DATA=my_text/ and NANOGPT=a_checkout/ are optional
    make gpu-check DEVICE=cpu              # the same commands at a tiny size, as CI runs them

It needs cards of 80 GB, uses all that are visible, and downloads only GPT-2's vocabulary.
"""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import torch

from xsagpt.settings.arguments import build, read_arguments
from xsagpt.system import cli
from xsagpt.system.console import table
from xsagpt.system.device import choose_device

ROOT = Path(__file__).resolve().parent.parent
TINY = """--tokenizer=bytes --n_layer=2 --n_embd=32 --n_head=2 --head_dim=16 --block_size=32
    --batch_size=2 --tokens_per_step=128 --compile=False --dtype=float32"""


@dataclass(kw_only=True)
class Options:
    device: Literal["cuda", "cpu"] = "cuda"  # cpu: at a tiny size
    dataset: str = "stdlib"  # local text for the 1p4b run
    nanogpt: str | None = None  # a checkout of nanoGPT, to time among the peers
    out_dir: str = "out/gpu-check"  # logs and measurements


def commands(o: Options, out: Path, run_folder: str) -> dict[str, list[str]]:
    """The arguments of each Python process."""
    on_cpu = o.device == "cpu"
    size = [f"--device={o.device}", *(TINY.split() if on_cpu else [])]
    workers = 0 if on_cpu else min(12, os.cpu_count() or 1)  # the tests mostly compile

    bench = [str(ROOT / "bench.py"), "sa_124m", "--suite=modes,peers"]
    bench += ["--batch_size=8", "--tokens_per_step=65536"]  # so that all modes fit on the card
    bench += ["--rounds=1", "--modes=sa"] if on_cpu else ["--rounds=3"]
    bench += [f"--nanogpt={o.nanogpt}"] if o.nanogpt else []

    cards = 2 if on_cpu else torch.cuda.device_count()
    train = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={cards}"]
    train += [str(ROOT / "train.py"), "xsa_1p4b", f"--tokens_per_step={65_536 * cards}"]
    train += [f"--dataset={o.dataset}", "--max_iters=4", "--eval_tokens=16384", "--log_interval=1"]
    return {
        "tests": ["-m", "pytest", str(ROOT / "tests/kernels/test_cuda.py"), "-q", f"-n={workers}"],
        "bench": [*bench, f"--json={out / 'bench.json'}", *size],
        "1p4b": [*train, f"--out_dir={run_folder}", *size],
    }


def main(argv: Sequence[str]) -> int:
    o = build(Options, read_arguments(Options, argv, __doc__))
    choose_device(o.device)  # without a GPU its tests would all be skipped, and pass
    out = Path(o.out_dir).expanduser()
    out.mkdir(parents=True, exist_ok=True)
    rows = []
    with TemporaryDirectory(dir=out) as run_folder:  # its checkpoint takes 18 GB
        for name, arguments in commands(o, out, run_folder).items():
            command, path = [sys.executable, *arguments], out / f"{name}.log"
            print(f"{name}: writing {path}", flush=True)
            began = time.monotonic()
            with path.open("w") as log:
                print(shlex.join(command), file=log, flush=True)
                status = subprocess.call(command, stdout=log, stderr=subprocess.STDOUT)
            rows.append([name, "FAILED" if status else "passed", round(time.monotonic() - began)])
    summary = table([o.device, "result", "seconds"], rows)
    (out / "summary.txt").write_text(summary + "\n")
    print(summary)
    return int(any(result == "FAILED" for _, result, _ in rows))


if __name__ == "__main__":
    cli.run(main)
