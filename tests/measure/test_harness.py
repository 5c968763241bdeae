"""Our back end for lm-eval, against its own; and tasks' data from local files."""

import json
from pathlib import Path

import pytest

import xsagpt
from tests import runs
from tests.evals import write_rows
from tests.llamas import chat_model, edit_config, pretrained
from tests.runs import train
from tests.vocabularies import byte_fallback, saved
from xsagpt.measure.examples import read_split
from xsagpt.system.console import UserError
from xsagpt.tokens.tokenizer import Tokenizer
from xsagpt.weights import export
from xsagpt.weights.load import SavedModel


def test_requests_are_answered_as_lm_evals_hf_back_end_does():
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    from xsagpt.measure.harness import Harnessed

    export.main([str(train(attn_mode="xsa", block_size=64, max_iters=40)), "exported"])
    ours = Harnessed(xsagpt.load("out"), Tokenizer("bytes"))
    theirs = HFLM("exported", trust_remote_code=True, device="cpu", batch_size=2)
    passage = " ".join(runs.documents(40))[:3000]
    asked = {
        "loglikelihood": [(passage, " cat"), ("", "No. 1"), ("the cat ", "sat"), ("a", " b")],
        "loglikelihood_rolling": [(passage,), ("short",)],
        "generate_until": [(passage, {"until": ["\n", "d"], "max_gen_toks": 20})],
    }
    for kind, requests in asked.items():
        instances = [Instance(kind, {}, arguments, 0) for arguments in requests]
        for a, b in zip(
            getattr(ours, kind)(instances), getattr(theirs, kind)(instances), strict=True
        ):
            assert a == (b if isinstance(b, str) else pytest.approx(b, rel=1e-5))
    assert ours.truncated == 2


@pytest.mark.parametrize("kind", ["chat", "byte fallback"])
def test_other_peoples_models_are_scored_as_lm_evals_hf_back_end_does(kind):
    """Both tokenizers begin a text with a token of their own, so a rolling request gets two."""
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    from xsagpt.measure.harness import Harnessed

    if kind == "chat":
        chat_model(["A", "B", "<|im_end|>", "C", "<|eom|>", "Z", "Z"])
    else:
        pretrained(vocab_size=330), saved(byte_fallback(), "theirs/tokenizer.json")
        edit_config("tokenizer_config.json", bos_token="<s>", eos_token="</s>")
    edit_config("tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    source = SavedModel("theirs")
    ours, theirs = Harnessed(source.load(), source.codec), HFLM("theirs", device="cpu")
    asked = {
        "loglikelihood": [("the cat", " sat"), ("", "No. 1")],
        "loglikelihood_rolling": [("the cat sat " * 40,), ("Zoë",)],
        "generate_until": [("A", {"until": ["\n"], "max_gen_toks": 9})],
    }
    for name, requests in asked.items():
        instances = [Instance(name, {}, arguments, 0) for arguments in requests]
        for a, b in zip(*(getattr(lm, name)(instances) for lm in (ours, theirs)), strict=True):
            assert a == (b if isinstance(b, str) else pytest.approx(b, rel=1e-5))


def test_task_data_reaches_the_task_as_it_was_written():
    from xsagpt.measure.harness import as_dataset

    good = {"goal": "2024-01-02", "choices": {"text": ["b", "c"]}, "note": None, "id": 1}

    def loaded(*parts):
        for i, rows in enumerate(parts):
            write_rows(f"task/test.{i}.jsonl.gz", rows)
        return as_dataset(read_split(Path("task"), "test"), "{{goal}} {{choices.text}}")

    for bad, message in (
        ({"goal": None}, "line 3: goal is null"),
        ({"choices": {"text": ["b", None]}}, "line 3: choices.text is null"),
        ({"goal": 7}, "goal are not all of one type"),
    ):
        with pytest.raises(UserError, match=message):
            loaded([good, good, good | bad])
    Path("task/test.0.jsonl.gz.bak").write_text("{}")
    data = loaded([good], [good | {"goal": "2025-03-04", "note": "unread", "id": "two"}])
    assert list(data["goal"]) == ["2024-01-02", "2025-03-04"]


@pytest.mark.slow
@pytest.mark.parametrize("label", ["0", 1.0, -1, 2])
def test_an_answer_that_names_no_choice_is_refused(label):
    from xsagpt.measure.harness import load_tasks

    write_rows("rows.jsonl.gz", [{"goal": "a", "choices": ["b", "c"], "label": label}])
    task = {"task": "mine", "output_type": "multiple_choice", "test_split": "train"}
    task |= {"dataset_path": "json", "dataset_kwargs": {"data_files": "rows.jsonl.gz"}}
    task |= {"doc_to_text": "goal", "doc_to_choice": "choices", "doc_to_target": "label"}
    Path("mine.yaml").write_text(json.dumps(task))
    message = "answer of its first example" if label == 2 else f"mine has the answer {label!r}"
    with pytest.raises(UserError, match=message):
        load_tasks(["mine.yaml"], None)
