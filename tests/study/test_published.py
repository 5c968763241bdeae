"""The docs' tables of studies come from the files in docs/results."""

import re
import shutil

import numpy as np
import pytest
from scipy import stats

from scripts import draw_results, time_arms, translation_claims
from tests import runs
from tests.sweeps import comparisons, in_process, no_plots, run_sweep  # noqa: F401
from xsagpt.benchmark.race import Result
from xsagpt.system.console import UserError


def test_the_docs_show_what_the_kept_results_say():
    for path, text in draw_results.pages().items():
        assert path.read_text("utf-8") == text, "run python scripts/draw_results.py"


def test_a_table_without_results_is_refused(tmp_path, monkeypatch):
    (tmp_path / "results.md").write_text("<!-- typed -->\n| typed | 1 |\n<!-- end -->\n")
    shutil.copytree(draw_results.DOCS / "results", tmp_path / "results")
    monkeypatch.setattr(draw_results, "DOCS", tmp_path)
    with pytest.raises(UserError, match="nothing for the table typed"):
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


@pytest.mark.usefixtures("in_process")
def test_a_sweeps_arms_are_timed_in_turns(monkeypatch, capsys):
    monkeypatch.setattr(time_arms, "race", race_in_this_process)
    run_sweep({"change": {"none": {}, "untied": {"tie_head": False}}}, max_iters=2)
    assert comparisons()[0]["time_ratio"] is None  # the runs' own times are never given
    time_arms.main(["out"])
    assert comparisons()[0]["time_ratio"] == pytest.approx(2)
    assert re.search(r"change=untied +\| 2\.00", capsys.readouterr().out)


def test_every_link_in_the_docs_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}

    links = re.compile(r"\]\((?!http)([^)#]*)#?([^)]*)\)")
    pages = [runs.ROOT / "README.md", runs.ROOT / "data/README.md", *runs.ROOT.glob("docs/*.md")]
    for page in pages:
        for file, anchor in links.findall(page.read_text("utf-8")):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            assert not anchor or anchor in anchors(target), (page, file, anchor)


def race_in_this_process(setups, *_, **__):
    for setup in setups.values():
        setup()()
    return {name: Result([i + 1.0] * 3) for i, name in enumerate(setups)}
