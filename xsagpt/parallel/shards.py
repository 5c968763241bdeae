"""Under FSDP each rank has some rows of each weight. Without it, these change nothing."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def whole(value: Tensor) -> Tensor:
    return value.full_tensor() if hasattr(value, "full_tensor") else value


def own(value: Tensor) -> Tensor:
    """This rank's rows, which may be none."""
    return value.to_local() if hasattr(value, "to_local") else value


def own_rows(weight: Any) -> slice:
    if not (mesh := getattr(weight, "device_mesh", None)):
        return slice(None)
    each = math.ceil(len(weight) / mesh.size())
    return slice(each * mesh.get_local_rank(), each * (mesh.get_local_rank() + 1))


def keep_own_rows(weight: Tensor, value: Tensor) -> None:
    """Give `weight` the value of a whole tensor, which without FSDP is the weight itself."""
    if value is not weight:
        own(weight).copy_(value[own_rows(weight)])


def stack_whole(shards: Tensor, like: Any) -> Tensor:
    """(N, this rank's rows, ...) of N tensors shaped `like` a weight -> (N, all rows, ...)."""
    if not (mesh := getattr(like, "device_mesh", None)):
        return shards
    padded = shards.new_zeros(len(shards), math.ceil(len(like) / mesh.size()), *shards.shape[2:])
    padded[:, : shards.size(1)] = shards
    pieces = [torch.empty_like(padded) for _ in range(mesh.size())]
    dist.all_gather(pieces, padded, mesh.get_group())
    return torch.cat(pieces, dim=1)[:, : len(like)]
