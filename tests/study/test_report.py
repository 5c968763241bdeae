"""A report's files and plots."""

import csv
import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.backends.backend_agg import RendererAgg
from scipy import stats

from tests.sweeps import (  # noqa: F401
    DRAW,
    PAIR,
    SMALL,
    comparisons,
    drawn,
    edit,
    in_process,
    no_plots,
    run_sweep,
    simulate,
)
from xsagpt.eval import report
from xsagpt.runs import identity
from xsagpt.study import figures, plots, step_times
from xsagpt.study.results import read_runs
from xsagpt.system.console import UserError
from xsagpt.training import work

pytestmark = pytest.mark.usefixtures("in_process")


def test_the_figures_for_a_program_are_those_that_decide(simulate):
    """As with `forget`: a gain on new tokens, though copying takes it back."""
    simulate(lambda s: 3)
    run_sweep(PAIR | {"seed": [1, 2, 3]}, **SMALL, split_repeats=True)
    gains = [-0.031, -0.03, -0.028]
    for seed, gain in enumerate(gains, 1):
        path = Path(f"out/attn_mode=xsa,seed={seed}/metrics.jsonl")
        *rows, last = map(json.loads, path.read_text().splitlines())
        last |= {"new_tokens_loss": 2 + gain, "copying_loss": 1 - gain}
        rows = [*rows, last | {"new_tokens_parts": [2 + gain] * 2}]
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    (c,), test = comparisons(), stats.ttest_1samp(gains, 0)
    assert (c["verdict"], c["decided_by"], c["overall"]["mean"]) == ("better", "new_tokens_loss", 0)
    expected = [np.mean(gains), *test.confidence_interval(), test.pvalue]
    assert [c["margin"], *c["interval"], c["p"]] == pytest.approx(expected)
    text = Path("out/report.md").read_text()
    assert "xsa is better than sa" in text and "can't tell" not in text


def test_labels_stay_text(in_process, monkeypatch):
    drawn = []
    monkeypatch.setattr(figures, "draw", DRAW)
    monkeypatch.setattr(RendererAgg, "draw_text", lambda *a, **k: drawn.append((a[4], k["ismath"])))
    run_sweep({"arm": {"$a_b_c$": {}, "_q|k norm": {"bias": True}}, "$x^$": {"$\\no$": {}}})
    assert comparisons()[0]["arm"] == "_q|k norm"
    assert {"$a_b_c$", "_q|k norm", "$x^$=$\\no$"} <= {text for text, _ in drawn}
    assert not any(math for _, math in drawn)
    page = Path("out/report.md").read_text()
    assert "| `_q\\|k` norm " in page
    assert "| `$a_b_c$` " in page and "![verdict.png]" in page


def test_a_closed_pipe_costs_no_file(in_process, monkeypatch):
    def closed(text):
        raise BrokenPipeError

    run_sweep(PAIR)
    monkeypatch.setattr(figures, "draw", DRAW)
    with monkeypatch.context() as patch, pytest.raises(BrokenPipeError):
        patch.setattr(sys.stdout, "write", closed)
        report.main(["out"])
    assert all(Path("out", name).exists() for name in ("report.md", "report.json", "curves.png"))


def test_csv_and_latex_keep_labels_as_text(simulate):
    simulate(lambda s: 3 - s.bias * s.seed / 7)
    run_sweep({"arm": {"50%_a&b": {}, "=1+1, {x}": {"bias": True}}, "seed": [1, 2]}, **SMALL)
    (c,) = comparisons()
    with open("out/report.csv", newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["arm"], row["baseline"]) == ("'=1+1, {x}", "50%_a&b")
    assert float(row["half_width"]) == pytest.approx(c["overall"]["half_width"])
    latex = Path("out/report.tex").read_text()
    assert r"measure & 50\%\_a\&b & =1+1, \{x\} & difference" in latex
    assert r"$-$0.214 $\pm$" in latex


@pytest.mark.slow
def test_a_variant_that_is_better_per_step_but_slower_takes_more_seconds(simulate, monkeypatch):
    def loss(s):
        worth = s.max_iters / (0.8 if s.attn_mode == "xsa" else 1)
        return 2 + worth**-0.3 + 1e-4 * s.seed * (s.attn_mode == "xsa")

    simulate(loss)
    assert run_sweep(PAIR | {"max_iters": [4, 1, 2], "seed": [1, 2]}, **SMALL) == 0
    monkeypatch.setattr(figures, "draw", DRAW)
    step_times.keep(
        Path("out"), {r: [1 + (r.labels["attn_mode"] == "xsa")] * 3 for r in read_runs(Path("out"))}
    )
    assert (comparisons()[0]["verdict"], comparisons()[0]["time_ratio"]) == ("better", 2)
    (found,) = json.loads(Path("out/report.json").read_text())["scaling"]
    shares = {name: share["value"] for name, share in found["shares"].items()}
    assert shares == pytest.approx({"tokens": 0.8, "flops": 0.8, "seconds": 1.6}, rel=2e-3)
    assert found["trend"]["mean"] > 0 and "160% (" in found["sentence"]
    assert Path("out/scaling.pdf").exists()

    monkeypatch.setattr(figures, "draw", lambda *_: [])
    shutil.rmtree("out/attn_mode=sa,max_iters=4,seed=1")
    comparisons()
    assert (
        "no law is fitted to xsa, because there is no verdict at max_iters=4"
        in Path("out/report.md").read_text()
    )


@pytest.mark.slow
@pytest.mark.parametrize("without", [("xsa",), ("sa", "xsa")])
def test_a_variant_may_claim_no_flops(without, simulate, drawn, monkeypatch, capsys):
    def flops_per_token(config):
        return None if config.attn_mode in without else real(config)

    def loss(s):
        worth = s.max_iters / (0.8 if s.attn_mode == "xsa" else 1)
        return 2 + worth**-0.3 + 1e-4 * s.seed * (s.attn_mode == "xsa")

    real, grid = work.flops_per_token, PAIR | {"max_iters": [1, 2, 4], "seed": [1, 2]}
    simulate(loss)
    run_sweep(grid, **SMALL)
    monkeypatch.setattr(work, "flops_per_token", flops_per_token)
    monkeypatch.setattr(identity, "KNOWN", {})
    monkeypatch.setattr(figures, "draw", DRAW)
    comparisons()
    (found,) = json.loads(Path("out/report.json").read_text())["scaling"]
    assert list(found["shares"]) == ["tokens"]
    assert found["shares"]["tokens"]["value"] == pytest.approx(0.8, rel=2e-3)
    assert not any("FLOPs" in ax.get_xlabel() for ax in drawn["scaling.png"])
    assert re.search(r"max_iters=4`? +\| 4 steps of 32 tokens", Path("out/report.md").read_text())
    run_sweep(grid | {"seed": [3]}, **SMALL, dry_run=True)
    assert f"besides {3 * len(without)} run(s) whose FLOPs are not" in capsys.readouterr().out


def test_the_report_gives_each_arms_decoding_state():
    run_sweep({"attn_mode": ["sa", "mla"]}, **SMALL)
    (found,) = comparisons()
    s = json.loads(Path("out/attn_mode=sa,seed=1337/config.json").read_text())["settings"]
    # For each position, mla keeps its latent and half of one head's key; sa a key and a value.
    numbers = [s["n_embd"] // 2 + s["n_embd"] // s["n_head"] // 2, 2 * s["n_embd"]]
    ours, theirs = found["decoding_state_bytes"]
    assert ours / theirs == numbers[0] / numbers[1]
    assert re.search(rf"{theirs:,} +\| {ours:,} +\| -", Path("out/report.md").read_text())


def test_a_sweep_that_trains_again_sets_its_report_aside(monkeypatch):
    run_sweep(PAIR, **SMALL)
    comparisons()
    run_sweep(PAIR, **SMALL)
    assert Path("out/report.md").exists()
    with pytest.raises(UserError, match="would overwrite"):
        report.main(["out", "--json=out/sweep.json"])
    edit(monkeypatch, "xsa")
    run_sweep(PAIR, **SMALL)
    assert not Path("out/report.md").exists() and Path("out/earlier/1/report.json").exists()


def test_no_legend_lies_over_data():
    with plots.panels("plot.png", 2) as axes:
        for i in range(12):
            axes[i % 2].plot([0, 1], [i, -i], label=f"the arm with number {i}")
    (legend,) = (figure := axes[0].figure).legends
    figure.draw_without_rendering()
    box = legend.get_window_extent()
    assert len(legend.texts) == 12 and not any(box.overlaps(ax.get_tightbbox()) for ax in axes)
    assert 0 <= box.x0 < box.x1 <= figure.bbox.x1


def test_many_arms_keep_their_colours_apart_and_the_labels_whole():
    with plots.panels("plot.png", 3, also_pdf=True) as axes:
        for i in range(20):
            axes[0].plot([0, 1], [i, -i], color=plots.colour(i), label=f"the arm with number {i}")
        axes[0].set(ylabel="validation loss (band: all seeds)")
    (figure := axes[0].figure).draw_without_rendering()
    assert axes[0].yaxis.label.get_window_extent().y1 <= figure.bbox.y1
    assert len({line.get_color() for line in axes[0].lines}) == 20
