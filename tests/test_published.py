"""The docs' tables of studies come from the files in docs/results."""

import numpy as np
import pytest
from scipy import stats

from scripts import draw_results, translation_claims
from xsagpt.console import UserError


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
