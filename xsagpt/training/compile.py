"""From the model to what a step calls: compiled, recomputed, and under DDP or FSDP."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

from xsagpt.configurator import Settings
from xsagpt.kernels.choose import choose_backends
from xsagpt.kernels.cpu_head import CPUHead
from xsagpt.model import GPT, GPTConfig
from xsagpt.net.inputs import Backend, Inputs
from xsagpt.net.loss import HEADS, Head
from xsagpt.parallel.unused import drop_unused_gradients, watch_use
from xsagpt.parallel.world import World
from xsagpt.system import device as devices
from xsagpt.system.console import UserError, waiting
from xsagpt.tasks.choose import task_of
from xsagpt.training.activations import depends_on_values

Buffers = dict[tuple[nn.Module, str], Tensor]


def ready_compiler(s: Settings, world: World) -> bool:
    """False if this run is not compiled."""
    if not (s.compile and task_of(s).fixed_shapes and devices.can_compile(world.device)):
        return False
    # Or code that turns autocast off would still get its gradients in 16 bits.
    torch._functorch.config.backward_pass_autocast = "off"
    torch._dynamo.config.optimize_ddp = False  # blocks are already separate graphs
    # A stack's kinds of layer each need a graph. Past this limit the rest would run eagerly.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    return True


@waiting("choosing the attention kernels")
def backends_for(config: GPTConfig, s: Settings, world: World) -> list[Backend] | None:
    """For the network's constructor. None leaves it its own."""
    if not task_of(s).fixed_shapes:
        return None
    return choose_backends(config, world.device, world.dtype, ready_compiler(s, world))


def parallelise(model: GPT, s: Settings, world: World) -> nn.Module:
    """What a training step calls. Parameters keep their names on `model` in every layout."""
    compiled = ready_compiler(s, world)
    # As in a mixture of experts: each batch has other shapes, and may leave some weights unused.
    varies = (compiled or world.size > 1) and depends_on_values(model.config)
    if compiled:
        head = CPUHead if world.device.type == "cpu" else Head
        HEADS[model] = head(partial(torch.compile, dynamic=False))
    if compiled and world.device.type == "cuda":  # where each of their small kernels costs a launch
        compile_between_blocks(model)
    for block in model.transformer.h:
        if compiled:  # blocks of one kind share a graph, so start-up does not grow with depth
            block.forward = torch.compile(block.forward, dynamic=None if varies else False)
        if s.activation_checkpointing:
            block.forward = partial(recomputed, block, block.forward)
    if world.size == 1:
        return model
    if s.parallel == "ddp":
        return DistributedDataParallel(
            model, gradient_as_bucket_view=True, find_unused_parameters=varies
        )
    net = shard(model, world)
    if varies:  # or ranks that used other weights would add up gradients that do not correspond
        if not hasattr(net, "set_reduce_scatter_unused_params"):
            raise UserError(
                "this network reads its tensors' values, so a batch may leave weights unused. "
                f"FSDP in torch {torch.__version__} cannot do that: upgrade, or use parallel=ddp."
            )
        net.set_reduce_scatter_unused_params(True)
        watch_use(model)
    return net


def compile_between_blocks(model: GPT) -> None:
    for method in ("embed", "bigram_vectors", "add_bigrams"):
        setattr(model, method, torch.compile(getattr(model, method), dynamic=False))
    last_norm = model.transformer.ln_f
    last_norm.forward = torch.compile(last_norm.forward, dynamic=False)


def recomputed(
    block: nn.Module, forward: Callable[..., Tensor], x: Tensor, inputs: Inputs
) -> Tensor:
    """The block keeps only its input, and runs again in the backward pass. That second run gets
    copies of `shared` and of the buffers as the first found them, and so changes neither."""
    shared = tree_map(lambda value: value, inputs.shared)  # copies the lists in it too
    buffers = {
        (module, name): buffer.clone()
        for module in block.modules()
        for name, buffer in module.named_buffers(recurse=False)
    }

    def once(x: Tensor) -> tuple[Tensor, dict[str, Any]]:
        own = inputs.for_layer(inputs.cache, inputs.backend)
        own.shared = tree_map(lambda value: value, shared)
        return forward(x, own), own.shared

    y, after = checkpoint(
        once, x, use_reentrant=False, context_fn=lambda: (nullcontext(), standing_in(buffers))
    )
    inputs.shared.clear()
    inputs.shared.update(after)
    return y


@contextmanager
def standing_in(buffers: Buffers) -> Iterator[None]:
    real = {place: getattr(*place) for place in buffers}
    try:
        for place, buffer in buffers.items():
            setattr(*place, buffer)
        yield
    finally:
        for place, buffer in real.items():
            setattr(*place, buffer)


def layer_norm_of_any_dtype(norm: nn.LayerNorm, x: Tensor) -> Tensor:
    weight, bias = (p if p is None else p.to(x.dtype) for p in (norm.weight, norm.bias))
    return F.layer_norm(x, norm.normalized_shape, weight, bias, norm.eps)


def rms_norm_of_any_dtype(norm: nn.RMSNorm, x: Tensor) -> Tensor:
    weight = norm.weight if norm.weight is None else norm.weight.to(x.dtype)
    return F.rms_norm(x, norm.normalized_shape, weight, norm.eps)


def shard(model: GPT, world: World) -> Any:
    """FSDP. In bfloat16 a block's weights are gathered as such; gradients are added in float32."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh, policy = dist.init_device_mesh(world.device.type, (world.size,)), MixedPrecisionPolicy()
    if world.dtype == torch.bfloat16:
        policy = MixedPrecisionPolicy(world.dtype, torch.float32, cast_forward_inputs=False)
        forwards: dict[type, Any] = {
            nn.LayerNorm: layer_norm_of_any_dtype,
            nn.RMSNorm: rms_norm_of_any_dtype,
        }
        for module in model.transformer.h.modules():  # the residual stream stays in float32
            if type(module) in forwards:
                module.forward = MethodType(forwards[type(module)], module)
    for block in model.transformer.h:
        fully_shard(block, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh)
    return model


def accumulating(net: nn.Module, last: bool) -> AbstractContextManager[Any]:
    """DDP reduces on the last micro-step. FSDP does on each, or it would hold whole gradients."""
    return net.no_sync() if isinstance(net, DistributedDataParallel) and not last else nullcontext()


def clear_gradients(net: nn.Module) -> None:
    """DDP's live in its buckets: if they were dropped, accumulation would allocate a second set.
    But a weight that a step did not use must have none, or the optimiser would move it."""
    in_buckets = isinstance(net, DistributedDataParallel) and not net.find_unused_parameters
    gradients = [p.grad for p in net.parameters() if p.grad is not None]
    if in_buckets and gradients:
        torch._foreach_zero_(gradients)
    else:
        net.zero_grad()


def batch_stance(s: Settings, world: World, rows: int) -> AbstractContextManager[Any]:
    """Evaluation is eager, so that any batch will do and nothing more is compiled. But in a small
    run on a CPU it is a large share of the time, so there whole batches are compiled."""
    tokens = s.final_eval_tokens or 0
    pays = world.device.type == "cpu" and tokens >= 32 * s.batch_size * s.block_size
    return torch.compiler.set_stance("default" if pays and rows == s.batch_size else "force_eager")


@contextmanager
def evaluating(model: GPT) -> Iterator[None]:
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train()
        if reshard := getattr(model, "reshard", None):  # FSDP's root waits for a backward pass
            reshard()


@waiting("compiling")
def warm_up(net: nn.Module, s: Settings, world: World) -> None:
    """One pass that trains nothing. It keeps compiling out of the timings, and lets DDP settle its
    buckets, whose first layout would sum a resumed run's first gradients in another order."""
    if s.compile or world.size > 1:
        if world.device.type == "cuda":
            gc.collect()  # what building and loading have left in cycles would add to the peak
        task = task_of(s)
        inputs, targets = map(world.send, task.inputs_and_targets(task.blank(s)))
        with world.autocast():
            loss = net(inputs, targets)[1]
        loss.backward()
        drop_unused_gradients(net, world)
        clear_gradients(net)
    if isinstance(net, DistributedDataParallel) and dist.get_backend() == "nccl":
        # NCCL's watchdog holds the first buckets until it next looks, which it does every 0.1 s.
        # A step that began before that would have a second copy of the gradients beside it.
        devices.synchronize(world.device)
        time.sleep(0.5)
