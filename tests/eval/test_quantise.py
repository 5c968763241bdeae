"""Attention logits of few bits, against the dense formula."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests import reference
from tests.evals import OwnWeights, first_layer, write_rows
from tests.models import WITH_EXAMPLES, examples, lively, tokens  # noqa: F401
from tests.runs import train
from xsagpt.eval import quantise
from xsagpt.measure import probes
from xsagpt.model import ATTENTION, Attention


@given(st.integers(2, 8), st.integers(0, 99))
def test_a_row_keeps_its_largest_and_has_so_many_levels(bits, seed):
    z = torch.randn(2000, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    seen = z.abs() < 2
    found, largest = quantise.rounded(z, seen, bits)[seen], z[seen].abs().max()
    assert len(found.unique()) <= 2**bits - 1
    assert_close(found.abs().max(), largest)
    assert (found - z[seen]).abs().max() <= largest / (2**bits - 2) + 1e-12
    assert not quantise.rounded(0 * z, seen, bits).any()


@pytest.mark.parametrize("masks", [{}, {"window": 9, "document_mask": True, "n_kv_head": 2}])
def test_the_output_is_that_of_the_dense_formula(masks):
    model, idx, outputs = lively(n_sink=1, **masks), tokens(1, 80), []
    with torch.no_grad(), quantise.quantised(model, 4), probes.watching(model, outputs.append):
        model(idx)
    layer = first_layer(model, idx)
    for h, v in enumerate(layer.v):
        z = reference.weights(layer, h).log()  # the logits, less a constant for each query
        z = (outputs[0].q[0, h] @ outputs[0].k[0, h].T / 8**0.5).where(z.isfinite(), 0)
        step = z.abs().amax(1, keepdim=True) / 7
        weights = (step * (z / step).round()).where(layer.seen, -torch.inf).softmax(1)
        assert_close(outputs[0].out[0, h], weights @ v)


@pytest.mark.parametrize("variant", WITH_EXAMPLES)
@torch.no_grad()
def test_every_mode_is_rounded_stays_causal_and_is_restored(variant):
    model, idx = lively(**WITH_EXAMPLES[variant], n_sink=1), tokens(1, 70)
    full = model(idx)[0]
    if not any(isinstance(block.attn, Attention) for block in model.transformer.h):
        assert not quantise.measurable(model, idx)
        return
    with quantise.quantised(model, 24):
        assert_close(model(idx)[0], full, atol=1e-4, rtol=0)
    with quantise.quantised(model, 4):
        coarse, cache = model(idx)[0], model.new_cache()
        pieces = [model(part, cache=cache)[0] for part in idx.split([30, 1, 39], 1)]
    assert (coarse - full).abs().max() > 1e-2
    assert_close(torch.cat(pieces, 1), coarse)
    assert model(idx)[0].equal(full)


@pytest.mark.slow
def test_hellaswag_and_the_loss_side_by_side(monkeypatch, capsys):
    row = {"activity_label": "No", "ctx_a": "the", "ctx_b": "cat", "label": "1"}
    row["endings"] = ["zq xx", "sat on", "QQ", "jjj"]
    for split in ("train", "validation"):
        write_rows(f"tasks/hellaswag/{split}.jsonl.gz", [row, row, row, row | {"label": "0"}])
    monkeypatch.setitem(ATTENTION, "own", OwnWeights)
    for mode in ("sa", "diff", "own"):
        train(mode, attn_mode=mode, max_iters=20)
    quantise.main(["sa", "diff", "own", "--task_data=tasks", "--bits=2,16", "--json=a.json"])
    found, said = json.loads(Path("a.json").read_text()), capsys.readouterr().out
    losses = {bits: torch.tensor(own["loss"]) for bits, own in found["diff"].items()}
    assert_close(losses["16"], losses["all"], atol=1e-3, rtol=0)
    assert (losses["2"] - losses["all"]).abs().max() > 1e-3
    assert found["sa"]["16"]["task"] == [1, 1, 1, 0]
    assert "75.0 (30 to 95)" in said
    assert found["own"] == {} and "not measurable" in said
    kept = json.loads(Path("sa/eval/quantise-step-20.json").read_text())["result"]["scores"]
    assert kept["hellaswag (first 4), logits in 16 bits"] == 75
