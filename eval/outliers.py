"""The largest attention logits and layer outputs, which decide how well a model quantises.

python eval/outliers.py out/sa out/diff
python eval/outliers.py gpt2 --dataset=fineweb10b
"""

import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # run by path: use this clone, not an installed copy
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import torch

from xsagpt import cli
from xsagpt.console import progress, table
from xsagpt.measure.probes import Seen, other_mixers, watching
from xsagpt.measure.runner import Runner, TextOptions
from xsagpt.measure.text import held_out
from xsagpt.model import GPT

RANKS = (1, 2, 3, 10, 100)
NOT_MEASURABLE = ["not measurable", *[""] * len(RANKS)]
OCTAVES, BINS = 32, 2**14  # a histogram from 2^-32 to 2^32: the median is right to 0.14%


class Magnitudes:
    """The largest values and the median of a stream that is too long to keep."""

    def __init__(self) -> None:
        self.top, self.counts = torch.zeros(max(RANKS)), torch.zeros(BINS, dtype=torch.long)

    def add(self, values: torch.Tensor) -> None:
        values = values.float().abs().flatten()
        largest = values.topk(min(len(values), len(self.top))).values.cpu()
        self.top = torch.cat([self.top, largest]).topk(len(self.top)).values
        bins = ((values.log2() + OCTAVES) * (BINS / (2 * OCTAVES))).clamp(0, BINS - 1).long()
        self.counts += bins.bincount(minlength=BINS).cpu()

    def summary(self) -> dict[str, float]:
        middle = int((2 * self.counts.cumsum(0) < self.counts.sum()).sum())
        median = 2 ** ((middle + 0.5) * 2 * OCTAVES / BINS - OCTAVES)
        return {f"top {rank}": self.top[rank - 1].item() for rank in RANKS} | {"median": median}


def probe(model: GPT, tokens: torch.Tensor) -> dict[str, dict[str, float]]:
    logits, outputs = Magnitudes(), Magnitudes()
    unseen: list[int] = []  # layers that compute their own weights

    def look(seen: Seen) -> None:
        if not seen.maps:
            unseen.append(seen.layer)
        for call in seen.maps:  # q.k / sqrt(D) of the pairs that the mask allows
            for tile, block, _ in call.tiles():
                logits.add(block.masked_select(call.rules.mask.sees(*tile.indices)))

    hooks = [b.register_forward_hook(lambda _, __, x: outputs.add(x)) for b in model.transformer.h]
    with watching(model, look):
        for row in progress(tokens.split(1), "probing"):
            model.hidden(row.to(model.lm_head.weight.device))
    for hook in hooks:
        hook.remove()
    return {
        "attention logits": {} if unseen or other_mixers(model) else logits.summary(),
        "layer outputs": outputs.summary(),
    }


def main(argv: Sequence[str]) -> None:
    run = Runner(TextOptions, argv, __doc__)
    text = held_out(run.sources.values(), run.s.dataset, run.length(run.s.length), run.s.samples)
    results = run.each(lambda model, source: probe(model, text[source]))
    rows = [
        [kind, label, *([f"{value:,.2f}" for value in result[kind].values()] or NOT_MEASURABLE)]
        for kind in ("attention logits", "layer outputs")
        for label, result in results.items()
    ]
    print(table(["absolute", "model", *(f"top {rank}" for rank in RANKS), "median"], rows))


if __name__ == "__main__":
    cli.run(main)
