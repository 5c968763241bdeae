"""An optimiser's state in a checkpoint: what it keeps in `state[weight]`, of any shape.

A checkpoint describes whole tensors, so that any layout can read it. Under FSDP a slot is a
DTensor, or a plain tensor that is the same on all ranks, or one with this rank's rows only.
"""

from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from xsagpt.parallel.shards import own
from xsagpt.parallel.world import World
from xsagpt.system.console import UserError


def as_own_rows(key: str, slot: Tensor, weight: Any) -> Tensor:
    """The same memory, as this rank's rows of a tensor that is sharded like `weight`."""
    if len(slot) != len(own(weight)):
        raise UserError(
            f"under FSDP, {key} must be the same on all ranks, or have a row for each row"
        )
    whole = torch.empty(len(weight), *slot.shape[1:], device="meta")
    return DTensor.from_local(
        slot, weight.device_mesh, weight.placements, shape=whole.shape, stride=whole.stride()
    )


def same_on_all_ranks(slot: Tensor, world: World) -> bool:
    content = slot.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return len(set(world.gather(xxhash.xxh3_128_hexdigest(content.data)))) == 1


def to_save(
    model: nn.Module, optimizer: Optimizer, world: World
) -> tuple[dict[str, Tensor], dict[str, float]]:
    """Collective. The tensors, and apart from them Python's numbers, by optimizer/WEIGHT/SLOT."""
    tensors, numbers = {}, {}
    for name, weight in model.named_parameters():
        for slot_name, slot in optimizer.state.get(weight, {}).items():
            key = f"optimizer/{name}/{slot_name}"
            if isinstance(slot, int | float):
                numbers[key] = slot
                continue
            if not isinstance(slot, Tensor):
                raise UserError(f"{key} is a {type(slot).__name__}. Keep tensors or numbers there.")
            unclear = (
                isinstance(weight, DTensor) and not isinstance(slot, DTensor) and slot.dim() > 0
            )
            if unclear and not same_on_all_ranks(slot, world):
                slot = as_own_rows(key, slot, weight)
            tensors[key] = slot
    return tensors, numbers


def make_room(
    model: nn.Module, optimizer: Optimizer, manifest: dict[str, Any]
) -> dict[str, Tensor]:
    """Gives the optimiser the checkpoint's slots, and returns the tensors that are yet to be read.
    It may change the weights, so they must be read afterwards."""
    weights, numbers = dict(model.named_parameters()), manifest.get("numbers", {})
    keys = [key for key in (*manifest["tensors"], *numbers) if key.startswith("optimizer/")]
    trained = {weights[key.split("/")[1]] for key in keys}
    if any(isinstance(weight, DTensor) for weight in trained):
        # Only the optimiser knows how it shards its slots, so it takes one step to make them.
        for weight in trained:
            weight.grad = torch.zeros_like(weight)
        optimizer.step()
        model.zero_grad()
    tensors = {}
    for key in keys:
        _, name, slot_name = key.split("/")
        weight, slots = weights[name], optimizer.state[weights[name]]
        if key in numbers:
            slots[slot_name] = numbers[key]
            continue
        shape, dtype = manifest["tensors"][key]["shape"], manifest["tensors"][key]["dtype"]
        like = slots.get(slot_name, weight if shape == list(weight.shape) else None)
        if like is None:
            like = torch.empty(shape, device=weight.device)
        slot = slots[slot_name] = torch.empty_like(like, dtype=getattr(torch, dtype))
        tensors[key] = slot if list(slot.shape) == shape else as_own_rows(key, slot, weight)
    return tensors
