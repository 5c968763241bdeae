"""The processes of a run, and how they agree."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from xsagpt import device as devices
from xsagpt.configurator import Settings
from xsagpt.console import UserError

T = TypeVar("T")
TIMEOUT = timedelta(minutes=30)


@dataclass
class World:
    """This process, among the others of a run."""

    device: torch.device
    dtype: torch.dtype
    rank: int = 0
    size: int = 1
    control: Any = None  # a gloo group: agreeing on something never waits for a GPU

    def autocast(self) -> torch.autocast:
        return devices.autocast(self.device, self.dtype)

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


@contextmanager
def join_world(s: Settings) -> Iterator[World]:
    device = devices.choose_device(s.device)
    devices.tune(device)
    world = World(device, devices.choose_dtype(s.dtype, device))
    if s.backend == "nccl" and device.type != "cuda":
        raise UserError(f"backend=nccl needs CUDA, but the device is {device}. Use gloo or auto.")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        backend = "nccl" if device.type == "cuda" and s.backend != "gloo" else "gloo"
        dist.init_process_group(backend, timeout=TIMEOUT)
        world.rank, world.size = dist.get_rank(), dist.get_world_size()
        world.control = dist.new_group(backend="gloo", timeout=TIMEOUT)
    yield world
    if world.size > 1:  # not after an error, when the others may never get here
        world.gather(None)
        dist.destroy_process_group()


def whole(value: Tensor) -> Tensor:
    return value.full_tensor() if hasattr(value, "full_tensor") else value


def own(value: Tensor) -> Tensor:
    """This rank's shard, which may be empty."""
    return value.to_local() if hasattr(value, "to_local") else value
