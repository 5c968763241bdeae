"""Two recipes, seeds in stages, and the one word that comes of them."""

from pathlib import Path

import numpy as np
import pytest

from tests import runs
from tests.false_verdicts import in_stages
from tests.sweeps import SMALL, differing_by, in_process, no_plots, simulate  # noqa: F401
from xsagpt.eval import report
from xsagpt.study import rule
from xsagpt.system.files import read_json
from xsagpt.verdict import command, glance

FLAGS = runs.flags(**SMALL, final_eval_tokens=32, block_size=8)
FLAGS = [flag for flag in FLAGS if not flag.startswith("--learning_rate")]
FLAGS += ["--second_dataset=off", "--confirm=False", "--json=v.json"]
GAIN, HARM = [-0.05, -0.051, -0.049, -0.052], [0.02, 0.021, 0.019, 0.02]
NONE, WIDE = [0.001, -0.001] * 2, [0.03, -0.03] * 2
DOWN, UP = [-0.02, 0.001, -0.015, -0.001], [0.02, -0.001, 0.015, 0.001]


def line(gaps, recipe="plain", copying=(0.0,) * 4):
    c = differing_by(gaps, copying=[copying], parameters=1000)
    c.condition = {"recipe": recipe}
    rule.decide([c], tests=6)
    return c


@pytest.mark.parametrize(
    ("plain", "strong", "word", "lean", "deciding", "clauses"),
    [
        (
            GAIN,
            NONE,
            "better",
            "",
            0,
            "better than a plain transformer; adds nothing to the strong",
        ),
        (GAIN, GAIN, "better", "", 1, "; better than the strong recipe"),
        (GAIN, HARM, "depends", "", 1, "; worse than the strong recipe"),
        (HARM, DOWN, "worse", "", 0, "; leans better on the strong recipe"),
        (DOWN, WIDE, "can't tell", "better", 0, "; can't tell on the strong recipe"),
        (DOWN, UP, "can't tell", "", 1, "leans better on a plain transformer; leans worse"),
    ],
)
def test_one_word_comes_of_two_recipes(plain, strong, word, lean, deciding, clauses):
    lines = [line(plain), line(strong, "strong")]
    assert (glance.word(lines), glance.lean(lines)) == (word, lean)
    assert glance.deciding(lines) is lines[deciding]
    said, table = glance.opening(lines, None, str)
    assert said.startswith(f"idea: {word} (") and clauses in said and table.count("\n") == 3


def test_a_recipe_that_is_withheld_leaves_no_word():
    broken = differing_by(GAIN, withheld="it diverged")
    assert glance.word([line(GAIN), broken]) == ""


def test_only_a_close_answer_gets_more_seeds():
    def is_close(*arguments, **options):
        return rule.is_close(line(*arguments, **options), most=12, tests=6)

    assert is_close(DOWN) and not any(map(is_close, (GAIN, HARM, NONE, WIDE)))
    lost_copying = [0.1, 0.4, 0.15, 0.35]  # too noisy to count yet, and it would overrule the gain
    assert is_close(GAIN, copying=lost_copying) and not is_close(HARM, copying=lost_copying)


def test_looking_twice_more_at_two_recipes_keeps_false_verdicts_rare():
    rng = np.random.default_rng(0)
    false = np.mean([in_stages(rng)[0] in ("better", "worse") for _ in range(600)])
    assert 0.01 < false <= 0.05
    words, seeds = zip(*(in_stages(rng, effect=-2) for _ in range(50)), strict=True)
    assert words.count("better") >= 47 and 8 < np.mean(seeds) < 24


@pytest.mark.slow
def test_each_recipe_stops_when_it_is_clear_and_its_folder_says_the_same(simulate, in_process):
    def loss(s):
        gain = 0.0 if s.value_residual else 0.02 + 0.009 * (-1) ** s.seed
        return 3 - gain * (s.attn_mode == "xsa") + 0.05 * (s.bigram_rows == 0)

    trained = simulate(loss)
    assert command.main(["xsa", *FLAGS]) == 0
    said = read_json(Path("v.json"))
    assert {name: own["seeds"] for name, own in said["recipes"].items()} == {
        "plain": 8,
        "strong": 4,
    }
    assert len(trained) == 24 and (said["verdict"], said["recipe"]) == ("better", "plain")
    first, *_, record, _, last = said["paragraph"].splitlines()
    assert (
        first == "xsa: better (better than a plain transformer; adds nothing to the strong recipe)."
    )
    assert record.startswith("Track record") and last.startswith("To train it large")

    trained.clear()
    assert command.main(["xsa", *FLAGS, "--recipe=plain"]) == 0 and not trained
    assert read_json(Path("v.json"))["p"] == said["p"]
    assert command.main(["sa,bigram_rows=0", *FLAGS]) == 0  # which the plain recipe is already
    assert list(read_json(Path("v.json"))["recipes"]) == ["strong"] and len(trained) == 4

    report.main([root := str(Path(said["report"]).parents[2])])
    plain, strong, _ = read_json(Path(root, "report.json"))["comparisons"]
    assert {"plain": plain, "strong": strong} == said["recipes"]
