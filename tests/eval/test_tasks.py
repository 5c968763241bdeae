"""The table of tasks."""

import json
from pathlib import Path

import pytest

from tests.evals import read, write_rows
from tests.runs import train
from tests.vocabularies import letters, saved
from xsagpt.eval import tasks


@pytest.mark.slow
def test_a_task_whose_text_the_tokenizer_loses_has_no_bits_per_byte(capsys):
    write_rows("text.jsonl.gz", [{"text": "ab雪" * 5}])
    task = {"task": "mine", "output_type": "loglikelihood_rolling", "test_split": "train"}
    task |= {"dataset_path": "json", "dataset_kwargs": {"data_files": "text.jsonl.gz"}}
    Path("mine.yaml").write_text(json.dumps(task | {"doc_to_text": "", "doc_to_target": "text"}))
    saved(letters("ab", "<unk>"))
    train("lossy", tokenizer="tokenizer.json", max_iters=0), train("whole", max_iters=0)
    capsys.readouterr()
    tasks.main(["lossy", "whole", "--tasks=mine.yaml"])
    said = capsys.readouterr()
    assert "lossy: the tokenizer drops, changes or does not know 60.0%" in said.err
    assert "| mine bits_per_byte | | | 8.0" in " ".join(said.out.split())


@pytest.mark.slow
def test_tasks_side_by_side_from_local_files(capsys):
    rows = [
        {"goal": f"the {i} cat", "sol1": "sat on", "sol2": "zzq xx", "label": 0} for i in range(6)
    ]
    for split in ("train", "validation"):
        write_rows(f"tasks/piqa/{split}.jsonl.gz", [*rows, rows[0] | {"label": 1}])
    write_rows("tasks/lambada_openai/test.jsonl.gz", [{"text": "the cat sat"}] * 2)
    for mode in ("sa", "local"):
        train(mode, attn_mode=mode, max_iters=20)
    options = ["--task_data=tasks", "--json=t.json", "--tasks=piqa,lambada_openai"]
    tasks.main(["sa", "local", *options])
    said, result = capsys.readouterr(), read("t.json")["local"]
    assert result["results"]["piqa"]["acc_norm,none"] == pytest.approx(6 / 7)
    assert len(result["samples"]["piqa"]) == 7
    assert result["config"]["truncated_requests"] == 14
    assert "| 50.0 | 85.71 ± 28.00 | 85.71 ± 28.00 |" in " ".join(said.out.split())  # 1.96 / 7
    assert "| mean of 2" in said.out
    assert read("sa/eval/tasks-step-20.json")["result"]["scores"]["piqa acc_norm"]["chance"] == 50
