"""Attention in PyTorch alone, on any device. An idea needs to touch nothing here.

portable.py has the plain form, for any rules. The others equal it, and are faster where they apply.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .blocked import causal_in_blocks
from .numerics import matmul_dtype
from .portable import portable
from .ranges import fused_ranges
from .rules import Rules


def attention(q: Tensor, k: Tensor, v: Tensor, rules: Rules, p: float) -> Tensor:
    """q (B, H, T, D) is at the last T positions of k and v (B, H, S, D). p is the dropout."""
    if rules.are_plain():
        return causal(q, k, v, p)
    mask, D = rules.mask, q.size(3)
    only_ranges = rules.score is None and rules.weigh is None and not mask.rules
    if only_ranges and q.is_cpu and not p and v.size(3) % D == 0:
        q, k, v = (t.to(matmul_dtype(v)) for t in (q, k, v))
        results = [
            fused_ranges(q, k, part, mask.window, mask.n_sink, mask.document_starts)
            for part in v.split(D, dim=3)
        ]
    else:
        results = [portable(q, k, v, rules, p)]
    ys = [keep_share(y, log_sum, rules) for y, log_sum in results]
    return torch.cat(ys, dim=3) if len(ys) > 1 else ys[0]


def keep_share(y: Tensor, log_sum: Tensor, rules: Rules) -> Tensor:
    return y if rules.kept_share is None else y * rules.kept_share(log_sum)[..., None]


def causal(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
    """PyTorch's fused kernels. The fastest take no v that is wider than q, so that is split. But
    not under dropout, where a map has one mask for all of v."""
    T, S, D = q.size(2), k.size(2), q.size(3)
    if v.size(3) > D and q.is_cpu and (p or T >= 256):  # there, cheaper than two fused calls
        return causal_in_blocks(q, k, v, p)
    if v.size(3) > D and not p:
        return torch.cat([causal(q, k, part, p) for part in v.split(D, dim=3)], dim=3)
    mask = None  # is_causal aligns the queries with the first keys, so it needs T == S
    if 1 < T < S:
        mask = torch.ones(T, S, dtype=torch.bool, device=q.device).tril(S - T)
    return F.scaled_dot_product_attention(q, k, v, mask, dropout_p=p, is_causal=T == S)
