"""The docs' tables of studies come from the files in docs/results."""

from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from scripts import draw_results, study_tables, time_arms, translation_claims
from tests import runs
from tests.test_study import in_process, no_plots, run_sweep  # noqa: F401
from xsagpt.arguments import find_config, read_config
from xsagpt.benchmark.race import Result
from xsagpt.console import UserError
from xsagpt.eval import report, similarity
from xsagpt.files import read_json, write_json


def test_the_docs_show_what_the_kept_results_say():
    for path, text in draw_results.pages().items():
        assert path.read_text("utf-8") == text, "run python scripts/draw_results.py"


def test_a_table_without_results_is_refused(tmp_path, monkeypatch):
    (tmp_path / "results.md").write_text("<!-- leaderboard -->\n| typed | 1 |\n<!-- end -->\n")
    monkeypatch.setattr(draw_results, "DOCS", tmp_path)
    with pytest.raises(UserError, match="nothing for the table leaderboard"):
        draw_results.pages()


def test_a_contrast_pairs_the_seeds_and_keeps_its_signs():
    losses = {
        "sa": {"1": 5.0, "2": 7.0},
        "local": {"2": 6.0, "1": 4.5},
        "sa_one_head": {"1": 8.0, "2": 9.0},
        "local_one_head": {"1": 7.75, "2": 9.5},
    }
    contrast = "local - sa - local_one_head + sa_one_head"
    assert translation_claims.by_seed(losses, contrast, lambda loss: loss) == [-0.25, -1.5]


def test_bold_allows_for_the_other_rows():
    clear, marginal, noise = [1.0, 1.01, 0.99], [1.0, 1.35, 0.65], [1.0, -1.0, 0.1]
    assert 0.025 < stats.ttest_1samp(marginal, 0).pvalue < 0.05
    low, high = stats.ttest_1samp(marginal, 0).confidence_interval()
    cell = f"{np.mean(marginal):+.2f} ± {(high - low) / 2:.2f}"
    assert translation_claims.signed([marginal], 2) == [f"**{cell}**"]
    together = translation_claims.signed([clear, marginal, noise], 2)
    assert [text.startswith("**") for text in together] == [True, False, False]


def test_the_study_of_ingredients_ends_at_the_modern_recipe_but_for_muon():
    *_, (_, study) = read_config(find_config("study/ingredients"))
    first, *_, last = study["grid"]["recipe"].values()
    assert first == {}
    assert last | {"optimizer": "muon"} == read_config(find_config("base/modern"))[-1][1]


def test_a_step_time_is_a_ratio_within_rounds():
    drifting = [1.0, 2.0, 4.0, 8.0, 16.0]
    slower = [1.5, 3.0, 6.0, 12.0, 24.0]
    times = {"change=none": drifting, "change=wide": slower}
    study = {"compare": "change", "baseline": "none", "step_seconds": times}
    assert study_tables.step_time(study, {"arm": "wide"}) == "1.50 (1.50 to 1.50)"


@pytest.mark.usefixtures("in_process")
def test_a_study_is_kept_only_when_it_is_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(draw_results, "DOCS", tmp_path)
    monkeypatch.setattr(time_arms, "race", race_in_this_process)
    (tmp_path / "results").mkdir()
    folder = Path("modern_ablation")
    grid = {"change": {"none": {}, "untied": {"tie_head": False}}, "seed": [1, 2]}
    run_sweep(grid, max_iters=2, out_dir=str(folder))
    with pytest.raises(UserError, match="Run eval/report"):
        draw_results.keep(folder)
    report.main([str(folder)])
    with pytest.raises(UserError, match="Run scripts/time_arms"):
        draw_results.keep(folder)
    time_arms.main([str(folder)])
    draw_results.keep(folder)
    shown = study_tables.ablation(draw_results.kept([folder.name])[folder.name])
    losses = [runs.column(folder / f"change=untied,seed={n}", "val_loss")[-1] for n in (1, 2)]
    assert f"{np.mean(losses):.3f}" in shown and "2.00 (2.00 to 2.00)" in shown

    whole = read_json(folder / "report.json")
    whole["comparisons"].append(whole["comparisons"][0] | {"by_seed": {"1": [5.0, 5.0]}})
    write_json(folder / "report.json", whole)
    with pytest.raises(UserError, match="some seeds of untied have not finished"):
        draw_results.keep(folder)


def cells_of(table):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()]


@pytest.fixture
def docs(tmp_path, monkeypatch, in_process):  # noqa: F811
    monkeypatch.setattr(draw_results, "DOCS", tmp_path / "docs")
    (tmp_path / "docs/results").mkdir(parents=True)
    return tmp_path / "docs"


def publish(docs, sweep, table):
    """The rows of a table, drawn once the sweep's folder is gone."""
    report.main([sweep])
    draw_results.keep(Path(sweep))
    Path(sweep).rename("lost")
    (docs / "page.md").write_text(f"<!-- {table} -->\n<!-- end -->")
    draw_results.main([])
    return [row for row in cells_of((docs / "page.md").read_text()) if row][2:]


def final(cell):
    return np.array([runs.column(Path(f"lost/{cell},seed={n}"), "val_loss")[-1] for n in (1, 2)])


def test_a_stack_is_held_against_the_same_without_xsa(docs):
    grid = {"attn_mode": ["sa", "xsa", "gate", "xsa+gate"], "seed": [1, 2]}
    tune = {"learning_rate": [0.01, 0.02]}
    run_sweep(
        grid, max_iters=3, tune=tune, tune_seeds=[9], tune_extensions=0, out_dir="leaderboard"
    )
    ((arms, _, _, difference, _),) = publish(docs, "leaderboard", "stacks")
    expected = (final("attn_mode=xsa+gate") - final("attn_mode=gate")).mean()
    against_sa = (final("attn_mode=xsa+gate") - final("attn_mode=sa")).mean()
    assert arms == "xsa+gate against gate"
    assert difference.split()[0] == f"{expected:+.3f}" != f"{against_sa:+.3f}"
    assert (docs / "img/leaderboard.png").exists()


def test_the_stacks_verdicts_allow_for_each_other():
    def verdicts(*ps):
        arm = {"baseline": "gate", "verdict": "worse", "notes": [], "loss": 3.0}
        found = [
            arm
            | {"arm": str(p), "baseline_loss": p, "overall": {"mean": 1, "half_width": 1, "p": p}}
            for p in ps
        ]
        return [row[-1] for row in cells_of(study_tables.stacks({"stacks": found}))[2:]]

    assert verdicts(0.04) == ["worse"]
    assert verdicts(0.04, 0.03) == ["can't tell", "can't tell"]


def test_the_ladder_is_shown_smallest_first(docs):
    grid = {"attn_mode": ["sa", "xsa"], "n_embd": [64, 16, 32], "seed": [1, 2]}
    run_sweep(grid, max_iters=3, out_dir="ladder_laptop")
    rows = publish(docs, "ladder_laptop", "ladder")
    assert [row[0] for row in rows] == [f"xsa, n_embd {width}" for width in (16, 32, 64)]
    for width, (_, loss, _, difference, *_) in zip((16, 32, 64), rows, strict=True):
        sa, xsa = (final(f"attn_mode={arm},n_embd={width}") for arm in ("sa", "xsa"))
        assert loss == f"{sa.mean():.3f}" and difference.startswith(f"{(xsa - sa).mean():+.3f}")


def test_a_shared_row_is_left_out_and_the_change_runs_from_the_first_to_the_last(docs):
    grid = {"attn_mode": ["sa", "xsa"], "n_sink": [0, 1, 4], "seed": [1, 2]}
    run_sweep(grid, max_iters=3, learning_rate=0.05, out_dir="laptop_sinks")
    rows = publish(docs, "laptop_sinks", "sinks")
    gaps = {
        n: final(f"attn_mode=xsa,n_sink={n}") - final(f"attn_mode=sa,n_sink={n}") for n in "014"
    }
    assert [(row[0], row[3].split()[0]) for row in rows] == [
        (n, f"{gaps[n].mean():+.3f}") for n in "14"
    ]
    low, high = stats.ttest_rel(gaps["4"], gaps["0"]).confidence_interval()
    change = f"{(low + high) / 2:+.3f} ± {(high - low) / 2:.3f}"
    assert f"0 to 4, the difference changes by {change}" in (docs / "page.md").read_text("utf-8")
    assert (docs / "img/ablations.png").exists()


def test_the_long_study_keeps_its_curves_and_its_probes(docs):
    run_sweep({"attn_mode": ["sa", "xsa"], "seed": [2, 1]}, max_iters=3, out_dir="laptop_long")
    report.main(["laptop_long"])
    with pytest.raises(UserError, match="Run eval/similarity"):
        draw_results.keep(Path("laptop_long"))
    similarity.main(["laptop_long", "--samples=2"])
    similarity.main(["laptop_long/attn_mode=xsa,seed=2", "--samples=1"])
    with pytest.raises(UserError, match="xsa,seed=2 was not probed as"):
        draw_results.keep(Path("laptop_long"))
    similarity.main(["laptop_long", "--samples=2", "--json=heads.json"])
    rows, heads = publish(docs, "laptop_long", "long_similarity"), read_json(Path("heads.json"))
    kept = read_json(docs / "results/laptop_long.json")
    for arm in ("sa", "xsa"):
        (shown,) = (row[2] for row in rows if row[:2] == [arm, "cos(y_i, v_i)"])
        probed = [heads[f"attn_mode={arm},seed={n}"]["cos_y_v"]["0"] for n in (1, 2)]
        assert shown.split()[0] == f"{np.mean(probed):.2f}"
        assert [run["curve"][-1] for run in kept["arms"][arm]] == list(final(f"attn_mode={arm}"))
    assert (docs / "img/laptop_long.png").exists()


def test_a_speed_up_is_the_inverse_of_a_share_and_a_missing_one_is_explained():
    trend = {"mean": 0.01, "half_width": 0.002}
    shares = {key: {"value": 0.8, "low": 0.5, "high": None} for key in ("parameters", "flops")}
    scaling = [
        {"arm": "diff", "trend": trend, "shares": shares, "sentence": "A gain."},
        {"arm": "xsa", "trend": trend, "shares": {}, "sentence": "The loss does not fall."},
    ]
    table, reason = study_tables.ladder_laws({"baseline": "sa", "scaling": scaling}).split("\n\n")
    _, diff, xsa = zip(*cells_of(table)[3:], strict=True)
    assert diff == ("80% (at least 50%)", "not given", "1.25 (at most 2.00)", "not given")
    assert set(xsa) == {"not given"} and reason == "The loss does not fall."


def race_in_this_process(setups, *_, **__):
    for setup in setups.values():
        setup()()
    return {name: Result([i + 1.0] * 3) for i, name in enumerate(setups)}
