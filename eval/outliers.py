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

from xsagpt.measure.probes import Seen, watch
from xsagpt.measure.runner import Runner, TextOptions, print_rows
from xsagpt.measure.text import held_out
from xsagpt.model import GPT
from xsagpt.system import cli

RANKS = (1, 2, 3, 10, 100)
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
    layers = set()  # those whose logits can be seen

    def look(seen: Seen) -> None:
        for call in seen.maps:  # q.k / sqrt(D) of the pairs that the mask allows
            layers.add(seen.layer)
            for tile, block, _ in call.tiles():
                logits.add(block.masked_select(call.rules.mask.sees(*tile.indices)))

    hooks = [b.register_forward_hook(lambda _, __, x: outputs.add(x)) for b in model.transformer.h]
    watch(model, tokens, look)
    for hook in hooks:
        hook.remove()
    return {
        "attention logits": logits.summary() if len(layers) == model.config.n_layer else {},
        "layer outputs": outputs.summary(),
    }


def main(argv: Sequence[str]) -> None:
    run = Runner(TextOptions, argv, __doc__)
    text = held_out(run.sources.values(), run.s.dataset, run.length(run.s.length), run.s.samples)
    results = run.each(lambda model, source: probe(model, text[source]))
    rows = []
    for kind in ("attention logits", "layer outputs"):
        for label, result in results.items():
            cells = {name: f"{value:,.2f}" for name, value in result[kind].items()}
            rows.append({"absolute": kind, "model": label} | (cells or {"top 1": "not measurable"}))
    print_rows(rows)


if __name__ == "__main__":
    cli.run(main)
