"""Ideas for the MLP, the norm, the block, GPT, the optimisers and the schedule."""

import json
import math
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.testing import assert_close

import xsagpt
from tests import reference, runs
from tests.models import PART_EXAMPLES, lively, tokens
from tests.runs import column, train
from xsagpt import train as trainer
from xsagpt.benchmark.peers import random_batch
from xsagpt.benchmark.subjects import alone
from xsagpt.checks.check import check_model
from xsagpt.configurator import Settings
from xsagpt.model import ATTENTION, GPT, GPTConfig
from xsagpt.system.console import SettingError, UserError
from xsagpt.training.groups import kinds_of, make_optimizer
from xsagpt.training.run import build
from xsagpt.weights import export

NETWORK = ["leaky", "embedding_again", "unet", "value_embeddings", "smear", "moe"]
NETWORK += ["z_loss", "second_target"]
TRAINING = ["normuon", "cautious", "sqrt_decay", "momentum_warmup", "qkv_apart", "gram_muon"]
ALL_AT_ONCE = "+".join(name for name in NETWORK + TRAINING if name != "leaky")
EXACT = {"rtol": 1e-8, "atol": 1e-9}


def plain_hidden(c, w, idx, idea):
    """One sequence, with each idea written into the reference's loop. -> also the MoE's routing."""
    x, earlier, outputs, routing = w["wte.weight"][idx], {}, [], []
    x = first = reference.norm(c, w, "ln_e", x)
    if idea == "smear":
        gate = torch.sigmoid(x @ w["smear_gate.weight"].T)
        x = x + w["smear_share"] * gate * F.pad(x, (0, 0, 1, -1))
    for i in range(c.n_layer):
        own = {name.removeprefix(f"h.{i}."): p for name, p in w.items()}
        if idea == "embedding_again":
            x = x + own["embedding_share"] * first
        if idea == "unet" and c.n_layer - 1 - i < i:
            x = x + own["skip_share"] * outputs[c.n_layer - 1 - i]
        layer = reference.layer_inputs(c, own, i, reference.norm(c, own, "ln_1", x), idx, earlier)
        if idea == "value_embeddings" and (c.n_layer - i) % 2:
            rows = own["attn.value_table.weight"][idx].split(c.head_size, dim=1)
            shares = own["attn.table_share"]
            layer.v = [v + s * row for v, s, row in zip(layer.v, shares, rows, strict=True)]
        x = x + reference.attention(layer)
        normed = reference.norm(c, own, "ln_2", x)
        if idea == "leaky":
            h = normed @ own["mlp.c_fc.weight"].T
            x = x + torch.where(h > 0, h * h, h * h / 4) @ own["mlp.c_proj.weight"].T
        elif idea == "moe":
            added = []
            for token in normed:
                logits = own["mlp.router.weight"] @ token
                best = logits.argsort(descending=True)[:2]
                ys = [own["mlp.c_proj"][e] @ F.gelu(own["mlp.c_fc"][e] @ token) for e in best]
                added.append(logits[best].softmax(0) @ torch.stack(ys))
                routing.append((i, logits.softmax(0), best))
            x = x + torch.stack(added)
        else:
            x = x + reference.mlp(c, own, normed)
        outputs.append(x)
    return reference.norm(c, w, "ln_f", x), routing


@pytest.mark.parametrize("idea", NETWORK)
def test_each_idea_is_its_formula_and_adds_only_to_the_training_loss(idea):
    model, (idx, targets) = lively(idea=idea, n_layer=5), tokens(2, 1, 12)
    w = {name.removeprefix("transformer."): p for name, p in model.named_parameters()}
    hidden, routing = plain_hidden(model.config, w, idx[0], idea)
    head = w["wte.weight"][:70]
    plain = loss = F.cross_entropy(hidden @ head.T, targets[0])
    if idea == "z_loss":
        loss = plain + 1e-4 * (hidden @ head.T).exp().sum(1).log().square().mean()
    if idea == "second_target":
        ahead = hidden[:-1] @ w["two_ahead.weight"].T @ head.T
        loss = plain + 0.3 * F.cross_entropy(ahead, targets[0, 1:])
    for i in range(5 * (idea == "moe")):
        scores, picks = zip(*((s, best) for layer, s, best in routing if layer == i), strict=True)
        load = torch.cat(picks).bincount(minlength=4).double() / 24
        loss = loss + 0.01 / 5 * 4 * load @ torch.stack(scores).mean(0)
    assert_close(model(idx)[0][0], hidden @ head.T, **EXACT)
    assert_close(model(idx, targets)[1], plain, **EXACT)
    assert_close(ours := model.train()(idx, targets)[1], loss, **EXACT)
    weights = list(model.parameters())
    assert_close(torch.autograd.grad(ours, weights), torch.autograd.grad(loss, weights), **EXACT)


@given(
    ideas=st.lists(st.sampled_from(NETWORK[1:]), unique=True, min_size=1),
    mode=st.sampled_from(["sa", "xsa", "diff+gate"]),
    n_sink=st.integers(0, 2),
    document_mask=st.booleans(),
)
def test_any_stack_decodes_from_the_cache(ideas, mode, n_sink, document_mask):
    settings = {"attn_mode": mode, "n_sink": n_sink, "document_mask": document_mask}
    assert_decodes(lively(idea="+".join(ideas), **settings))


def assert_decodes(model):
    idx, cache = tokens(2, 30), model.new_cache()
    with torch.no_grad():
        pieces = [model(piece, cache=cache)[0] for piece in idx.tensor_split([1, 20, 21], 1)]
        assert_close(torch.cat(pieces, 1), model(idx)[0], **EXACT)


def test_a_norm_that_looks_back_decodes_though_a_block_has_two():
    Path("shift.py").write_text(
        "from xsagpt.model import Norm\n"
        "class Shift(Norm):\n"
        "    def forward(self, x, inputs):\n"
        "        x = x + inputs.recent('x', x, 2)[1] + inputs.earlier('x', x, 2)\n"
        "        return super().forward(x, inputs)\n"
    )
    assert_decodes(lively(idea="shift.py", n_sink=1))


@pytest.mark.parametrize("name", PART_EXAMPLES)
def test_the_guides_examples_train(name):
    Path("mine.py").write_text(PART_EXAMPLES[name])
    with_idea = train("a", idea="mine.py", optimizer="muon", max_iters=3)
    assert column(with_idea, "loss") != column(train(optimizer="muon", max_iters=3), "loss")


def test_arms_start_alike_and_a_subclass_of_gpt_has_its_weights_drawn_by_name():
    shape = {"n_layer": 2, "n_head": 2, "n_embd": 64, "vocab_size": 99}
    base = GPT(GPTConfig(**shape), seed=1).state_dict()
    one, both = (
        GPT(GPTConfig(**shape, idea=idea), seed=1).state_dict()
        for idea in ("second_target", "smear+second_target+unet")
    )
    assert all(both[name].equal(weight) for name, weight in (base | one).items())
    assert one["two_ahead.weight"].std().item() == pytest.approx(0.02, rel=0.05)


def updates(idea, gradients):
    """Of one matrix that starts at `start`, with and without weight decay."""
    s = Settings(**runs.TINY, idea=idea, optimizer="muon", weight_decay=0.5).resolved()
    model = GPT(s.model_config(), 0)
    optimizer, p = (
        make_optimizer(model, s, kinds_of(model, s)),
        model.transformer.h[0].mlp.c_fc.weight,
    )
    for gradient in gradients:
        before, p.grad = p.detach().double(), gradient
        optimizer.step()
        yield before, (before - p.detach()) / 0.01


def test_normuon_and_cautious_decay_are_their_formulas():
    gradients, rows = torch.randn(3, 64, 16), 0
    steps = (updates(idea, gradients) for idea in (None, "normuon", "cautious", "normuon+cautious"))
    for (w, moved), *others in zip(*steps, strict=True):
        update = moved - 0.5 * w  # it follows from the gradients alone
        rows = 0.95 * rows + 0.05 * update.square().mean(1, keepdim=True)
        evened = update / rows.sqrt()
        evened *= update.norm() / evened.norm()
        for (w, moved), u, cautious in zip(
            others, (evened, update, evened), (0, 1, 1), strict=True
        ):
            decay = 0.5 * w * ((u * w >= 0) if cautious else 1)
            assert_close(moved, u + decay, atol=1e-4, rtol=0)


def test_adamw_with_a_hook_that_changes_nothing_is_adamw():
    Path("same.py").write_text(
        "from xsagpt.optim import AdamW\n"
        "class Same(AdamW):\n"
        "    def change_update(self, update, state):\n"
        "        return update\n"
    )
    hooked, fused = (column(train(f"out-{idea}", idea=idea), "loss") for idea in ("same.py", None))
    assert hooked == pytest.approx(fused, abs=1e-5)


def test_the_square_root_decay_follows_the_flat_part():
    settings = {"schedule": "wsd", "decay_fraction": 0.5, "lr_decay_iters": 8, "min_lr": 0.0}
    rates = column(train(idea="sqrt_decay", max_iters=8, **settings), "lr")
    assert rates[2:] == pytest.approx([0.01 * (1 - math.sqrt(n / 4)) for n in (0, 0, 0, 1, 2, 3)])


def test_a_warm_up_of_the_momentum_is_torchs_muon_with_that_momentum():
    options = {"first_momentum": 0.35, "momentum_steps": 3}
    s = Settings(**runs.TINY, idea="momentum_warmup", options=options, optimizer="muon").resolved()
    parts = build(s, world := alone(s))
    p, gradients = parts.model.transformer.h[0].mlp.c_fc.weight, []
    parts.optimizer.register_step_pre_hook(lambda *_: gradients.append(p.grad.clone()))
    twin = torch.nn.Parameter(p.detach().clone())
    theirs = torch.optim.Muon([twin], weight_decay=s.weight_decay, adjust_lr_fn="match_rms_adamw")
    for step, momentum in enumerate([0.35, 0.55, 0.75, 0.95, 0.95]):
        rate = trainer.train_step(parts, random_batch(s), step, s, world)["lr"]
        theirs.param_groups[0].update(lr=rate, momentum=momentum)
        twin.grad = gradients[-1]
        theirs.step()
        assert_close(
            parts.optimizer.state[p]["momentum_buffer"], theirs.state[twin]["momentum_buffer"]
        )
    assert_close(p, twin, atol=1e-3, rtol=0)


@pytest.mark.parametrize("idea", ["qkv_apart", "gram_muon+qkv_apart"])
def test_qkv_apart_is_torchs_muon_on_three_matrices(idea):
    settings = {"idea": idea, "optimizer": "muon", "n_kv_head": 1, "weight_decay": 0.0}
    s = Settings(**runs.TINY, **settings).resolved()
    model = GPT(s.model_config(), 0)
    block, rows = model.transformer.h[0], [16, 8, 8]
    weights = block.attn.c_attn.weight, block.mlp.c_fc.weight
    twins = [torch.nn.Parameter(p.detach().clone()) for p in (*weights[0].split(rows), weights[1])]
    for twin in twins:
        twin.grad = torch.randn_like(twin)
    weights[0].grad, weights[1].grad = torch.cat([t.grad for t in twins[:3]]), twins[3].grad
    make_optimizer(model, s, kinds_of(model, s)).step()
    torch.optim.Muon(twins, lr=0.01, weight_decay=0, adjust_lr_fn="match_rms_adamw").step()
    assert_close(torch.cat(weights), torch.cat(twins), atol=2e-4, rtol=0)


@given(
    rows=st.sampled_from([1, 8, 24, 96]),
    columns=st.sampled_from([3, 48, 200]),
    rank=st.sampled_from([0, 1, 4, 200]),  # a low one is where the Gram matrix's rounding grows
    size=st.sampled_from([1e-4, 1.0, 1e4]),
)
def test_gram_muon_is_the_polynomial_of_each_singular_value(rows, columns, rank, size):
    assume(max(rows, columns) >= 2 * min(rows, columns))
    torch.manual_seed(rank)
    matrices = (size * torch.randn(2, rows, rank) @ torch.randn(2, rank, columns)).bfloat16()
    u, values, vh = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True).clamp_min(1e-7)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    s = Settings(idea="gram_muon")
    ((_, idea),) = ATTENTION.classes_of(s)
    found = idea([{"params": [torch.zeros(1)]}], s).orthogonalise(matrices)
    assert_close(found.double(), u * values[:, None] @ vh, atol=0.02, rtol=0)


@pytest.mark.slow
def test_all_at_once_pass_the_check_resume_exactly_and_export():
    settings = {"idea": ALL_AT_ONCE, "attn_mode": "xsa", "optimizer": "muon", "row_beta": 0.5}
    assert check_model(Settings(**runs.TINY, idea=ALL_AT_ONCE).model_config()) == []
    train(**settings, max_iters=3)
    runs.assert_same_run(train(**settings), train("whole", **settings))
    assert json.loads(Path("out/check.json").read_text())["doubt"] == ""
    export.main(["out", "exported"])
    assert xsagpt.load("exported")(tokens(1, 9))[0].equal(xsagpt.load("out")(tokens(1, 9))[0])


def in_job(**settings):
    assert trainer.main(runs.flags(**settings)) == 0


@pytest.mark.slow
@pytest.mark.parametrize("first,second", [("fsdp", "ddp"), ("ddp", "fsdp")])
def test_all_at_once_resume_on_two_processes(first, second):
    Path("mine.py").write_text(
        "import torch\nfrom xsagpt.optim import AdamW\n"
        "class Slow(AdamW):\n"
        "    def change_update(self, update, state):\n"
        "        state['slow'] = 0.9 * state.get('slow', 0) + 0.1 * update\n"
        "        return update + state['slow']\n"
        "    def decay(self, weight, update, rate):\n"
        "        weight.mul_(1 - rate * weight.norm())\n"
    )
    settings = {"idea": f"{ALL_AT_ONCE}+mine.py", "optimizer": "muon", "model_check": False}
    more = {"activation_checkpointing": True, "max_iters": 3}
    runs.run_forked(partial(in_job, **settings, **more, parallel=first), 2)
    runs.run_forked(partial(in_job, **settings, parallel=second), 2)
    single = train("alone", **settings)
    for key in ("loss", "val_loss"):
        assert column("out", key)[-1] == pytest.approx(column(single, key)[-1], abs=2e-3)


@pytest.mark.slow
def test_all_at_once_compiled():
    settings = {"idea": ALL_AT_ONCE, "optimizer": "muon", "model_check": False}
    compiled, eager = (column(train(str(c), compile=c, **settings), "loss") for c in (True, False))
    assert compiled == pytest.approx(eager, abs=2e-3)


HEADER = "import torch\nfrom xsagpt.model import *\nfrom xsagpt.optim import *\n"
MISTAKES = {
    "mine.py, line 6: AttributeError": """class A(MLP):
    def forward(self, x, inputs):
        return self.c_prj(x)""",
    "mine.py, line 6: TypeError": """class A(GPT):
    def training_loss(self, hidden, targets):
        return super().training_loss(hidden)""",
    "mine.py, line 6: NameError": """class A(Muon):
    def decay(self, weight, update, rate):
        weight.mul_(rat)""",
    "line 5: nothing calls `foward`.*mean forward": """class A(Block):
    def foward(self, x, inputs):
        return x""",
    "line 5: nothing calls `weight_decay`.*mean decay": """class A(AdamW):
    def weight_decay(self, weight, update, rate):
        pass""",
    "sees the future": """class A(MLP):
    def forward(self, x, inputs):
        return super().forward(x + x.mean(1, keepdim=True), inputs)""",
    "where the cross-entropy": """class A(GPT):
    def forward(self, idx, targets=None, cache=None):
        logits, loss = super().forward(idx, targets, cache)
        return logits, None if loss is None else 0.9 * loss""",
    "would not resume": """class A(Muon):
    calls = 0
    def change_update(self, update, state):
        self.calls += 1
        return update / self.calls""",
    "learning rate of -": """class A(Schedule):
    def remaining(self, progress):
        return -1.0""",
    "momentum of 1.0 at step 2": """class A(Schedule):
    def momentum(self, step):
        return step / 2""",
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_stops_the_command_before_any_run(message):
    Path("mine.py").write_text(HEADER + MISTAKES[message])
    with pytest.raises((SettingError, UserError), match=message):
        train(idea="mine.py", optimizer="muon")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"idea": "cautious"}, "changes Muon, which is not in use"),
        ({"idea": "momentum_warmup"}, "changes Muon, which is not in use"),
        ({"idea": "qkv_apart", "optimizer": "muon", "mlp_width": 48}, "cannot tell the MLP"),
        ({"attn_mode": "leaky"}, "give it as --idea=leaky"),
        ({"idea": "leaky+moe"}, "`forward` of leaky does not call super"),
        ({"idea": "unet+unet"}, "the same idea twice"),
        ({"idea": "xsa", "attn_mode": "xsa"}, "the same idea twice"),
        ({"idea": "laeky"}, "idea=laeky is not one of .*Did you mean leaky"),
    ],
)
def test_what_cannot_be_meant_is_refused(settings, message):
    with pytest.raises((SettingError, UserError), match=message):
        train(**settings)


def test_a_file_may_hold_a_class_for_each_part():
    Path("both.py").write_text(
        "".join((runs.ROOT / f"ideas/{name}.py").read_text() for name in ("leaky", "gate", "unet"))
    )
    one, apart = lively(idea="both.py"), lively(attn_mode="gate", idea="leaky+unet")
    assert one(tokens(1, 9))[0].equal(apart(tokens(1, 9))[0])
    assert "leaky" not in list(ATTENTION) and "value_embeddings" in list(ATTENTION)


def test_a_muon_idea_is_not_ignored_when_its_file_has_a_schedule_too():
    Path("both.py").write_text(
        "".join((runs.ROOT / f"ideas/{name}.py").read_text() for name in ("cautious", "sqrt_decay"))
    )
    with pytest.raises(SettingError, match="both.py changes Muon, which is not in use"):
        train(idea="both.py")
