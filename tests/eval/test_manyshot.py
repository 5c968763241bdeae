"""Classification from demonstrations."""

import pytest
import torch
import torch.nn.functional as F

from tests.evals import read, write_rows
from tests.models import lively, tokens
from tests.runs import train
from xsagpt.eval import manyshot


@pytest.mark.parametrize(("learns", "accuracy"), [(True, [0.25, 1]), (False, [0.25, 0.25])])
def test_many_shot_accuracy_is_that_of_what_the_model_answers(learns, accuracy, monkeypatch):
    """A stand-in that copies the label of a like demonstration, and one that ignores them."""
    fed = []

    def learner(model, new, cache):
        fed[cache[0].length :] = new
        cache[0].length = len(fed)
        shown, _, asked = bytes(fed[1:]).decode().rpartition("Text:")
        letter = shown.partition(asked)[2][:1] if learns else ""
        return F.one_hot(torch.tensor(ord(letter or shown.partition("Label: ")[2][:1] or ".")), 257)

    train(block_size=128, batch_size=1, max_iters=0)
    for split in ("train", "test"):
        pairs = zip("abcd", ("x", "y", "zp", "w"), strict=True)
        write_rows(f"icl/{split}.jsonl.gz", [{"text": a, "label_text": b} for a, b in pairs])
    monkeypatch.setattr(manyshot, "next_logits", learner)
    manyshot.main(["out", "--data=icl", "--shots=1,4", "--orders=2", "--json=a.json"])
    assert read("a.json")["models"]["out"]["accuracy"] == accuracy
    kept = read("out/eval/manyshot-step-0.json")["result"]["scores"]
    assert kept["icl, 4 shot(s)"] == 100 * accuracy[-1]


def test_constrained_decoding_is_greedy_among_the_labels():
    model, options = lively(), {"a": [1, 2, 3, 9], "b": [1, 2, 4, 5, 9], "c": [1, 2, 4, 6, 9]}

    def prefers(context, one, other):
        logits = model(torch.tensor([context]))[0][0, -1]
        return logits[one] > logits[other]

    chosen = set()
    for context in tokens(40, 5).tolist():
        second = "b" if prefers([*context, 1, 2, 4], 5, 6) else "c"
        chosen.add(label := manyshot.choose(model, context, options, model.new_cache()))
        assert label == ("a" if prefers([*context, 1, 2], 3, 4) else second)
    assert len(chosen) > 1
