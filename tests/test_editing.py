"""What model.py says is what runs, whatever a researcher changes in it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import xsagpt
from tests import runs
from tests.evals import OwnWeights
from tests.models import BACKBONE, lively, tokens
from tests.runs import column, train
from xsagpt import loss as head
from xsagpt import model as network
from xsagpt import ops
from xsagpt.configurator import Settings
from xsagpt.console import UserError
from xsagpt.eval import outliers, similarity
from xsagpt.generate import generate
from xsagpt.kernels import choose
from xsagpt.measure.scoring import loglikelihoods
from xsagpt.model import ATTENTION, GPT, Attention, GPTConfig, Inputs
from xsagpt.rules import Mask, Rules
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


HEADS = {
    "unchanged": lambda self, x: self.lm_head(x)[..., :70],
    "a cap that hardly bites": lambda self, x: 1e3 * (self.lm_head(x)[..., :70] / 1e3).tanh(),
    "scaled in place": lambda self, x: self.lm_head(x)[..., :70].mul_(0.5),
    "a scaled input": lambda self, x: self.lm_head(2 * x)[..., :70],
    "other ids": lambda self, x: self.lm_head(x)[..., 1:71],
    "another weight": lambda self, x: self.lm_head(x)[..., :70] * self.sinks.sum().sigmoid(),
    "a bias": lambda self, x: F.linear(x, self.lm_head.weight, self.lm_head.weight[:, 0])[..., :70],
}


@pytest.mark.parametrize("name", HEADS)
def test_the_loss_follows_an_edited_head_and_skips_negative_targets(name, monkeypatch):
    monkeypatch.setattr(GPT, "logits", HEADS[name])
    monkeypatch.setattr(head, "head_rows", lambda *_: 7)
    model, idx, targets = lively(n_sink=1), tokens(2, 20), tokens(2, 20, seed=3)
    targets[0, :4] = -100
    expected = F.cross_entropy(model(idx)[0].flatten(0, 1), targets.flatten())
    loss = model(idx, targets)[1]
    grads = (torch.autograd.grad(x, list(model.parameters())) for x in (loss, expected))
    assert_close(*grads, rtol=1e-9, atol=1e-12)
    with torch.no_grad():
        assert_close([loss, model(idx, targets)[1]], [expected] * 2, rtol=1e-12, atol=0)
    assert (head.HEADS[model].buffer.numel() > 0) == (name == "unchanged")


def plain_loss(logits, targets, **options):
    return F.cross_entropy(logits, targets, ignore_index=-1, reduction="sum", **options)


LOSSES = {
    "unchanged": GPT.summed_loss,
    "z-loss": lambda _, z, t: plain_loss(z, t) + 1e-4 * z.logsumexp(-1)[t >= 0].square().sum(),
    "smoothed": lambda _, z, t: plain_loss(z, t, label_smoothing=1e-3),
    "halved in place": lambda _, z, t: plain_loss(z, t).mul_(0.5),
    "a learned temperature": lambda self, z, t: plain_loss(z * self.sinks.sum().sigmoid(), t),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_models_own_loss_is_for_training_alone_and_may_be_taken_twice(name, monkeypatch):
    monkeypatch.setattr(GPT, "summed_loss", LOSSES[name])
    monkeypatch.setattr(head, "head_rows", lambda *_: 7)
    model, idx, (targets, others) = lively(n_sink=1).train(), tokens(2, 20), tokens(2, 2, 20)
    targets[0, :4] = -1
    hidden = model.hidden(idx)
    logits, weights = model.logits(hidden).flatten(0, 1), list(model.parameters())
    loss = sum(head.head_loss(model, hidden, t) for t in (targets, others))
    expected = sum(
        LOSSES[name](model, logits, t.flatten()) / (t >= 0).sum() for t in (targets, others)
    )
    found = [[x, *torch.autograd.grad(x, weights, retain_graph=True)] for x in (loss, expected)]
    assert_close(*found, rtol=1e-9, atol=1e-12)
    assert (head.HEADS[model].buffer.numel() > 0) == (name == "unchanged")
    assert_close(model.eval()(idx, targets)[1], plain_loss(logits, targets.flatten()) / 36)


@pytest.mark.parametrize("length", [40, 255, 256])
@pytest.mark.parametrize("window", [None, 30])
def test_dropout_gives_a_map_one_mask_for_all_of_a_wide_value(length, window):
    q, k, half = torch.randn(3, 1, 2, length, 8)
    rules = Rules(Mask(window))
    y, plain = (ops.attention(q, k, half.repeat(1, 1, 1, 2), rules, p) for p in (0.5, 0.0))
    assert_close(y[..., :8], y[..., 8:])
    assert (y - plain).abs().mean() > 0.05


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


def test_recomputing_blocks_changes_nothing_with_state_between_layers():
    settings = BACKBONE | {"attn_mode": "forget", "n_layer": 3, "dropout": 0.1}
    recomputed = train(**settings, activation_checkpointing=True, memory_check=True)
    assert column(recomputed, "loss") == pytest.approx(column(train("b", **settings), "loss"))


def test_an_edited_gaussian_turns_the_hand_written_gradient_off(monkeypatch, capsys):
    def backend(**given):
        config = GPTConfig(**SMALL | {"attn_mode": "local", "block_size": 80} | given)
        return choose.choose_backends(config, torch.device("cpu"), torch.float32, False)[0]

    assert backend() is backend(attn_mode="diff+local+xsa", value_residual=True) is choose.by_hand
    assert backend(window=5) is backend(attn_mode="local+forget") is ops.attention
    assert not capsys.readouterr().err
    plain = network.Gaussian.__call__
    monkeypatch.setattr(network.Gaussian, "__call__", lambda *a: 1.0001 * plain(*a))
    assert backend() is ops.attention
    assert "differs from model.py" in capsys.readouterr().err
