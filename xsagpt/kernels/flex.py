"""Score functions, masks and the log-sum-exp through FlexAttention, inside a compiled block."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from xsagpt.net import ops
from xsagpt.net.numerics import matmul_dtype
from xsagpt.net.rules import Mask, Rules

BLOCK = 128  # queries and keys in a block of the mask


def block_mask(mask: Mask, T: int, device: torch.device) -> BlockMask:
    """Which blocks are skipped, masked, or seen whole. Their corners tell, with no T x T matrix."""
    low = torch.arange(0, T, BLOCK, device=device)
    high = (low + BLOCK - 1).clamp_max(T - 1)
    # (B or 1, query blocks, 1): the first key that any query of a block sees, and that all see.
    first_of_any, first_of_all = (
        torch.atleast_2d(mask.first(slice(None), i))[..., None] for i in (low, high)
    )
    needed = (low <= low[:, None]) & ((high >= first_of_any) | (low < mask.n_sink))
    whole = (high < low[:, None]) & (low.clamp_min(mask.n_sink) >= first_of_all)
    if mask.rules:
        whole = torch.zeros_like(whole)

    def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
        chosen = chosen[:, None].int()  # the same for every head
        order = chosen.argsort(dim=-1, descending=True, stable=True)
        return chosen.sum(-1).int(), order.int()

    def sees(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return mask.sees(b, h, i, j)

    return BlockMask.from_kv_blocks(
        *listed(needed & ~whole), *listed(whole), BLOCK, sees, seq_lengths=(T, T)
    )


def attention(q: Tensor, k: Tensor, v: Tensor, rules: Rules, p: float, tiles: Any = None) -> Tensor:
    """As `ops.attention`, which serves evaluation: not compiled, FlexAttention is quadratic."""
    suits = q.size(2) == k.size(2) and not (p or rules.weigh or rules.are_plain())
    if not (suits and torch.compiler.is_compiling()):
        return ops.attention(q, k, v, rules, p)

    def score(logit: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return logit if rules.score is None else rules.score(logit, b, h, i, j)

    q, k, v = (t.to(matmul_dtype(v)) for t in (q, k, v))
    blocks, wanted = block_mask(rules.mask, q.size(2), q.device), rules.kept_share is not None
    y, extras = flex_attention(
        q, k, v, score, blocks, kernel_options=tiles, return_aux=AuxRequest(lse=wanted)
    )
    return y if extras.lse is None else ops.keep_share(y, extras.lse, rules)


def with_tiles(size: int, stages: int) -> Any:
    sides = [f"BLOCK_{side}" for side in ("M", "N", "M1", "N1", "M2", "N2")]  # 1 and 2: backward
    tiles = dict.fromkeys(sides, size) | {"num_stages": stages, "num_warps": 4}
    return partial(attention, tiles=tiles)


# torch sizes its tiles by head_dim alone. With wider values, or a score function that reads a
# table, they can exceed the card's shared memory. Then the first of these that fits is taken.
BY_TILE_SIZE = [attention, with_tiles(64, 2), with_tiles(32, 1), with_tiles(16, 1)]
