"""From the model to what a step calls: compiled, recomputed, and under DDP or FSDP."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from xsagpt import device as devices
from xsagpt.configurator import Settings
from xsagpt.kernels.choose import choose_backends
from xsagpt.model import GPT, Context, LayerCache
from xsagpt.training.parallel import World


def recomputing(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A block that keeps only its input, and runs again in the backward pass."""

    def run(x: Tensor, rope: Tensor | None, cache: LayerCache | None, context: Context) -> Tensor:
        before = dict(context.shared)  # the second run must not see what came after the first

        def once(x: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            own = Context(context.mask, dict(before))
            return forward(x, rope, cache, own), own.shared

        y, context.shared = checkpoint(once, x, use_reentrant=False)
        return y

    return run


def parallelise(model: GPT, s: Settings, world: World) -> nn.Module:
    """What a training step calls. Parameters keep their names on `model` in every layout."""
    compiled = s.compile and devices.can_compile(world.device)
    choose_backends(model, world.dtype, compiled)
    compile_static = partial(torch.compile, dynamic=False)
    if compiled:
        torch._dynamo.config.optimize_ddp = False  # blocks are already separate graphs
        # A stack's kinds of layer each need a graph. Past this limit the rest would run eagerly.
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
        model.head_loss.softmax_in_place = compile_static(model.head_loss.softmax_in_place)
        model.head_loss.summed_loss = compile_static(model.head_loss.summed_loss)
    for block in model.transformer.h:
        if compiled:  # blocks of one kind share a graph, so start-up does not grow with depth
            block.forward = compile_static(block.forward)
        if s.activation_checkpointing:
            block.forward = recomputing(block.forward)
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


def warm_up(net: nn.Module, s: Settings, world: World) -> None:
    """One pass that trains nothing. It keeps compiling out of the timings, and lets DDP settle its
    buckets, whose first layout would sum a resumed run's first gradients in another order."""
    if s.compile or world.size > 1:
        tokens = torch.zeros(s.batch_size, s.block_size + 1, dtype=torch.long, device=world.device)
        with world.autocast():
            loss = net(tokens[:, :-1], tokens[:, 1:])[1]
        loss.backward()
        net.zero_grad(set_to_none=not isinstance(net, DistributedDataParallel))  # as a step does
