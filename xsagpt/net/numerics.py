"""Precision, and what torch.compile is to leave alone."""

import torch
from torch import Tensor

eager = torch._disable_dynamo  # torch.compiler.disable, without importing the compiler


def wide(x: Tensor) -> Tensor:
    """x in float32, or in float64 if it already is."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def matmul_dtype(x: Tensor) -> torch.dtype:
    mixed = torch.is_autocast_enabled(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if mixed else x.dtype
