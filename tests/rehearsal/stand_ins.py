"""What must be replaced in Python, beside NVIDIA's libraries, for a run to go on."""

import os
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch
import torch._inductor.config
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from xsagpt.parallel.world import World
from xsagpt.runs import checkpoint, outcome, storage
from xsagpt.training import activations, memory

LARGE = 2**20  # numbers in a tensor


def no_cudnn():
    """cuDNN has its own copy of the runtime, which the mock does not replace."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    torch.backends.cudnn.enabled = False


def no_tuning():
    """Every kernel takes the same time here, so compiling rivals would be wasted."""
    torch._inductor.config.triton.autotune_pointwise = False
    torch._inductor.config.shape_padding = False


def no_second_try():
    """The newest torch compiles a kernel that does not fit once more, with less pipelining. We
    allow older versions, so here our own choice of tiles must do."""
    torch._inductor.config.triton.dynamic_disable_pipelining = False


def no_large_draws():
    """Initial weights are drawn on the CPU, which takes a minute at 2.7B."""
    normal = torch.Tensor.normal_

    def draw(tensor, *arguments, **options):
        return tensor if tensor.numel() >= LARGE else normal(tensor, *arguments, **options)

    torch.Tensor.normal_ = draw


def traced_once():
    """Both launches trace the same network, several times, to estimate its memory."""
    block_bytes, found = activations.block_bytes, {}

    def trace(config, s, device, dtype):
        key = (repr(config), s.batch_size, device)
        if key not in found:
            found[key] = block_bytes(config, s, device, dtype)
        return found[key]

    activations.block_bytes = memory.block_bytes = trace


def large_gradients():
    """Their norm would be read as 0, and then no step would clip them."""
    exchange = World.exchange

    def with_large_results(world, results, flags):
        table = exchange(world, results, flags)
        table[:, : len(results)] = 1000
        table[:, len(results) :] = flags  # which go by way of the card too
        return table

    World.exchange = with_large_results


def finite_weights(state):
    """A save asks the card whether they are."""
    save = checkpoint.save

    def save_finite(*arguments):
        state.answer = True
        try:
            return save(*arguments)
        finally:
            state.answer = False

    checkpoint.save = save_finite


def hollow_checkpoints():
    """A large tensor is stored as its shape behind a 0, and so takes no room on the disk."""
    save_file, safe_open = storage.save_file, storage.safe_open

    def hollow(tensor):
        return tensor.new_empty(0, *tensor.shape) if tensor.numel() >= LARGE else tensor

    def filled(tensor):
        return tensor.new_empty(tensor.shape[1:]) if tensor.shape[:1] == (0,) else tensor

    def save(tensors, path, **options):
        save_file({name: hollow(tensor) for name, tensor in tensors.items()}, path, **options)

    @contextmanager
    def open_(*arguments, **options):
        with safe_open(*arguments, **options) as file:
            yield SimpleNamespace(get_tensor=lambda name: filled(file.get_tensor(name)))

    storage.save_file, storage.safe_open = save, open_
    outcome.check_after_training = lambda *_: None  # it would run those weights on the CPU


def first_of(ranks):
    """This process is rank 0 in torch's real NCCL group. The other ranks agree with all it says."""
    job = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "RANK": 0, "LOCAL_RANK": 0}
    os.environ.update({name: str(value) for name, value in job.items()})
    init_process_group, save = dist.init_process_group, dcp.save

    def gather(values, value, group=None):
        values[:] = [value] * ranks

    def save_alone(tensors, storage_writer, **_):
        save(tensors, storage_writer=storage_writer, no_dist=True)

    dist.init_process_group = partial(
        init_process_group, store=dist.HashStore(), rank=0, world_size=ranks
    )
    dist.new_group = lambda **_: dist.group.WORLD  # gloo would wait for the others
    dist.all_gather_object = gather
    dcp.save = save_alone
    dcp.default_planner._validate_global_plan = lambda *_: []  # it misses the others' shards
    # This one compares values that it reads from the card.
    torch.nn.parallel.distributed._verify_param_shape_across_processes = lambda *_, **__: None
