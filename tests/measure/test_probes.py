"""What is measured inside attention, against dense formulas."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests import reference
from tests.evals import first_layer
from tests.models import examples, lively, tokens  # noqa: F401
from xsagpt.eval import outliers, similarity
from xsagpt.measure import probes


@pytest.mark.parametrize(
    "mode", ["sa", "xsa", "local", "sink_logit", "forget", "shaw", "alibi", "sigmoid", "conv"]
)
@pytest.mark.parametrize("masks", [{}, {"window": 9, "document_mask": True, "n_kv_head": 2}])
def test_figure_1_against_dense_formulas(mode, masks):
    model, idx = lively(attn_mode=mode, n_sink=2, **masks), tokens(1, 80)
    with torch.no_grad():
        before, found = model(idx)[0], similarity.probe(model, idx)
    assert model(idx)[0].equal(before)
    layer = first_layer(model, idx)
    for h, v in enumerate(layer.v):
        a, unit = reference.weights(layer, h), F.normalize(v[2:])
        expected = {
            "cos_v_v": (unit @ unit.T)[tuple(torch.triu_indices(80, 80, 1))],
            "self_weight": a.diagonal()[3:],
            "cos_y_v": F.cosine_similarity(a @ v, v)[3:],
            "first_token": a[3:, 2],
            "sinks": a[3:, :2].sum(1),
        }
        expected["cos_out_v"] = expected["cos_y_v"] * (mode != "xsa")
        if mode == "local":
            centre, width = (t[3:, h] for t in reference.window(layer))
            expected |= {"window": width, "centre_behind": layer.seen.sum(1)[3:] - 1 - centre}
        for name, values in expected.items():
            assert found[name][0][h] == pytest.approx(values.mean().item(), abs=1e-9), name


def test_attention_shares_use_diffs_own_map():
    model, idx, shares = lively(attn_mode="diff"), tokens(1, 12), []
    spans, cache = torch.tensor([1, 1, 0, 0, 0, 2, 1, 1, 1, 2, 2, 2]), model.new_cache()
    with torch.no_grad():
        model(idx[:, :-1], cache=cache)
        with probes.watching(
            model, lambda seen: shares.append(probes.attention_shares(seen, spans))
        ):
            model(idx[:, -1:], cache=cache)
        lam = model.transformer.h[0].attn.lambdas()[0]
    maps = torch.stack([reference.weights(first_layer(model, idx), h)[-1] for h in range(4)])
    mixed = ((maps[0::2] - lam * maps[1::2]) / (1 - lam)).mean(0)
    assert_close(shares[0], torch.stack([mixed[spans == kind].sum() for kind in (0, 1)]))


def test_magnitudes():
    values, stream = torch.randn(20_001).exp() * torch.randn(20_001).sign(), outliers.Magnitudes()
    for part in values.split(77):
        stream.add(part)
    found, exact = stream.summary(), values.abs().sort(descending=True).values
    assert [found[f"top {rank}"] for rank in (1, 3, 100)] == exact[[0, 2, 99]].tolist()
    assert found["median"] == pytest.approx(exact[10_000].item(), rel=0.002)
