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

from xsagpt import cli, plots
from xsagpt.arguments import read_model_arguments
from xsagpt.console import UserError, progress, table
from xsagpt.files import save_json
from xsagpt.measure import models
from xsagpt.measure.probes import Seen, head_statistics, other_mixers, watching
from xsagpt.model import GPT
from xsagpt.overwriting import check_outputs
from xsagpt.study.arms import Arms, footnote, mean_of, open_sweep, with_interval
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
class SimilarityOptions(models.TextOptions):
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

    with watching(model, look):
        for row in progress(tokens.split(1), "probing"):
            model.hidden(row.to(model.lm_head.weight.device))
    return {name: {i: t.tolist() for i, t in layers.items()} for name, layers in totals.items()}


def quantities(results: dict[str, Heads]) -> list[str]:
    seen = dict.fromkeys(name for heads in results.values() for name in heads)
    return [name for name in TITLES | seen if name in seen]


def mention_unseen(label: str, heads: Heads) -> None:
    if unseen := sorted(heads["cos_v_v"].keys() - heads.get("self_weight", {}).keys()):
        print(
            f"{label}: the attention weights are not measurable in layers {unseen}, which "
            "compute them without Attention.softmax."
        )


def show_arms(results: dict[str, Heads], arms: Arms, s: SimilarityOptions) -> None:
    """Means over heads, since a head of one seed is not the same head in another."""

    def by_layer(runs: list[str], name: str) -> dict[int, list[float]]:
        layers = results[runs[0]].get(name, {})
        return {i: [float(np.mean(results[run][name][i])) for run in runs] for i in layers}

    names, rows = quantities(results), []
    for arm, runs in arms.items():
        columns = [by_layer(runs, name) for name in names]
        for i in results[runs[0]]["cos_v_v"]:
            rows.append([arm, i, *(with_interval(c[i], 3) if i in c else "" for c in columns)])
    print(table(["arm", "layer", *names], rows), footnote(arms), sep="\n")
    for arm, runs in arms.items():
        mention_unseen(arm, results[runs[0]])
    with plots.panels(s.plot, len(names)) as axes:
        for ax, name in zip(axes, names, strict=True):
            for i, (arm, runs) in enumerate(arms.items()):
                if layers := {at: mean_of(each) for at, each in by_layer(runs, name).items()}:
                    x, y = np.add(list(layers), 0.04 * i), [m.mean for m in layers.values()]
                    widths = [m.half_width or 0 for m in layers.values()]
                    ax.errorbar(
                        x, y, widths, marker="o", capsize=3, color=plots.colour(i), label=arm
                    )
            ax.set(title=TITLES.get(name, name), xlabel="layer (bars: 95% interval)")
            ax.locator_params(axis="x", integer=True)


def show(results: dict[str, Heads], s: SimilarityOptions) -> None:
    names, rows = quantities(results), []
    for label, heads in results.items():
        for layer, values in heads["cos_v_v"].items():
            for head in [None, *range(len(values) * s.heads)]:
                each = [heads.get(name, {}).get(layer) for name in names]
                cells = [
                    f"{np.mean(v if head is None else v[head]):.3f}" if v else "" for v in each
                ]
                rows.append([label, layer, "mean" if head is None else head, *cells])
    print(table(["model", "layer", "head", *names], rows))
    for label, heads in results.items():
        mention_unseen(label, heads)
    with plots.panels(s.plot, len(names)) as axes:
        for ax, name in zip(axes, names, strict=True):
            for i, (label, heads) in enumerate(results.items()):
                if name in heads:
                    layers, grid = list(heads[name]), np.array(list(heads[name].values()))
                    legend = label if ax is axes[0] else None
                    ax.plot(layers, grid.mean(1), "o-", color=plots.colour(i), label=legend)
                    ax.plot(
                        np.add(layers, 0.04 * (i + 1)), grid, ".", color=plots.colour(i), alpha=0.25
                    )
            ax.set(title=TITLES.get(name, name), xlabel="layer (dots: heads)")
            ax.locator_params(axis="x", integer=True)


def main(argv: Sequence[str]) -> None:
    names, s = read_model_arguments(SimilarityOptions, argv, __doc__)
    check_outputs(names, s)
    names, arms = open_sweep(names)
    if arms and s.heads:
        raise UserError("heads=True needs single runs: a head means nothing across seeds")
    sources = models.open_sources(names, s, s.plot)
    length, data = models.context(sources, s.length), models.data_settings(sources, s.dataset)
    if length < 2:
        raise UserError(f"length={length} gives no pair of positions")

    def measure(model: GPT, source: SavedModel) -> Heads:
        heads = probe(model, models.held_out(data, source, length, s.samples))
        models.keep_with_run(source, "similarity", heads)
        return heads

    results = models.each(sources, s, measure)
    save_json(s.json, results)
    if arms:
        show_arms(results, arms, s)
    else:
        show(results, s)


if __name__ == "__main__":
    cli.run(main)
