"""What a new user types first: the demo, and training on a text file."""

import json
from pathlib import Path

import pytest

from scripts import demo
from tests import runs
from xsagpt import sample, train
from xsagpt.configurator import Settings
from xsagpt.settings.arguments import read_arguments
from xsagpt.training.resolve import settle


@pytest.mark.slow
def test_the_demo_ends_in_one_screen(capsys):
    short = ["--dataset=corpus.jsonl", "--max_iters=3", "--final_eval_tokens=1024", "--jobs=1"]
    assert demo.main([*short, "--eval_tokens=1024", "--device=cpu"]) == 0
    screen = capsys.readouterr().out.partition("6 of 6 cell(s) are finished.")[2]
    assert sum(1 + (len(line) - 1) // 80 if line else 1 for line in screen.split("\n")) <= 30
    assert "  | class Reader:\n  |     def __init__(self" in screen
    (comparison,) = json.loads(Path("out/demo_recipes/report.json").read_text())["comparisons"]
    assert (comparison["arm"], comparison["baseline"]) == ("modern", "paper")
    assert comparison["seeds"] == 3 and comparison["sentence"] in screen
    named = [word for word in screen.split() if word.startswith("out/")]
    assert len(named) == 2 and all(Path(name).is_file() for name in named)
    presets = [word for word in screen.split() if word.startswith("config/")]
    assert presets and all((runs.ROOT / name).is_file() for name in presets)


def test_the_preset_for_fine_tuning_fits_gpt2_and_reads_a_small_file_only_a_few_times():
    s = settle(read_arguments(Settings, ["config/finetune_gpt2.py", "--dataset=corpus.jsonl"], ""))
    assert (s.n_layer, s.n_embd, s.pos_emb, s.tokenizer) == (12, 768, "learned", "gpt2")
    assert s.accumulation(1) == 1
    assert s.max_iters * s.step_tokens < 5 * (0.9 * 100_000 / 4)  # at four bytes a token


def test_a_text_file_is_trained_on_fine_tuned_on_and_sampled_from(capsys):
    Path("my text.txt").write_text("\n".join(runs.documents(400)), "utf-8")
    small = ["--dataset=my text.txt", "--max_iters=2", "--block_size=16", "--eval_tokens=64"]
    scratch = ["--tokenizer=bytes", "--n_layer=1", "--tokens_per_step=128", "--compile=False"]
    assert train.main(["config/cpu_small.py", *small, *scratch]) == 0
    tuned = ["--init_from=out/cpu_small", "--tokens_per_step=32"]
    assert train.main(["config/finetune_gpt2.py", *small, *tuned]) == 0
    capsys.readouterr()
    sample.main(["out/finetune_gpt2", "--start=Once", "--max_new_tokens=5"])
    said = capsys.readouterr().out
    assert said.startswith("Once") and len(said) > len("Once\n")
