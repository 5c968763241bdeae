"""A command writes its results over an earlier result, and over nothing else."""

import json
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.runs import snapshot, train
from xsagpt.system.console import UserError
from xsagpt.system.overwriting import check_outputs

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
        {"data": ("other", "news[1]"), "outputs": "news[1]/../news[1]/test.1.json"},
        {"calibrate": "link.json", "json": "rows.json"},
        {"dataset": "rows.json", "json": "hard.json"},
        {"dataset": "rows.json", "json": "link.json"},
        {"dataset": ".", "json": "news[1]/test.1.json"},
        {"dataset": "r*.json", "json": "rows.json"},
        {"dataset": "*.jsonl", "plot": "corpus.jsonl"},
        {"json": "corpus.jsonl"},
        {"json": "another/config.json"},
    ],
)
def test_an_input_is_known_however_it_is_named(flags):
    for name in ("news[1]/test.1.json", "rows.json", "another/config.json"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("[]")
    Path("link.json").symlink_to("rows.json")
    Path("hard.json").hardlink_to("rows.json")
    with pytest.raises(UserError, match="would overwrite"):
        check_outputs([], SimpleNamespace(**flags))


def test_a_runs_own_data_is_an_input_though_no_flag_names_it():
    Path("corpus.jsonl").rename("corpus.json")
    train("sweep/run", dataset="corpus.json", max_iters=0)
    for model in ("sweep", "sweep/run", "sweep/run/checkpoints/step-00000000"):
        with pytest.raises(UserError, match="would overwrite an input"):
            check_outputs([model], SimpleNamespace(json="corpus.json"))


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
