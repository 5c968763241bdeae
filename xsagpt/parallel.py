"""All that differs between one process, DDP and FSDP."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from xsagpt import device as devices
from xsagpt.configurator import Settings
from xsagpt.fused import fuse
from xsagpt.messages import UserError
from xsagpt.model import GPT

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


def parallelise(model: GPT, s: Settings, world: World) -> nn.Module:
    """What a training step calls. Parameters keep their names on `model` in every layout."""
    compiled = s.compile and devices.can_compile(world.device)
    if compiled and world.device.type == "cuda":
        fuse(model, world.dtype)
    if compiled:
        torch._dynamo.config.optimize_ddp = False  # blocks are already separate graphs
        model.softmax_in_place = torch.compile(model.softmax_in_place, dynamic=False)
    for block in model.transformer.h:
        if compiled:  # blocks of one kind share a graph, so start-up does not grow with depth
            block.forward = torch.compile(block.forward, dynamic=False)
        if s.activation_checkpointing:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    if world.size == 1:
        return model
    if s.parallel == "ddp":
        return DistributedDataParallel(model, gradient_as_bucket_view=True)
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(world.device.type, (world.size,))
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh)
    return model


def accumulating(net: nn.Module, last: bool) -> AbstractContextManager[Any]:
    """DDP reduces on the last micro-step. FSDP does on each, or it would hold whole gradients."""
    return net.no_sync() if isinstance(net, DistributedDataParallel) and not last else nullcontext()


@contextmanager
def evaluating(model: GPT) -> Iterator[None]:
    """Eager, so that no second set of graphs is compiled and any batch shape will do."""
    model.eval()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield
    model.train()
    if reshard := getattr(model, "reshard", None):  # FSDP's root waits for a backward pass
        reshard()


def whole(value: Tensor) -> Tensor:
    return value.full_tensor() if hasattr(value, "full_tensor") else value


def own(value: Tensor) -> Tensor:
    """This rank's shard, which may be empty."""
    return value.to_local() if hasattr(value, "to_local") else value


def warm_up(net: nn.Module, s: Settings, world: World) -> None:
    """One pass that trains nothing. It keeps compiling out of the timings, and lets DDP settle its
    buckets, whose first layout would sum a resumed run's first gradients in another order."""
    if s.compile or world.size > 1:
        tokens = torch.zeros(s.batch_size, s.block_size + 1, dtype=torch.long, device=world.device)
        with world.autocast():
            loss = net(tokens[:, :-1], tokens[:, 1:])[1]
        loss.backward()
        net.zero_grad()
