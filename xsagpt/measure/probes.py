"""Looking inside attention, from outside: it works for any variant and adds nothing to training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from xsagpt.model import GPT, Attention, Inputs
from xsagpt.net.numerics import wide
from xsagpt.net.portable import Tile, portable, tile_logits, tile_rows, tile_weights, tiles
from xsagpt.net.rules import Rules
from xsagpt.system.console import progress


class Map(NamedTuple):
    """One call of `Attention.softmax`."""

    q: Tensor
    k: Tensor
    rules: Rules

    def tiles(self) -> Iterator[tuple[Tile, Tensor, Tensor]]:
        """For each block of queries: q.k / sqrt(D), and the weights that every hook leaves."""
        q, k, rules = self
        shares = q.new_ones(q.shape[:3])
        if rules.kept_share is not None:
            shares = rules.kept_share(portable(q, k, k, rules, 0)[1])
        for tile in tiles(q, k.size(2), rules.mask, tile_rows(q.device.type)):
            logits = tile_logits(q, k, tile)
            weights, _ = tile_weights(logits, tile, rules)
            yield tile, logits, weights * shares[:, :, tile.rows, None]


class Seen(NamedTuple):
    """One layer's call of `attend`."""

    layer: int
    attention: Attention
    q: Tensor
    k: Tensor
    v: Tensor
    inputs: Inputs
    out: Tensor  # (B, H, T, D), the heads lined up with those of v
    maps: list[Map]  # none, if the variant computes its weights itself


def other_mixers(model: GPT) -> list[str]:
    """The classes of the layers that are not softmax attention."""
    mixers = [block.attn for block in model.transformer.h]
    return sorted({type(mixer).__name__ for mixer in mixers if not isinstance(mixer, Attention)})


def attended(attention: Attention, q: Tensor, k: Tensor, v: Tensor, inputs: Inputs) -> Tensor:
    """`attend`, and `change_output` if that left it out."""
    inputs.output_changed = False
    y = type(attention).attend(attention, q, k, v, inputs)
    return y if inputs.output_changed else attention.changed_output(y, v, inputs)


@contextmanager
def watching(model: GPT, look: Callable[[Seen], None]) -> Iterator[None]:
    """Calls `look` as each layer runs, so nothing is held from one layer to the next. Layers
    that are not Attention have nothing to show."""

    def attend(
        layer: int, attention: Attention, q: Tensor, k: Tensor, v: Tensor, inputs: Inputs
    ) -> Tensor:
        assert attention.attending
        maps, (backend, own_rules), positions = [], attention.attending, (q.size(2), k.size(2))

        def noting(q: Tensor, k: Tensor, v: Tensor, rules: Rules, p: float) -> Tensor:
            if (q.size(2), k.size(2)) == positions:  # not over chunks or summaries of them
                maps.append(Map(wide(q), wide(k), rules))
            return backend(q, k, v, rules, p)

        attention.attending = noting, own_rules
        y = attended(attention, q, k, v, inputs)
        out = y.transpose(1, 2).reshape(inputs.q.shape).transpose(1, 2)
        with torch.autocast(q.device.type, enabled=False):
            look(Seen(layer, attention, q, k, v, inputs, wide(out), maps))
        return y

    mixers = enumerate(block.attn for block in model.transformer.h)
    layers = {i: mixer for i, mixer in mixers if isinstance(mixer, Attention)}
    for i, attention in layers.items():
        attention.__dict__["attend"] = partial(attend, i, attention)
    try:
        yield
    finally:
        for attention in layers.values():
            del attention.__dict__["attend"]


def watch(model: GPT, tokens: Tensor, look: Callable[[Seen], None]) -> None:
    """Runs the rows of `tokens`, one at a time."""
    with watching(model, look):
        for row in progress(tokens.split(1), "probing"):
            model.hidden(row.to(model.lm_head.weight.device))


def weight_statistics(first: Map, v: Tensor, sinks: int) -> dict[str, Tensor]:
    """(B, H, T) each."""
    blocks = []
    for tile, _, weights in first.tiles():
        _, _, i, j = tile.indices
        places = [j == i, j == sinks, j < sinks]
        cosine = F.cosine_similarity(weights @ v[:, :, tile.keys], v[:, :, tile.rows], dim=-1)
        blocks.append(torch.stack([cosine, *((weights * place).sum(-1) for place in places)]))
    names = ("cos_y_v", "self_weight", "first_token", "sinks")
    found = dict(zip(names, torch.cat(blocks, dim=-1), strict=True))
    if not sinks:
        del found["sinks"]
    gaussian: Any = first.rules.score
    if hasattr(gaussian, "centre"):
        own_place = first.rules.mask.keys_seen(torch.arange(v.size(2), device=v.device)) - 1
        found |= {"centre_behind": own_place[:, None] - gaussian.centre, "window": gaussian.width}
    return found


def head_statistics(seen: Seen) -> dict[str, Tensor]:
    """(H,) each, over an uncached pass. Sinks and the first token are not counted as queries.
    What needs the weights is left out if they cannot be seen."""
    sinks, v = seen.attention.config.n_sink, wide(seen.v)
    heads = v.size(1)
    # The mean of cos(v_i, v_j) over i < j follows from the norm of the sum of the unit values.
    unit, n = F.normalize(v[:, :, sinks:], dim=-1), v.size(2) - sinks
    pairs = unit.sum(2).square().sum(-1) - unit.square().sum((2, 3))
    by_query = {"cos_out_v": F.cosine_similarity(seen.out, v, dim=-1)}
    if seen.maps and seen.maps[0].q.size(1) == heads:
        by_query |= weight_statistics(seen.maps[0], v, sinks)
    readings = seen.attention.readings(seen.inputs)
    return (
        {"cos_v_v": pairs.mean(0) / (n * (n - 1))}
        | {name: value[:, :, sinks + 1 :].mean((0, 2)) for name, value in by_query.items()}
        | {name: wide(x).repeat_interleave(heads // x.numel()) for name, x in readings.items()}
    )


def attention_shares(seen: Seen, spans: Tensor) -> Tensor:
    """Of a step with one query: the normalised attention on keys marked 0 and 1 in `spans`. -> (2,)

    The variant is run on values that name their span, so its own mixing of maps is measured.
    """
    spans = spans.to(seen.v.device).clone()
    spans[-1] = 3  # its own channel, which is all that xsa removes
    marks = F.one_hot(spans, seen.v.size(3)).to(seen.v.dtype).expand_as(seen.v)
    with torch.autocast(marks.device.type, marks.dtype, enabled=marks.dtype != seen.inputs.x.dtype):
        y = attended(seen.attention, seen.q, seen.k, marks, seen.inputs)
    total = wide(y)[..., :4].sum(-1, keepdim=True)  # 0 where xsa removes all that a head saw
    return (y[..., :2] / total.where(total != 0, 1)).mean((0, 1, 2))
