"""Scoring from a shared cache, against each sequence on its own."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.models import lively
from xsagpt.eval import manyshot, needles
from xsagpt.measure import scoring
from xsagpt.model import ATTENTION, Attention
from xsagpt.tokens.tokenizer import Tokenizer

modes = pytest.mark.parametrize("mode", ATTENTION)
some_tokens = st.lists(st.integers(0, 2), min_size=1, max_size=12)


@modes
@given(st.lists(st.tuples(some_tokens, st.lists(some_tokens, min_size=1, max_size=4)), max_size=8))
def test_shared_contexts_score_as_each_pair_alone(mode, questions):
    model = lively(attn_mode=mode, n_sink=1, block_size=16, vocab_size=3, local_window="layer")
    pairs = [(context, answer) for context, answers in questions for answer in answers]
    results, truncated = scoring.loglikelihoods(model, pairs)
    assert truncated == sum(len(context + answer) > 17 for context, answer in pairs)
    for (context, answer), (score, greedy) in zip(pairs, results, strict=True):
        log_p = model(torch.tensor([(context + answer)[-17:-1]]))[0][0, -len(answer) :].log_softmax(
            1
        )
        assert score == pytest.approx(log_p[range(len(answer)), answer].sum().item(), abs=1e-4)
        assert greedy == (log_p.argmax(1).tolist() == answer)


class Recurrent(Attention):
    """Adds a decaying sum of the values. Its state is no row of positions that could be cut."""

    def change_output(self, y, own, inputs):
        kept = inputs.cache.buffers if inputs.cache else {}
        sums = [kept.get("state", 0)]
        for v in own.unbind(2):
            sums.append(0.9 * sums[-1] + v)
        kept["state"] = sums[-1]
        return y + torch.stack(sums[1:], 2)


@pytest.mark.parametrize("mode", ["recurrent", "delta", "mla", "conv"])
@pytest.mark.parametrize("script", [needles, manyshot, scoring])
@torch.no_grad()
def test_a_recurrent_state_scores_as_with_a_fresh_cache(script, mode, monkeypatch):
    monkeypatch.setitem(ATTENTION, "recurrent", Recurrent)
    model, codec = lively(attn_mode=mode, block_size=150, vocab_size=257), Tokenizer("bytes")
    fed, checked = [], []

    def fresh(ids):
        return model(torch.tensor([ids]))[0][0, -1]

    def compared(model, new, cache):
        fed[cache[0].length :] = new
        checked.append(logits := scoring.next_logits(model, new, cache))
        assert_close(logits, fresh(fed))
        return logits

    if script is scoring:
        found, _ = scoring.loglikelihoods(model, [([1, 2, 3, 4], [i, 9]) for i in (5, 6)])
        for i, (score, _) in zip((5, 6), found, strict=True):
            first, second = (fresh(ids).log_softmax(0) for ids in ([1, 2, 3, 4], [1, 2, 3, 4, i]))
            assert score == pytest.approx((first[i] + second[9]).item(), abs=1e-4)
        return
    monkeypatch.setattr(script, "next_logits", compared)
    if script is needles:
        options = needles.NeedleOptions(needles=2, asked=2)
        list(needles.trial(model, codec, [ord("~")] * 150, 50, options, random.Random(0)))
    else:
        manyshot.answers(model, codec, ["x", "y"], [("a", "x")], [("b", "y"), ("c", "x")])
    assert len(checked) >= 3  # the context and two questions
