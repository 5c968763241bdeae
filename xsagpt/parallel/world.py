"""The processes of a run, and how they agree."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from xsagpt.configurator import Settings
from xsagpt.parallel.loopback import LOOPBACK_REMEDY, avoid_loopback
from xsagpt.system import device as devices
from xsagpt.system.console import UserError

T = TypeVar("T")
PATIENCE = 1800.0  # seconds for what takes one rank long: reading data, compiling, saving


@dataclass
class World:
    """This process, among the others of a run."""

    device: torch.device
    dtype: torch.dtype
    rank: int = 0
    size: int = 1
    control: Any = None  # a gloo group: agreeing on something never waits for a GPU
    timeout: float = PATIENCE  # seconds, after which a silent rank counts as dead

    def autocast(self) -> torch.autocast:
        return devices.autocast(self.device, self.dtype)

    def send(self, tokens: np.ndarray) -> Tensor:
        """To the device, without waiting for it."""
        return devices.send(torch.from_numpy(tokens.astype(np.int64)), self.device)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.control)
        return values

    def together(self, action: Callable[[], T]) -> T:
        """Run on every rank. If one fails, all raise, and none is left waiting for it."""
        failure = None
        try:
            result = action()
        except (UserError, OSError) as error:
            failure = str(error)
        if failures := [message for message in self.gather(failure) if message]:
            raise UserError(failures[0])
        return result

    def on_first(self, action: Callable[[], T]) -> T:
        """Run on rank 0, and give every rank the result."""
        result: Any = self.together(action if self.rank == 0 else lambda: None)
        return self.gather(result)[0]

    def sum(self, value: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(value)
        return value

    def exchange(self, results: Tensor, flags: list[float]) -> np.ndarray:
        """One row for each rank: its `results`, which are on the device, and then its `flags`.
        It takes one collective and one wait for the device."""
        if self.size == 1:
            return np.array([results.tolist() + flags])
        table = torch.zeros(self.size, len(results) + len(flags), dtype=torch.float64)
        table[self.rank, len(results) :] = torch.tensor(flags, dtype=torch.float64)
        table = devices.send(table, self.device)
        table[self.rank, : len(results)] = results
        return np.array(self.sum(table).tolist())

    @contextmanager
    def waiting(self, seconds: float) -> Iterator[None]:
        """Inside, a collective fails once it has waited so long."""

        def set_timeout(seconds: float) -> None:
            self.timeout = seconds
            if self.size > 1:
                for group in (dist.group.WORLD, self.control):
                    group.set_timeout(timedelta(seconds=seconds))  # type: ignore[union-attr]

        before = self.timeout
        set_timeout(seconds)
        try:
            yield
        finally:
            set_timeout(before)

    def patiently(self) -> AbstractContextManager[None]:
        return self.waiting(max(self.timeout, PATIENCE))


def connect(world: World, s: Settings) -> None:
    avoid_loopback()
    world.timeout = max(s.collective_timeout, PATIENCE)
    timeout = timedelta(seconds=world.timeout)
    backend = "nccl" if world.device.type == "cuda" and s.backend != "gloo" else "gloo"
    try:
        dist.init_process_group(backend, timeout=timeout)
        world.control = dist.new_group(backend="gloo", timeout=timeout)
    except RuntimeError as error:
        raise UserError(f"the processes could not connect ({error}). {LOOPBACK_REMEDY}") from None
    world.rank, world.size = dist.get_rank(), dist.get_world_size()


@contextmanager
def join_world(s: Settings) -> Iterator[World]:
    device = devices.choose_device(s.device)
    if s.backend == "nccl" and device.type != "cuda":
        raise UserError(f"backend=nccl needs CUDA, but the device is {device}. Use gloo or auto.")
    with devices.deterministic(s.deterministic):
        devices.tune(device)
        world = World(device, devices.choose_dtype(s.dtype, device))
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            connect(world, s)
        try:
            yield world
        except RuntimeError as error:
            if "gloo/transport" not in str(error):  # gloo's errors have no class of their own
                raise
            raise UserError(
                f"another process has died, or has been silent for too long ({error}). If it was "
                "only slow, raise collective_timeout. The same command continues the run."
            ) from None
        finally:
            torch.set_flush_denormal(False)  # as it was before `tune`
    if world.size > 1:  # not after an error, when the others may never get here
        world.gather(None)
        dist.destroy_process_group()
