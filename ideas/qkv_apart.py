"""As in modded-nanogpt: Muon takes the queries', keys' and values' rows as three matrices."""

import math
from typing import Any

import torch
from torch import Tensor

from xsagpt.optim import Muon


def thirds(config: Any) -> list[int]:
    return [n * config.head_size for n in (config.n_head, config.kv_heads, config.kv_heads)]


class QKVApart(Muon):
    @staticmethod
    def check(config: Any) -> None:
        """The joined matrix is known by its shape, so no other may have that."""
        rows, C = sum(thirds(config)), config.n_embd
        if rows == (config.mlp_width or 4 * C):
            raise ValueError(f"qkv_apart cannot tell the MLP's {rows} rows apart: change mlp_width")

    def orthogonalise(self, matrices: Tensor) -> Tensor:
        orthogonalise, rows, C = super().orthogonalise, thirds(self.config), self.config.n_embd
        if matrices.shape[1:] != (sum(rows), C):
            return orthogonalise(matrices)
        # The step is sized for the joined matrix, and each part should move as far as it did.
        scales = [math.sqrt(max(n, C) / max(sum(rows), C)) for n in rows]
        parts = zip(matrices.split(rows, dim=1), scales, strict=True)
        return torch.cat([scale * orthogonalise(part) for part, scale in parts], dim=1)
