"""What model.py says is what runs, whatever a researcher changes in it."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import xsagpt
from tests import runs
from tests.evals import OwnWeights
from tests.models import lively, tokens
from tests.runs import column, train
from xsagpt.configurator import Settings
from xsagpt.eval import outliers, similarity
from xsagpt.measure.generate import generate
from xsagpt.measure.scoring import loglikelihoods
from xsagpt.model import ATTENTION, GPT, Attention, GPTConfig, Inputs
from xsagpt.net.rules import Mask
from xsagpt.system.console import UserError
from xsagpt.training import costs

SMALL = {"n_layer": 2, "n_head": 2, "n_embd": 16, "vocab_size": 70}


@pytest.fixture
def register(monkeypatch):
    return lambda variant, name="mine": monkeypatch.setitem(ATTENTION, name, variant)


def test_a_head_untied_by_hand_is_counted_and_saved(monkeypatch):
    tied, build = costs.size_of(costs.skeleton(Settings(**runs.TINY))).total, GPT.__init__

    def untied(self, *args):
        build(self, *args)
        self.lm_head.weight = nn.Parameter(self.lm_head.weight.detach().clone())

    monkeypatch.setattr(GPT, "__init__", untied)
    assert costs.size_of(costs.skeleton(Settings(**runs.TINY))).total == tied + 320 * 16
    model = xsagpt.load(train())
    with runs.corpus() as corpus:
        idx = torch.tensor(corpus.validation(80).astype(int))
    assert not model.lm_head.weight.equal(model.transformer.wte.weight)
    assert model(idx[:, :-1], idx[:, 1:])[1].item() == pytest.approx(column("out", "val_loss")[-1])


def test_what_a_variant_sets_is_kept_and_the_rest_is_drawn_by_name(register):
    class Mine(Attention):
        def __init__(self, config, layer):
            super().__init__(config, layer)
            self.a, self.b, self.c = (nn.Linear(16, 64) for _ in range(3))
            self.a.bias.data.fill_(3)
            nn.init.zeros_(self.b.weight)
            nn.init.normal_(self.c.weight, std=2)
            self.eye, self.unset = nn.Parameter(torch.eye(4)), nn.Parameter(torch.Tensor(40, 40))
            self.c_attn.weight.data[:16] = 0

    register(Mine)
    state = torch.get_rng_state()
    model, base = (GPT(GPTConfig(**SMALL, attn_mode=mode), seed=1) for mode in ("mine", "sa"))
    assert torch.get_rng_state().equal(state)
    mine = model.transformer.h[1].attn
    assert (mine.a.bias == 3).all() and not mine.b.bias.any() and not mine.b.weight.any()
    assert mine.eye.equal(torch.eye(4)) and not mine.c_attn.weight[:16].any()
    spreads = [w.std().item() for w in (mine.a.weight, mine.c.weight, mine.unset)]
    assert spreads == pytest.approx([0.02, 2, 0.02], rel=0.1)
    assert mine.c_attn.weight[16:].equal(base.transformer.h[1].attn.c_attn.weight[16:])
    torch.manual_seed(99)
    assert_close(GPT(model.config, seed=1).state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_vector_that_is_given_no_value_is_refused(register):
    class Mine(Attention):
        def __init__(self, config, layer):
            super().__init__(config, layer)
            self.scale = nn.Parameter(torch.empty(3))

    register(Mine)
    with pytest.raises(ValueError, match="attn.scale is given no value"):
        GPT(GPTConfig(**SMALL, attn_mode="mine"))


def test_weights_that_a_variant_computes_itself_are_not_guessed(register):
    register(OwnWeights)
    model, idx = lively(attn_mode="mine", attn_layers=(1,)), tokens(1, 20)
    with torch.no_grad():
        found = similarity.probe(model, idx)
        assert outliers.probe(model, idx)["attention logits"] == {}
    assert (list(found["self_weight"]), list(found["cos_out_v"])) == ([0], [0, 1])


def test_a_variant_that_cannot_decode_is_neither_sampled_nor_scored_from_the_cache(register):
    register(OwnWeights)
    model = lively(attn_mode="mine")
    with pytest.raises(UserError, match="mine cannot decode from the cache"):
        next(generate(model, tokens(1, 3), 1))
    with pytest.raises(UserError, match="mine cannot decode from the cache"):
        loglikelihoods(model, [([1, 2, 3, 4], [5, 6]), ([1, 2, 3, 4], [7, 8])])


@pytest.mark.parametrize(
    "given", [{"window": 4}, {"document_mask": True}, {"attn_mode": "mine+forget"}], ids=str
)
def test_rules_that_a_variant_would_ignore_are_refused(given, register):
    register(OwnWeights)
    with pytest.raises(ValueError, match="OwnWeights.* computes its weights without"):
        lively(**{"attn_mode": "mine"} | given)(tokens(1, 9))


def test_parts_with_one_name_for_two_things_are_refused(register):
    class Mine(Attention):
        def __init__(self, config, layer):
            super().__init__(config, layer)
            self.output_gate = nn.Linear(2, 2)

    register(Mine)
    with pytest.raises(ValueError, match="gate and mine both define `output_gate`"):
        Settings(attn_mode="gate+mine").check()


@pytest.mark.parametrize("parent", ["sa", "diff"])
def test_a_hook_runs_once_whether_or_not_it_calls_super(parent, register):
    class Doubled(ATTENTION[parent]):
        def change_output(self, y, own, inputs):
            return 2 * super().change_output(y, own, inputs)

    register(Doubled)
    x = torch.randn(2, 9, 24, dtype=torch.float64)
    for mine, theirs in (("mine", parent), ("mine+gate", f"{parent}+gate")):
        ours, plain = (
            lively(attn_mode=mode).transformer.h[0].attn
            for mode in (mine, theirs.removeprefix("sa+"))
        )
        ours.load_state_dict(plain.state_dict())
        outputs = [f(x, Inputs(tokens(2, 9), None, Mask(), {})) for f in (ours, plain)]
        assert_close(outputs[0], 2 * outputs[1])


def test_a_variant_that_needs_another_layer_trains_with_the_memory_check(register):
    first = {}

    class Mine(Attention):
        def __init__(self, config, layer):
            super().__init__(config, layer)
            self.layer = layer

        def attend(self, q, k, v, inputs):
            if self.layer == 0:
                first["v"] = v
            return self.softmax(q, k, v + first["v"])

    register(Mine)
    losses = column(train(attn_mode="mine", memory_check=True), "loss")
    assert losses[-1] < losses[0]
