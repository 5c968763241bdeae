"""No command writes its results over a file that it reads."""

import json
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.runs import snapshot, train
from xsagpt.console import UserError
from xsagpt.overwriting import check_outputs

COMMANDS = ["bleu", "hallucination", "outliers", "positions", "quantise", "similarity"]
COMMANDS += ["manyshot", "needles", "tasks"]


def test_each_command_refuses_to_write_over_a_run_or_its_data():
    train(max_iters=0)
    before = snapshot("out") | {"data": Path("corpus.jsonl").read_bytes()}
    for name in COMMANDS:
        command = import_module(f"xsagpt.eval.{name}")
        needed = ["--data=examples"] if name in ("hallucination", "manyshot") else []
        for model in ("out", "out/checkpoints/step-00000000"):
            for target in ("out/config.json", "corpus.jsonl"):
                with pytest.raises(UserError, match=f"--json={target} would overwrite"):
                    command.main([model, f"--json={target}", *needed])
    assert snapshot("out") | {"data": Path("corpus.jsonl").read_bytes()} == before


@pytest.mark.slow
def test_a_task_is_not_written_over_nor_the_data_that_it_names():
    train(max_iters=0)
    Path("rows.jsonl").write_text('{"text": "a"}')
    task = {"task": "mine", "output_type": "loglikelihood_rolling", "test_split": "test"}
    task |= {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}}
    Path("mine.yaml").write_text(json.dumps(task | {"doc_to_text": "", "doc_to_target": "text"}))
    for target in ("mine.yaml", "rows.jsonl"):
        with pytest.raises(UserError, match=f"--json={target} would overwrite"):
            import_module("xsagpt.eval.tasks").main(
                ["out", "--tasks=mine.yaml", f"--json={target}"]
            )


@pytest.mark.parametrize(
    "flags",
    [
        {"data": ("corpus.jsonl",), "outputs": "corpus.jsonl"},
        {"data": ("other", "news"), "outputs": "news/../news/test.1.jsonl"},
        {"calibrate": "link.jsonl", "json": "corpus.jsonl"},
        {"dataset": "corpus.jsonl", "json": "hard.jsonl"},
        {"dataset": "news", "json": "news/test.1.jsonl"},
        {"dataset": "*.jsonl", "plot": "corpus.jsonl"},
        {"dataset": "corpus", "json": "corpus.jsonl"},
        {"task_data": ".", "json": "news/test.1.jsonl"},
    ],
)
def test_an_input_is_known_however_it_is_named(flags):
    Path("news").mkdir()
    Path("news/test.1.jsonl").touch()
    Path("link.jsonl").symlink_to("corpus.jsonl")
    Path("hard.jsonl").hardlink_to("corpus.jsonl")
    with pytest.raises(UserError, match="would overwrite"):
        check_outputs([], SimpleNamespace(**flags))


def test_results_beside_the_inputs_can_be_written_again():
    Path("out").mkdir()
    for name in ("config.json", "test.jsonl", "scores.json", "rulings.json", "plot.png"):
        Path("out", name).write_text("{}")
    outputs = {"json": "out/scores.json", "outputs": "out/rulings.json", "plot": "out/plot.png"}
    check_outputs(["out"], SimpleNamespace(data="out", **outputs))
    with pytest.raises(UserError, match="both name"):
        check_outputs(["out"], SimpleNamespace(json="a.png", plot="./a.png"))


def test_the_benchmark_spares_its_config_file():
    Path("size.py").write_text("n_layer = 1\n")
    with pytest.raises(UserError, match="would overwrite"):
        import_module("xsagpt.bench").main(["size.py", "--json=size.py"])
    assert Path("size.py").read_text() == "n_layer = 1\n"
