"""Hiding numbers, and scoring the answers."""

import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.evals import read
from tests.models import lively
from tests.runs import train
from xsagpt.eval import needles
from xsagpt.tokens.tokenizer import Tokenizer


@given(st.sampled_from(needles.DEPTHS), st.integers(0, 99))
def test_needles_lie_whole_at_their_depth(depth, seed):
    numbers, codec = {"Oslo": "1234", "Lima": "5678", "Rome": "9012"}, Tokenizer("bytes")
    context = needles.haystack(codec, [ord("~")] * 400, numbers, 1, depth, random.Random(seed))
    text = codec.decode(token for token, _ in context)
    assert all(text.count(f"of {city} is {n}.") == 1 for city, n in numbers.items())
    assert text[: text.index("Oslo")].count("~") == round(text.count("~") * depth / 100)
    assert len(context) + len(needles.stem("Oslo")) + needles.ANSWER_TOKENS == 400
    replies = (" 1234.", " 5678", " 77", " 12345", " a")
    assert (
        tuple(needles.outcome(r, "Oslo", numbers, text + " 77") for r in replies)
        == needles.OUTCOMES
    )


@pytest.mark.parametrize("shift", [0, 1])
def test_needles_are_scored_by_what_the_model_answers(shift, monkeypatch):
    """A stand-in that reads the number from its context, and one that is off by a digit."""
    fed, codec, real = [], Tokenizer("bytes"), needles.next_logits

    def reader(model, new, cache):
        fed[cache[0].length :] = new
        real(model, new, cache)
        context, _, question = codec.decode(fed).rpartition("\n")
        following = context.partition(question)[2] if question else ""
        letter = following[:1] or "."
        wrong = shift and question.endswith("is ")
        return F.one_hot(torch.tensor(ord("0" if wrong else letter)), 257)

    monkeypatch.setattr(needles, "next_logits", reader)
    model = lively(block_size=200, vocab_size=257)
    options = needles.NeedleOptions(needles=3, asked=2)
    with torch.no_grad():
        found = needles.trial(model, codec, [ord("~")] * 200, 50, options, random.Random(0))
        assert [verdict for verdict, _ in found] == ["nowhere" if shift else "right"] * 2


@pytest.mark.slow
def test_needles_measure_attention_in_the_layers_that_have_it(capsys):
    for name, layers in (("pure", (0, 1)), ("hybrid", (0,))):
        size = {"n_layer": 2, "block_size": 128, "batch_size": 1, "eval_tokens": 128}
        train(name, attn_mode="delta", attn_layers=layers, max_iters=0, **size)
    needles.main(["pure", "hybrid", "--needles=2", "--samples=1", "--json=a.json"])
    said, found = capsys.readouterr(), read("a.json")
    assert said.out.count("not measurable") == 2
    assert all(cell["on filler"] is None and cell["right"] == 0 for cell in found["pure"])
    assert all(0 < cell["attention on answer"] < 1 - cell["on filler"] for cell in found["hybrid"])
