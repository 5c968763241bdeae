"""What the docs show of laptop_long beyond its report: the curves, and XSA's Figure 1."""

from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from scripts.study_tables import Comparison, Report, loss_table
from xsagpt import plots
from xsagpt.console import UserError, table
from xsagpt.files import read_json
from xsagpt.study import scores
from xsagpt.study.arms import with_interval
from xsagpt.study.results import Run, mean_curve, read_runs

QUANTITIES = {"cos_v_v": "cos(v_i, v_j)", "self_weight": "a_ii", "cos_y_v": "cos(y_i, v_i)"}


def probes(runs: list[Run]) -> list[dict[str, list[float]]]:
    """For each run, each quantity's mean over the heads, in each layer of the final weights."""
    latest = [read_json(scores.files(run.folder, "similarity", run.steps)[-1]) for run in runs]
    advice = "Run eval/similarity.py on its sweep."
    for run, stored in zip(runs, latest, strict=True):
        if not stored:
            raise UserError(f"{run.folder} is not probed. {advice}")
        if stored["conditions"] != latest[0]["conditions"]:
            raise UserError(f"{run.folder} was not probed as {runs[0].folder.name} was. {advice}")
    return [
        {name: [fmean(heads) for heads in stored["result"][name].values()] for name in QUANTITIES}
        for stored in latest
    ]


def collect(sweep: Path) -> dict[str, Any]:
    """`arms` holds a list of each arm's runs, in the order of their seeds."""
    runs = sorted(read_runs(sweep), key=lambda run: int(run.labels["seed"]))
    tokens, losses = mean_curve(runs)
    arms: dict[str, list[dict[str, Any]]] = {}
    for run, curve, probe in zip(runs, losses.tolist(), probes(runs), strict=True):
        arms.setdefault(run.labels["attn_mode"], []).append({"curve": curve} | probe)
    return {"tokens": tokens.tolist(), "arms": arms}


def stacked(report: Report, arm: str, name: str) -> np.ndarray:
    """(seeds, layers), or (seeds, evaluations) for the curve."""
    return np.array([run[name] for run in report["arms"][arm]])


def margin(report: Report) -> str:
    def share(c: Comparison) -> str:
        tokens = c["tokens_to_baseline"]
        return "not reached" if tokens is None else f"{tokens / c['baseline_tokens']:.0%}"

    rows = {c["arm"]: c for c in report["comparisons"]}
    return loss_table("arm", rows, {"share of the tokens to reach the baseline's loss": share})


def similarity(report: Report) -> str:
    rows = [
        [arm, title, *(with_interval(seeds.tolist(), 2) for seeds in stacked(report, arm, name).T)]
        for arm in report["arms"]
        for name, title in QUANTITIES.items()
    ]
    return table(["arm", "quantity", *(f"layer {i}" for i in range(len(rows[0]) - 2))], rows)


def plot(report: Report, path: Path) -> None:
    """The difference during training, then a panel for each quantity. A thin line is a seed."""

    def lines(ax: Any, x: Any, seeds: np.ndarray, arm: str) -> None:
        colour = plots.colour(list(report["arms"]).index(arm))
        ax.plot(x, seeds.T, color=colour, lw=0.6, alpha=0.5)
        ax.plot(x, seeds.mean(0), color=colour, lw=2, label=f"{arm} (thin lines: seeds)")

    (c,), base = report["comparisons"], report["baseline"]
    with plots.panels(path, 1 + len(QUANTITIES), columns=2) as (first, *others):
        gap = stacked(report, c["arm"], "curve") - stacked(report, base, "curve")
        lines(first, np.array(report["tokens"]) / 1e6, gap, c["arm"])
        first.axhline(0, color="black", lw=0.8)
        first.set(title=f"validation loss minus {base}'s", xlabel="million tokens")
        for ax, (name, title) in zip(others, QUANTITIES.items(), strict=True):
            for arm in report["arms"]:
                seeds = stacked(report, arm, name)
                lines(ax, range(seeds.shape[1]), seeds, arm)
            ax.set(title=title, xlabel="layer")
            ax.locator_params(axis="x", integer=True)
