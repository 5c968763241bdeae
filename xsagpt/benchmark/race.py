"""Timing contenders against each other: a process each, taking turns, compared round by round."""

import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch

from xsagpt.system import device as devices
from xsagpt.system.console import UserError, progress

Work = Callable[[], object]
Setup = Callable[[], Work]  # picklable; it runs in the contender's process
KERNEL = re.compile(
    r"aten::_scaled_dot_product_(\w+?)(?<!_backward)$|(Portable)$"
    r"|\w+::(blocked_attention|fused_gaussian|cpu_attention)$"
)
TURN_SECONDS = 1.0  # quicker work is repeated, so that a turn outlasts the timer's noise


@dataclass
class Result:
    seconds: list[float] = field(default_factory=list)  # one a round
    peak_bytes: int = 0  # of tensors on CUDA; of the whole process elsewhere
    work_bytes: int = 0  # the most that the work itself held in tensors
    kernel: str = ""  # the attention kernels that the profiler saw

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def over(self, other: "Result") -> list[float]:
        """Median, least and greatest ratio of times, each taken within one round."""
        ratios = [a / b for a, b in zip(self.seconds, other.seconds, strict=True)]
        return [statistics.median(ratios), min(ratios), max(ratios)]


def spread(ratio: list[float]) -> str:
    """A median and its range."""
    return "{:.3f} ({:.2f}-{:.2f})".format(*ratio)


def timed(work: Work, device: torch.device) -> float:
    devices.synchronize(device)
    start, count = time.perf_counter(), 0
    while not count or time.perf_counter() - start < TURN_SECONDS:
        work()
        devices.synchronize(device)
        count += 1
    return (time.perf_counter() - start) / count


def inspect(work: Work, device: torch.device) -> tuple[int, str]:
    """Run once under the profiler: (the most bytes of tensors held, the attention kernels)."""
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        work()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda e: e.start_ns())
    changes = [
        e.nbytes()
        for e in events
        if e.name() == "[memory]" and e.device_type().name.lower() == device.type
    ]
    kernels = {
        found[found.lastindex or 0].lower() for e in events if (found := KERNEL.match(e.name()))
    }
    return max(accumulate(changes, initial=0)), " + ".join(sorted(kernels)) or "unfused"


def serve(setup: Setup, device_name: str, pipe: Any) -> None:
    os.environ["KINETO_LOG_LEVEL"] = "6"
    try:
        device = devices.choose_device(device_name)
        devices.tune(device)  # peers get the same allocator and TF32
        work = setup()
        work()  # compiles
        work()  # and the optimiser's state now exists
        pipe.send(None)
        while pipe.recv() == "time":
            pipe.send(timed(work, device))
        pipe.send((devices.peak_memory(device), *inspect(work, device)))
    except (UserError, torch.OutOfMemoryError) as error:
        pipe.send(UserError(str(error)))
    except (EOFError, ConnectionError, KeyboardInterrupt):  # bench.py is gone
        pass


class Contender:
    def __init__(self, name: str, setup: Setup, device: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.name, (self.pipe, theirs) = name, context.Pipe()
        self.process = context.Process(target=serve, args=(setup, device, theirs))
        self.process.start()
        theirs.close()

    def ask(self, request: str | None = None) -> Any:
        try:
            if request:
                self.pipe.send(request)
            reply = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            raise UserError(
                f"{self.name} died with status {self.process.exitcode}. If memory ran out, "
                "lower batch_size or give --resident=False."
            ) from None
        if isinstance(reply, UserError):
            raise UserError(f"{self.name}: {reply}")
        return reply

    def close(self) -> None:
        self.pipe.close()  # which ends it, unless it is busy
        self.process.join(5)
        self.process.kill()
        self.process.join()


def race(setups: dict[str, Setup], rounds: int, device: str, resident: bool) -> dict[str, Result]:
    """Only one contender runs at a time. If not `resident`, each is started anew for its turn."""
    names, results = list(setups), {name: Result() for name in setups}
    bar = progress(range(len(names) * (rounds + 1)), "timing")
    with ExitStack() as stack, bar:

        def start(group: list[str]) -> dict[str, Contender]:
            bar.set_description_str(f"starting {', '.join(group)}")
            new = {n: stack.enter_context(closing(Contender(n, setups[n], device))) for n in group}
            for contender in new.values():
                contender.ask()
            return new

        running: dict[str, Contender] = {}
        at_once = max(2, (os.cpu_count() or 1) // 2)  # compiling is not timed, so it may overlap
        for i in range(0, len(names), at_once):
            running |= start(names[i : i + at_once]) if resident else {}
            bar.update(len(names[i : i + at_once]))
        for turn in range(rounds):
            shift = turn % len(names)  # nobody always runs first
            for name in names[shift:] + names[:shift]:
                contender, result = running.get(name) or start([name])[name], results[name]
                bar.set_description_str(f"timing {name}")
                result.seconds.append(contender.ask("time"))
                if turn == rounds - 1:
                    result.peak_bytes, result.work_bytes, result.kernel = contender.ask("finish")
                if turn == rounds - 1 or not resident:
                    contender.close()
                bar.update()
    return results
