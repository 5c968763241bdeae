"""Muon: momentum, made nearly orthogonal before it is applied. The arithmetic of torch.optim.Muon,
but matrices of one shape go together, so a step takes few matmuls and, under FSDP, few collectives.
"""

import math
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from xsagpt.world import own

NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # x -> a x + b x^3 + c x^5 on each singular value
BATCH_NUMBERS = 2**27  # in the matrices that go together, to bound the memory


def orthogonalise(matrices: Tensor) -> Tensor:
    """(N, rows, columns) in bfloat16 -> the same, with singular values near 1."""
    # Most CPUs emulate bfloat16 matmuls, slowly. Rounding float32 ones gives the same numbers.
    dtype = torch.bfloat16 if matrices.is_cuda else torch.float32

    def rounded(x: Tensor) -> Tensor:
        return x.bfloat16().to(dtype)

    tall = matrices.size(1) > matrices.size(2)
    x = (matrices.mT if tall else matrices).to(dtype)
    x = rounded(x / rounded(x.norm(dim=(1, 2), keepdim=True)).clamp_min(1e-7))
    a, b, c = NEWTON_SCHULZ
    for _ in range(5):
        gram = rounded(x @ x.mT)
        polynomial = rounded(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
        x = rounded(torch.baddbmm(x, polynomial, x, beta=a))
    return x.mT if tall else x


def orthogonalise_shards(shards: Tensor, rows: int, mesh: Any) -> Tensor:
    """Under FSDP each rank has some rows of each matrix. One all-gather gives it the others."""
    each = math.ceil(rows / mesh.size())
    padded = F.pad(shards, (0, 0, 0, each - shards.size(1)))
    pieces = [torch.empty_like(padded) for _ in range(mesh.size())]
    dist.all_gather(pieces, padded, mesh.get_group())
    whole = orthogonalise(torch.cat(pieces, dim=1)[:, :rows])
    return whole[:, each * mesh.get_local_rank() :][:, : shards.size(1)]


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], lr: float, momentum: float) -> None:
        super().__init__(groups, {"lr": lr, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for p in group["params"]:
                if p.grad is not None:
                    by_shape[p.shape].append(p)
            for shape, alike in by_shape.items():
                size = max(1, BATCH_NUMBERS // shape.numel())
                for start in range(0, len(alike), size):
                    self.update(alike[start : start + size], group)

    def update(self, matrices: list[Any], group: dict[str, Any]) -> None:
        momentum, shape = group["momentum"], matrices[0].shape
        for p in matrices:
            if "momentum_buffer" not in self.state[p]:
                self.state[p]["momentum_buffer"] = torch.zeros_like(p)
        weights = [own(p) for p in matrices]
        grads = [own(p.grad) for p in matrices]
        averages = [own(self.state[p]["momentum_buffer"]) for p in matrices]
        torch._foreach_lerp_(averages, grads, 1 - momentum)
        ahead = torch.stack(torch._foreach_lerp(grads, averages, momentum)).bfloat16()  # Nesterov
        if mesh := getattr(matrices[0], "device_mesh", None):
            updates = orthogonalise_shards(ahead, shape[0], mesh)
        else:
            updates = orthogonalise(ahead)
        # As large as AdamW's updates, so that one learning rate serves both.
        step_size = group["lr"] * (0.2 * math.sqrt(max(shape)))
        if group["weight_decay"]:
            torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        updates = updates.to(weights[0].dtype).contiguous()
        torch._foreach_add_(weights, updates.unbind(), alpha=-step_size)
