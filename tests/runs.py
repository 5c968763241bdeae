"""Tiny training runs, in this process or in others, and what they leave behind."""

import json
import multiprocessing
import os
import random
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path

import numpy as np
import psutil
from safetensors.torch import load_file

from xsagpt import train as trainer
from xsagpt.configurator import Settings
from xsagpt.corpus.index import open_index, pin_revision
from xsagpt.corpus.loader import Position, batches
from xsagpt.corpus.shards import Corpus
from xsagpt.runs.checkpoint import list_checkpoints, step_of
from xsagpt.system import cli

ROOT = Path(__file__).parent.parent
# Importing torch takes seconds. One process does it, and is then copied for each that a test needs.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.runs", "pytest", "torch._dynamo", "torch.distributed.fsdp"])
TINY = {
    "dataset": "corpus.jsonl",
    "tokenizer": "bytes",
    "shuffle_mb": 0.01,
    "n_layer": 2,
    "n_head": 2,
    "n_embd": 16,
    "block_size": 16,
    "batch_size": 2,
    "tokens_per_step": 128,
    "max_iters": 6,
    "lr_decay_iters": 20,
    "warmup_iters": 2,
    "learning_rate": 0.01,
    "eval_interval": 1000,
    "eval_tokens": 80,
    "data_workers": 1,
    "compile": False,
    "memory_check": False,
    "device": "cpu",
    "dtype": "float32",
}


def documents(count, seed=0):
    rng = random.Random(seed)
    words = ["the", "a", "cat", "dog", "sat", "ran", "on", "under", "mat", "café", "hill", "雪"]
    return [
        f"No. {i}:\n" + " ".join(rng.choices(words, k=rng.randint(5, 60))) for i in range(count)
    ]


def write_jsonl(path, texts, column="text"):
    Path(path).write_text("".join(json.dumps({column: text}) + "\n" for text in texts))


def flags(**settings):
    return [f"--{name}={value}" for name, value in (TINY | settings).items()]


def train(out_dir="out", **settings):
    assert trainer.main(flags(out_dir=out_dir, **settings)) == 0
    return Path(out_dir)


def rows(run, key="loss"):
    lines = (Path(run) / "metrics.jsonl").read_text().split("\n")[:-1]
    return [row for row in map(json.loads, lines) if key in row]


def column(run, key):
    return [row[key] for row in rows(run, key)]


def saved_steps(run):
    return [step_of(folder) for folder in list_checkpoints(Path(run))]


def assert_same_run(a, b):
    """Bit for bit: batches, losses, weights and optimiser state."""
    for key in ("batch_hash", "loss", "grad_norm", "lr"):
        assert column(a, key) == column(b, key)
    assert [row["iter"] for row in rows(a)] == list(range(1, len(rows(a)) + 1))
    ours, theirs = (
        {
            k: v
            for f in list_checkpoints(Path(run))[-1].glob("*.safetensors")
            for k, v in load_file(f).items()
        }
        for run in (a, b)
    )
    assert ours.keys() == theirs.keys()
    assert all(tensor.equal(theirs[name]) for name, tensor in ours.items())


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


@contextmanager
def corpus(**settings):
    s = Settings(**TINY | settings)
    with closing(Corpus(open_index(s, pin_revision(s)), s)) as opened:
        yield opened


def stream(count=5, start=(0, 0), **settings):
    with corpus(**settings) as opened, closing(batches(opened, Position(*start))) as source:
        return list(islice(source, count))


def all_tokens(dataset, **settings):
    """In the order of the files."""
    with corpus(dataset=str(dataset), **settings) as opened:
        spans = (opened.open_unit(unit) for unit in range(len(opened.units)))
        return np.concatenate([span.read(0, span.length) for span in spans]).tolist()


def as_bytes(texts):
    return [token for text in texts for token in (256, *text.encode())]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def command(script, processes=1):
    torchrun = ["-m", "torch.distributed.run", f"--nproc_per_node={processes}"]
    torchrun += ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    return [sys.executable, *(torchrun if processes > 1 else []), str(ROOT / script)]


def execute(arguments, status=0, **options):
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=400, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(FileNotFoundError):
            if condition():
                return
        time.sleep(0.02)
    raise TimeoutError


def family(process):
    with suppress(psutil.NoSuchProcess):
        return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    return []


def signal_all(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def gone(processes):
    def alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return not any(map(alive, processes))


@contextmanager
def background(arguments, log="log.txt", **options):
    with open(log, "a") as file:
        process = subprocess.Popen(
            arguments, stdout=file, stderr=file, start_new_session=True, **options
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            signal_all(family(process), 9)
        process.wait()


def train_command(**settings):
    """What `python train.py` does, for `forked`."""
    cli.run(trainer.main, flags(**settings))


def in_child(action, environment):
    os.environ.clear()
    os.environ.update(environment)
    log = os.open("log.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    action()


@contextmanager
def forked(action, processes=1):
    """Runs `action` in each rank of a new job, which writes to log.txt. It must be picklable."""
    job = {"WORLD_SIZE": processes, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    children = []
    for rank in range(processes):
        place = {name: str(value) for name, value in (job | {"RANK": rank}).items()}
        children.append(FORKS.Process(target=in_child, args=(action, os.environ | place)))
        children[-1].start()
    try:
        yield children
    finally:
        for child in children:
            child.kill()
            child.join()


def run_forked(action, processes=1, status=0):
    """Like `execute`. Returns what the ranks printed."""
    Path("log.txt").write_text("")
    with forked(action, processes) as children:
        for child in children:
            child.join(400)
            assert child.exitcode == status, Path("log.txt").read_text()
    return Path("log.txt").read_text()
