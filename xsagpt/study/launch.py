"""Running cells: side by side in processes of their own, or one by one under torchrun."""

import gc
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from xsagpt import device as devices
from xsagpt.configurator import Settings
from xsagpt.console import Diverged, UserError
from xsagpt.runs.outcome import note_failure
from xsagpt.study import snapshot
from xsagpt.study.cell import Cell
from xsagpt.study.stop import StopRequest
from xsagpt.training import costs
from xsagpt.training.parallel import World, join_world
from xsagpt.training.stopping import caught_signals


def slots(cells: list[Cell], jobs: int | None) -> list[dict[str, str]]:
    """The environment of each concurrent cell: a GPU each, or a share of the cores."""
    s, cores = cells[0].settings, torch.get_num_threads()
    device, gpus = devices.choose_device(s.device), list[str]()
    if device.type == "cuda" and ":" not in s.device:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else list(map(str, range(torch.cuda.device_count())))
    if jobs is None and device.type == "cpu":
        dtype = devices.choose_dtype(s.dtype, device)
        arms = [cell for cell in cells if cell.labels["seed"] == cells[0].labels["seed"]]
        largest = max(sum(costs.memory(c.settings, "cpu", dtype, 1).values()) for c in arms)
        jobs = min(cores, int(0.7 * devices.capacity(device) / largest))
    count = max(1, min(jobs or len(gpus), len(cells)))
    threads = {"OMP_NUM_THREADS": str(max(1, cores // count))}
    return [
        threads | ({"CUDA_VISIBLE_DEVICES": gpus[i % len(gpus)]} if gpus else {})
        for i in range(count)
    ]


def start(cell: Cell, environment: dict[str, str]) -> "subprocess.Popen[bytes]":
    cell.folder.mkdir(parents=True, exist_ok=True)
    (cell.folder / "failure.json").unlink(missing_ok=True)
    env = environment | {"XSAGPT_SWEEP": str(os.getpid())}  # the cell stops if this process dies
    flags = [f"--{name}={value}" for name, value in cell.given.items()]
    with (cell.folder / "log.txt").open("ab") as log:
        command = [sys.executable, "-P", "-m", "xsagpt.train", *flags]
        return subprocess.Popen(command, env=env, stdout=log, stderr=log, stdin=subprocess.DEVNULL)


def conclude(cell: Cell, status: int, stopping: bool) -> str:
    if status == 0:
        return "finished"
    if stopping or status - 128 in caught_signals():
        return "interrupted"
    last = (cell.folder / "log.txt").read_text(errors="replace").strip().rpartition("\n")[2]
    message = last.removeprefix("error: ") if status > 0 else f"killed by signal {-status}"
    note_failure(cell.folder, message, status == Diverged.status)
    return f"{'diverged' if status == Diverged.status else 'failed'} ({message})"


def side_by_side(cells: list[Cell], jobs: int | None) -> int:
    """Returns the signal that stopped the sweep, or 0. A signal makes every running cell save."""
    began, stop = time.monotonic(), StopRequest(cells[0].folder.parent)
    waiting, free, received = list(cells), slots(cells, jobs), 0
    running: dict[subprocess.Popen[bytes], tuple[Cell, dict[str, str]]] = {}

    def forward(number: int, _: Any) -> None:
        nonlocal received
        received = number
        for process in list(running):
            process.send_signal(number)

    def fill(environment: dict[str, str]) -> None:
        while waiting and free and not received:
            cell, slot = waiting.pop(0), free.pop()
            process = start(cell, environment | slot)
            running[process] = cell, slot
            if received:  # while it was being started
                process.send_signal(received)

    def collect() -> None:
        for process in [process for process in running if process.poll() is not None]:
            cell, slot = running.pop(process)
            free.append(slot)
            done = len(cells) - len(waiting) - len(running)
            minutes = (time.monotonic() - began) / 60
            outcome = conclude(cell, process.returncode, bool(received))
            print(
                f"[{done}/{len(cells)}, {minutes:.1f} min] {cell.folder.name}: {outcome}",
                flush=True,
            )

    handlers = {number: signal.signal(number, forward) for number in caught_signals()}
    with snapshot.taken() as environment:
        print(
            f"{len(cells)} cell(s) to train, {len(free)} at a time; each has a log.txt", flush=True
        )
        while running or (waiting and not received):
            if stop.seen() and not received:
                forward(signal.SIGUSR1, None)
            fill(environment)
            time.sleep(0.2)
            collect()
    for number, handler in handlers.items():
        signal.signal(number, handler)
    return received


def one_by_one(
    cells: list[Cell], train: Callable[[Settings, World, Callable[[], bool]], int]
) -> int:
    """Under torchrun every cell gets all the processes. Returns as `side_by_side` does."""
    stop = StopRequest(cells[0].folder.parent)
    with join_world(cells[0].settings) as world:
        for cell in cells:
            if world.on_first(cell.over):
                continue
            world.dtype = devices.choose_dtype(cell.settings.dtype, world.device)
            if world.rank == 0:
                print(cell.folder.name, flush=True)
                (cell.folder / "failure.json").unlink(missing_ok=True)
            try:
                if status := train(cell.settings, world, stop.seen):
                    return status - 128
            except UserError as error:  # raised on every rank alike
                if world.rank == 0:
                    print(f"{cell.folder.name}: {error}", flush=True)
                    note_failure(cell.folder, str(error), isinstance(error, Diverged))
            torch.compiler.reset()
            gc.collect()
    return 0
