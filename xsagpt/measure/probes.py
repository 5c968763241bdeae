"""Looking inside attention, from outside: it works for any variant and adds nothing to training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from xsagpt.model import GPT, Attention, Inputs, wide
from xsagpt.ops import attention_blocks


class Seen(NamedTuple):
    """One layer's call of `attend`."""

    layer: int
    attention: Attention
    q: Tensor
    k: Tensor
    v: Tensor
    inputs: Inputs
    out: Tensor  # (B, H, T, D), the heads lined up with those of v
    maps: list[tuple[Tensor, Tensor, list[Tensor]]]  # (q, k, Gaussian) of each softmax taken


@contextmanager
def watching(model: GPT, look: Callable[[Seen], None]) -> Iterator[None]:
    """Calls `look` as each layer runs, so nothing is held from one layer to the next."""

    def attend(
        layer: int, attention: Attention, q: Tensor, k: Tensor, v: Tensor, inputs: Inputs
    ) -> Tensor:
        maps = []

        def softmax(q: Tensor, k: Tensor, v: Tensor, *gaussian: Tensor) -> Tensor:
            maps.append((wide(q), wide(k), list(gaussian)))
            del vars(attention)["softmax"]  # it may call itself
            y = attention.softmax(q, k, v, *gaussian)
            vars(attention)["softmax"] = softmax
            return y

        vars(attention)["softmax"] = softmax
        y = type(attention).attend(attention, q, k, v, inputs)
        del vars(attention)["softmax"]
        out = y.transpose(1, 2).reshape(inputs.q.shape).transpose(1, 2)
        with torch.autocast(q.device.type, enabled=False):
            look(Seen(layer, attention, q, k, v, inputs, wide(out), maps))
        return y

    layers = [block.attn for block in model.transformer.h]
    for i, attention in enumerate(layers):
        vars(attention)["attend"] = partial(attend, i, attention)
    try:
        yield
    finally:
        for attention in layers:
            del vars(attention)["attend"]
            vars(attention).pop("softmax", None)


def head_statistics(seen: Seen) -> dict[str, Tensor]:
    """(H,) each, over an uncached pass. Sinks and the first token are not counted as queries."""
    sinks, v = seen.attention.config.n_sink, wide(seen.v)
    q, k, gaussian = seen.maps[0] if seen.maps else (wide(seen.q), wide(seen.k), [])
    # The mean of cos(v_i, v_j) over i < j follows from the norm of the sum of the unit values.
    unit, n = F.normalize(v[:, :, sinks:], dim=-1), v.size(2) - sinks
    pairs = unit.sum(2).square().sum(-1) - unit.square().sum((2, 3))
    names = ("self_weight", "cos_y_v", "first_token", "sinks")
    blocks = []
    for rows, keys, logits, _ in attention_blocks(q, k, gaussian):
        weights = logits.softmax(-1)
        own = weights[..., rows].diagonal(dim1=2, dim2=3)
        cosine = F.cosine_similarity(weights @ v[:, :, keys], v[:, :, rows], dim=-1)
        first, on_sinks = weights[..., sinks : sinks + 1].sum(-1), weights[..., :sinks].sum(-1)
        blocks.append(torch.stack([own, cosine, first, on_sinks]))
    by_query = dict(zip(names, torch.cat(blocks, dim=-1), strict=True))  # (B, H, T) each
    by_query["cos_out_v"] = F.cosine_similarity(seen.out, v, dim=-1)
    if gaussian:
        behind = torch.arange(v.size(2), device=v.device) - gaussian[0]
        by_query |= {"centre_behind": behind, "window": gaussian[1]}
    if not sinks:
        del by_query["sinks"]
    readings = seen.attention.readings(seen.inputs)
    return (
        {"cos_v_v": pairs.mean(0) / (n * (n - 1))}
        | {name: value[:, :, sinks + 1 :].mean((0, 2)) for name, value in by_query.items()}
        | {name: wide(value).expand(v.size(1)) for name, value in readings.items()}
    )


def attention_shares(seen: Seen, spans: Tensor) -> Tensor:
    """Of a step with one query: the normalised attention on keys marked 0 and 1 in `spans`. -> (2,)

    The variant is run on values that name their span, so its own mixing of maps is measured.
    """
    spans = spans.to(seen.v.device).clone()
    spans[-1] = 3  # its own channel, which is all that xsa removes
    marks = F.one_hot(spans, seen.v.size(3)).to(seen.v.dtype).expand_as(seen.v)
    with torch.autocast(marks.device.type, marks.dtype, enabled=marks.dtype != seen.inputs.x.dtype):
        y = type(seen.attention).attend(seen.attention, seen.q, seen.k, marks, seen.inputs)
    total = wide(y)[..., :4].sum(-1, keepdim=True)  # 0 where xsa removes all that a head saw
    return (y[..., :2] / total.where(total != 0, 1)).mean((0, 1, 2))
