"""The XSA paper's Figure 1, by layer and head; and what sinks and each variant have learned.

python eval/similarity.py out/sa out/xsa
python eval/similarity.py out/laptop_modes  # a sweep: each arm, with its interval
python eval/similarity.py gpt2 --dataset=fineweb10b --json=heads.json
"""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

if not __package__:  # run by path: use this clone, not an installed copy
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import numpy as np
import torch

from xsagpt.measure.probes import Seen, head_statistics, other_mixers, watch
from xsagpt.measure.runner import Runner, TextOptions, keep_with_run
from xsagpt.measure.text import held_out
from xsagpt.model import GPT
from xsagpt.study import plots
from xsagpt.study.arms import Arms, footnote, mean_of, with_interval
from xsagpt.system import cli
from xsagpt.system.console import UserError, table
from xsagpt.weights.load import SavedModel

Heads = dict[str, dict[int, list[float]]]  # quantity -> layer -> each head's value
TITLES = {
    "cos_v_v": "cos(v_i, v_j), i < j",
    "self_weight": "a_ii, the weight on oneself",
    "cos_y_v": "cos(y_i, v_i), y the softmax output",
    "cos_out_v": "cos(z_i, v_i), z the variant's output",
    "first_token": "attention on the first token",
    "sinks": "attention on the sinks",
    "centre_behind": "centre, in tokens behind the query",
    "window": "window D, in tokens",
}


@dataclass(kw_only=True)
class SimilarityOptions(TextOptions):
    heads: bool = False  # print each head's values too
    plot: str = "out/eval/similarity.png"  # where the plot goes


def probe(model: GPT, tokens: torch.Tensor) -> Heads:
    if others := other_mixers(model):
        raise UserError(
            f"{model.config.attn_mode} cannot be probed: {others[0]} is not softmax attention, so "
            "it has no attention weights and no value of a token's own"
        )
    totals: dict[str, dict[int, Any]] = defaultdict(lambda: defaultdict(float))

    def look(seen: Seen) -> None:
        for name, value in head_statistics(seen).items():
            totals[name][seen.layer] += value.cpu().double() / len(tokens)

    watch(model, tokens, look)
    return {name: {i: t.tolist() for i, t in layers.items()} for name, layers in totals.items()}


def show(results: dict[str, Heads], arms: Arms, s: SimilarityOptions) -> None:
    """A sweep's arms are means over seeds. A head of one seed is not the same head in another."""
    groups = arms or {label: [label] for label in results}
    seen = dict.fromkeys(name for heads in results.values() for name in heads)
    names, rows, unseen = [name for name in TITLES | seen if name in seen], [], []

    def by_layer(runs: list[str], name: str) -> dict[int, np.ndarray]:
        """(runs, heads) for each layer that has the quantity."""
        layers = results[runs[0]].get(name, {})
        return {i: np.array([results[run][name][i] for run in runs]) for i in layers}

    for label, runs in groups.items():
        columns = {name: by_layer(runs, name) for name in names}
        for i, values in columns["cos_v_v"].items():
            heads = {str(head): [head] for head in range(values.shape[1] * s.heads)}
            for head, chosen in ({"mean": slice(None)} | heads).items():
                cells = [
                    with_interval(own[i][:, chosen].mean(1).tolist(), 3) if i in own else ""
                    for own in columns.values()
                ]
                rows.append([label, i, *([] if arms else [head]), *cells])
        if layers := sorted(columns["cos_v_v"].keys() - columns.get("self_weight", {}).keys()):
            unseen.append(
                f"{label}: the attention weights are not measurable in layers {layers}, which "
                "compute them without Attention.softmax."
            )
    header = ["arm", "layer"] if arms else ["model", "layer", "head"]
    print(table([*header, *names], rows), *([footnote(arms)] if arms else []), *unseen, sep="\n")
    with plots.panels(s.plot, len(names)) as axes:
        for ax, name in zip(axes, names, strict=True):
            for i, (label, runs) in enumerate(groups.items()):
                if own := by_layer(runs, name):
                    x, colour = np.add(list(own), 0.04 * i), plots.colour(i)
                    means = [mean_of(each.mean(1).tolist()) for each in own.values()]
                    bars = [m.half_width for m in means] if len(runs) > 1 else None
                    y = [m.mean for m in means]
                    ax.errorbar(x, y, bars, marker="o", capsize=3, color=colour, label=label)
                    if not arms:
                        ax.plot(x, np.concatenate([*own.values()]), ".", color=colour, alpha=0.25)
            marks = "bars: 95% interval" if arms else "dots: heads"
            ax.set(title=TITLES.get(name, name), xlabel=f"layer ({marks})")
            ax.locator_params(axis="x", integer=True)


def main(argv: Sequence[str]) -> None:
    run = Runner(SimilarityOptions, argv, __doc__, sweeps=True)
    if run.arms and run.s.heads:
        raise UserError("heads=True needs single runs: a head means nothing across seeds")
    text = held_out(run.sources.values(), run.s.dataset, run.length(run.s.length), run.s.samples)

    def measure(model: GPT, source: SavedModel) -> Heads:
        keep_with_run(source, "similarity", heads := probe(model, text[source]))
        return heads

    show(run.each(measure), run.arms, run.s)


if __name__ == "__main__":
    cli.run(main)
