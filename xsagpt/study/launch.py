"""Running cells: side by side in processes of their own, or one by one under torchrun."""

import gc
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from xsagpt.checks.check import Unsound, check_model, first_doubt
from xsagpt.checks.miniature import VOCABULARY
from xsagpt.configurator import Settings
from xsagpt.parallel.world import World, join_world
from xsagpt.runs.identity import remembered
from xsagpt.runs.outcome import note_failure
from xsagpt.study import snapshot
from xsagpt.study.cell import Cell
from xsagpt.study.status_line import StatusLine
from xsagpt.study.stop_file import StopFile
from xsagpt.study.worker import Worker
from xsagpt.system import device as devices
from xsagpt.system.console import Diverged, UserError, notice
from xsagpt.system.files import digest
from xsagpt.training import memory
from xsagpt.training.check_optimizer import check_optimizer
from xsagpt.training.stopping import caught_signals

Train = Callable[[Settings, World, Callable[[], bool]], int]  # the function of train.py


@dataclass
class Job:
    """What all the cells of one command share, those of its tuning included."""

    train: Train
    world: World  # the processes of torchrun, or this one alone
    at_a_time: int | None
    stop: StopFile
    environment: dict[str, str]  # of a cell's process, which imports the snapshot
    idle: list[tuple[str, Worker]] = field(default_factory=list)  # each with what it was made for
    slots: list[dict[str, str]] = field(default_factory=list)  # those of its last cells
    compiled: set[str] = field(default_factory=set)  # the kinds that it has started


@contextmanager
def wandb_group(name: str) -> Iterator[None]:
    """wandb reads this variable, and the user's own value wins."""
    is_ours = "WANDB_RUN_GROUP" not in os.environ
    os.environ.setdefault("WANDB_RUN_GROUP", name)
    try:
        yield
    finally:
        if is_ours:
            del os.environ["WANDB_RUN_GROUP"]


@contextmanager
def open_job(root: Path, s: Settings, train: Train, at_a_time: int | None) -> Iterator[Job]:
    """All the runs under `root` are one group in wandb."""
    group = wandb_group(root.resolve().name)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        with group, join_world(s) as world:
            yield Job(train, world, 1, StopFile(root), {})
    else:
        alone = World(torch.device("cpu"), torch.float32)
        with group, snapshot.taken() as environment:
            job = Job(train, alone, at_a_time, StopFile(root), environment)
            try:
                yield job
            finally:
                for _, worker in job.idle:
                    worker.close()


def make_way(cells: list[Cell]) -> None:
    """Stale cells are trained again, and their old results are kept."""
    for cell in cells:
        status, reason = cell.state()
        if status == "stale" and (place := cell.set_aside()):
            print(
                f"{cell.folder.name} is stale: {reason}. It is kept in {place.parent}", flush=True
            )
        elif status == "started" and "cut short" in reason:
            notice(f"{cell.folder.name}: {reason}")


def checked(s: Settings) -> tuple[str, str]:
    """Why the checks refuse this network, and why they cannot judge it. Both are empty if it
    passes."""
    config = s.model_config(VOCABULARY)

    def check() -> tuple[str, str]:
        try:
            findings = check_model(config)
            with devices.one_thread():
                check_optimizer(s)
        except Unsound as error:
            return str(error), ""
        for finding in findings:
            notice(finding)
        return "", first_doubt(findings)

    key = ["before training", repr(config), s.optimizer, s.decay_lr]
    return remembered(key, check) if s.model_check else ("", "")


def sound(cells: list[Cell]) -> list[Cell]:
    """Each cell checks its network too, but only when its turn comes, and into its own log."""
    said = set()
    for cell in cells:
        if reason := checked(cell.settings)[0]:
            note_failure(cell.folder, reason, diverged=False)
            if reason not in said:
                notice(f"{cell.folder.name} and its like are not trained: {reason}")
            said.add(reason)
    return [cell for cell in cells if not checked(cell.settings)[0]]


def train_cells(cells: list[Cell], job: Job) -> int:
    """Those that are not over. Returns the signal that stopped them, or 0."""
    job.world.on_first(lambda: make_way(cells))
    if job.world.size > 1:
        return one_by_one(cells, job)
    to_do = sound([cell for cell in cells if not cell.over()])
    return side_by_side(to_do, job) if to_do else 0


def pause() -> None:
    time.sleep(1)


def train_with_others(cells: list[Cell], job: Job) -> int:
    """For cells that several tasks of an array need. Each task takes those that no other has, and
    waits only for cells that a living task is training, so any order of tasks will do."""
    waiting = list(cells)

    def claim(held: ExitStack) -> int | None:
        for number, cell in enumerate(waiting):
            lock = cell.folder.parent / ".claims" / digest(cell.folder.name)
            with suppress(Timeout):
                held.enter_context(FileLock(lock, timeout=0))
                return number
        return None

    while waiting:
        with ExitStack() as held:
            number = job.world.on_first(partial(claim, held))
            if number is not None:
                if stopped := train_cells([waiting.pop(number)], job):
                    return stopped
            elif job.world.on_first(job.stop.seen):
                return signal.SIGUSR1
            else:
                pause()
    return 0


def slots(cells: list[Cell], jobs: int | None) -> list[dict[str, str]]:
    """The environment of each concurrent cell: a GPU each, or a share of the cores."""
    s, cores = cells[0].settings, torch.get_num_threads()
    device, gpus = devices.choose_device(s.device), list[str]()
    if device.type == "cuda" and ":" not in s.device:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else list(map(str, range(torch.cuda.device_count())))
    if jobs is None and device.type == "cpu":
        dtype = devices.choose_dtype(s.dtype, device)
        kinds = {
            (repr(c.settings.model_config(VOCABULARY)), c.settings.batch_size): c.settings
            for c in cells
        }
        largest = max(
            sum(memory.estimate(kind, "cpu", dtype, 1).values()) for kind in kinds.values()
        )
        jobs = min(cores, int(0.7 * devices.capacity(device) / largest))
    count = max(1, min(jobs or len(gpus), len(cells)))
    threads = {"OMP_NUM_THREADS": str(max(1, cores // count))}
    return [
        threads | ({"CUDA_VISIBLE_DEVICES": gpus[i % len(gpus)]} if gpus else {})
        for i in range(count)
    ]


def kind_of(cell: Cell, slot: dict[str, str]) -> str:
    """Cells of one kind can share a worker: it has their code loaded, and their graphs compiled."""
    s = cell.settings
    machine = s.device, s.dtype, s.deterministic, s.activation_checkpointing
    return repr((s.model_config(), s.batch_size, machine, slot))


def slots_in(job: Job, cells: list[Cell]) -> list[dict[str, str]]:
    """A few last cells keep the slots that they had. With more threads they would compile anew."""
    known = all(any(kind_of(cell, slot) in job.compiled for slot in job.slots) for cell in cells)
    if len(cells) > len(job.slots) or not known:
        job.slots = slots(cells, job.at_a_time)
    return list(job.slots)


def next_cell(waiting: list[Cell], slot: dict[str, str], busy: list[Cell], job: Job) -> Cell:
    """One that an idle worker suits, else one that no busy worker would come to, else the first."""
    ready, coming = dict(job.idle), {kind_of(cell, slot) for cell in busy}

    def cost(number: int) -> int:
        kind = kind_of(waiting[number], slot)
        return 0 if kind in ready else 2 if kind in coming else 1

    return waiting.pop(min(range(len(waiting)), key=cost))


def start(cell: Cell, slot: dict[str, str], room: int, job: Job) -> Worker:
    """`room` is how many workers may stay idle beside it."""
    cell.folder.mkdir(parents=True, exist_ok=True)
    (cell.folder / "failure.json").unlink(missing_ok=True)
    kind, log = kind_of(cell, slot), cell.folder / "log.txt"
    job.compiled.add(kind)
    worker = next((w for own, w in job.idle if own == kind and w.process.poll() is None), None)
    job.idle = [(own, other) for own, other in job.idle if other is not worker]
    while len(job.idle) > room:
        job.idle.pop(0)[1].close()
    worker = worker or Worker(job.environment | slot, log)
    worker.train([f"--{name}={value}" for name, value in cell.given.items()], log)
    return worker


def conclude(cell: Cell, status: int, stopping: bool) -> str:
    if status == 0:
        return "finished"
    if stopping or status - 128 in caught_signals():
        return "interrupted"
    last = (cell.folder / "log.txt").read_text(errors="replace").strip().rpartition("\n")[2]
    message = last.removeprefix("error: ") if status > 0 else f"killed by signal {-status}"
    note_failure(cell.folder, message, status == Diverged.status)
    return f"{'diverged' if status == Diverged.status else 'failed'} ({message})"


def side_by_side(cells: list[Cell], job: Job) -> int:
    """Returns the signal that stopped the sweep, or 0. A signal makes every running cell save."""
    waiting, free, received = list(cells), slots_in(job, cells), 0
    running: dict[Worker, tuple[Cell, dict[str, str]]] = {}

    def forward(number: int, _: Any) -> None:
        nonlocal received
        received = number
        for worker in list(running):
            worker.process.send_signal(number)

    def fill() -> None:
        while waiting and free and not received:
            slot = free.pop()
            cell = next_cell(waiting, slot, [cell for cell, _ in running.values()], job)
            worker = start(cell, slot, len(free), job)
            running[worker] = cell, slot
            if received:  # while it was being started
                worker.process.send_signal(received)

    def collect() -> None:
        for worker in list(running):
            if (status := worker.status()) is not None:
                cell, slot = running.pop(worker)
                free.append(slot)
                if status:
                    worker.close()
                else:
                    job.idle.append((kind_of(cell, slot), worker))
                line.ended(cell, conclude(cell, status, bool(received)))

    handlers = {number: signal.signal(number, forward) for number in caught_signals()}
    print(f"{len(cells)} cell(s) to train, {len(free)} at a time; each has a log.txt", flush=True)
    with StatusLine(cells) as line:
        while running or (waiting and not received):
            if job.stop.seen() and not received:
                forward(signal.SIGUSR1, None)
            fill()
            time.sleep(0.1)
            collect()
            line.show([cell for cell, _ in running.values()])
    for number, handler in handlers.items():
        signal.signal(number, handler)
    return received


def one_by_one(cells: list[Cell], job: Job) -> int:
    """Under torchrun every cell gets all the processes. Returns as `side_by_side` does."""
    world = job.world
    for cell in cells:
        if world.on_first(cell.over):
            continue
        world.dtype = devices.choose_dtype(cell.settings.dtype, world.device)
        if world.rank == 0:
            print(cell.folder.name, flush=True)
            (cell.folder / "failure.json").unlink(missing_ok=True)
        try:
            if status := job.train(cell.settings, world, job.stop.seen):
                return status - 128
        except UserError as error:  # raised on every rank alike
            if world.rank == 0:
                print(f"{cell.folder.name}: {error}", flush=True)
                note_failure(cell.folder, str(error), isinstance(error, Diverged))
        torch.compiler.reset()
        gc.collect()
    return 0
