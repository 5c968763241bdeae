"""The split of the loss into copying and new tokens."""

import math
from functools import partial
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import runs
from tests.models import lively
from xsagpt.tasks import copying
from xsagpt.weights.load import SavedModel


def by_hand(logits, tokens):
    """(copying, new tokens) of one sequence, each from its own definition, in float64."""
    copied = new = 0.0
    for i, (token, target) in enumerate(pairwise(tokens)):
        p = logits[i].double().softmax(-1).tolist()
        candidates = {tokens[j + 1] for j in range(i) if tokens[j] == token}
        if target in candidates:
            copied -= math.log(p[target])
        else:
            rest = sum(each for other, each in enumerate(p) if other not in candidates)
            copied -= math.log(rest)
            new -= math.log(p[target] / rest)
    return copied / (len(tokens) - 1), new / (len(tokens) - 1)


@given(st.lists(st.integers(0, 3), min_size=2, max_size=30), st.sampled_from([1, 7, 256]))
def test_the_loss_on_new_tokens_follows_its_definition(tokens, rows):
    model, row = lively(vocab_size=4, n_layer=1), torch.tensor([tokens])
    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(copying, "ROWS", rows)
        found = copying.loss_on_new_tokens(model, row[:, :-1], row[:, 1:]).item()
        assert found == pytest.approx(by_hand(model(row[:, :-1])[0][0], tokens)[1], abs=1e-5)


def test_spending_probability_on_copies_changes_only_the_loss_from_copying():
    tokens = [0, 1, 0, 2, 0, 1, 0, 3]
    model, row = lively(vocab_size=4, n_layer=1), torch.tensor([tokens])
    measure = partial(copying.loss_on_new_tokens, model, row[:, :-1], row[:, 1:])
    plain, logits, lift = measure().item(), model.logits, torch.zeros(7, 4)
    lift[2, 1] = lift[4, [1, 2]] = lift[6, [1, 2]] = 3  # what has followed 0 so far
    model.logits = lambda hidden: logits(hidden) + lift
    assert measure().item() == pytest.approx(plain, abs=1e-6)
    lift[6, 0] = 3  # which is no candidate
    assert measure().item() > plain + 0.01


def test_a_run_records_both_parts():
    runs.train("run", split_repeats=True, block_size=64, eval_tokens=256)
    with runs.corpus(block_size=64) as corpus:
        tokens = torch.tensor(corpus.validation(256).astype(int))
    logits = SavedModel("run").load()(tokens[:, :-1])[0].detach()
    each = [by_hand(*one) for one in zip(logits, tokens.tolist(), strict=True)]
    found = [runs.column("run", key)[-1] for key in ("copying_loss", "new_tokens_loss")]
    assert found == pytest.approx(torch.tensor(each).mean(0).tolist(), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "tie_head"), [("ddp", True), ("fsdp", True), ("fsdp", False)])
def test_two_processes_split_it_as_one_does(layout, tie_head):
    settings = {"split_repeats": True, "tie_head": tie_head, "max_iters": 3}
    runs.run_forked(partial(runs.train_command, parallel=layout, **settings), 2)
    alone = runs.column(runs.train("alone", **settings), "new_tokens_loss")
    assert runs.column("out", "new_tokens_loss") == pytest.approx(alone, abs=1e-4)
