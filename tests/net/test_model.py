"""Every entry of ATTENTION against the mathematics."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from tests import reference
from tests.models import WITH_EXAMPLES, examples, lively, tokens  # noqa: F401
from xsagpt import model as network
from xsagpt.benchmark.race import inspect
from xsagpt.model import ATTENTION, GPT, GPTConfig
from xsagpt.net import blocked
from xsagpt.net import loss as head

VARIANTS = WITH_EXAMPLES
variants = pytest.mark.parametrize("variant", VARIANTS)
modes = pytest.mark.parametrize("mode", ATTENTION)
sinks = pytest.mark.parametrize("n_sink", [0, 3])
EXACT = {"rtol": 1e-8, "atol": 1e-9}


def check_against_reference(model, idx, all_matter=True):
    if not set(model.config.attn_mode.split("+")) <= reference.KNOWN:
        pytest.skip("no formula in tests/reference.py; finite differences check its gradients")
    parameters, targets = dict(model.named_parameters()), tokens(*idx.shape, seed=3)
    targets[0, 1:3] = -1
    weights = parameters | dict(model.named_buffers())
    expected = torch.stack([reference.logits(model.config, weights, row) for row in idx])
    expected_loss = F.cross_entropy(expected.flatten(0, 1), targets.flatten(), ignore_index=-1)
    assert_close(model(idx)[0], expected, **EXACT)
    nothing, loss = model(idx, targets)
    assert nothing is None
    assert_close(loss, expected_loss, **EXACT)
    with torch.no_grad():
        assert_close(model(idx, targets)[1], expected_loss, **EXACT)
    ours, theirs = (torch.autograd.grad(x, list(model.parameters())) for x in (loss, expected_loss))
    for name, a, b in zip(parameters, ours, theirs, strict=True):
        assert b.abs().max() > 0 or not all_matter, name
        assert_close(a, b, **EXACT, msg=lambda said, name=name: f"{name}: {said}")


@variants
@pytest.mark.parametrize(("n_sink", "length"), [(0, 9), (3, 261)])  # 261 spans blocks of queries
def test_logits_loss_and_gradients(variant, n_sink, length, monkeypatch):
    monkeypatch.setattr(head, "head_rows", lambda *_: 100)
    model = lively(**VARIANTS[variant], n_sink=n_sink, block_size=length)
    check_against_reference(model, tokens(2, length))


@st.composite
def stacks(draw):
    free = ["xsa", "gate", "local", "forget", "shaw", "alibi", "softcap", "neighbours", "conv"]
    free += ["value_conv", "shared_keys", "temperature"]
    parts = draw(st.lists(st.sampled_from(free), max_size=3, unique=True))
    for rivals in (["diff", "diff2", "half_rope"], ["sink_logit", "sigmoid"]):
        parts += draw(st.lists(st.sampled_from(rivals), max_size=1))
    return "+".join(draw(st.permutations(parts))) or "sa"


@settings(max_examples=120)
@given(
    mode=stacks(),
    length=st.sampled_from([4, 17, 70, 140]),
    chosen=st.fixed_dictionaries(
        {
            "n_sink": st.integers(0, 2),
            "bigram_rows": st.integers(0, 2),
            "n_head": st.sampled_from([2, 6]),
            "n_kv_head": st.sampled_from([None, 1, 2]),
            "head_dim": st.sampled_from([None, 2, 10]),
            "attn_layers": st.sampled_from([None, None, (), (1,), (0, 1)]),
            "local_window": st.sampled_from(["query", "layer", "head", "fixed"]),
            "window": st.sampled_from([None, 1, 5, 66]),
            "pos_emb": st.sampled_from(["rope", "learned", "none"]),
            "rope_base": st.sampled_from([100.0, 640000.0]),
            "norm": st.sampled_from(["layer", "rms"]),
            "norm_eps": st.sampled_from([1e-5, 0.01]),
            "mlp": st.sampled_from(["gelu", "swiglu", "relu2"]),
            "mlp_width": st.sampled_from([None, 7]),
            "gelu": st.sampled_from(["exact", "tanh"]),
            "logit_cap": st.sampled_from([None, 2.0]),
        }
        | dict.fromkeys(["bias", "embed_norm", "tie_head", "xsa_gate"], st.booleans())
        | dict.fromkeys(["qk_norm", "value_residual", "document_mask"], st.booleans())
    ),
)
def test_any_stack_with_any_settings_cached_or_not(mode, length, chosen):
    chosen["xsa_gate"] &= "xsa" in mode
    check_cached_or_not(lively(attn_mode=mode, block_size=140, **chosen), length)


@settings(max_examples=30)
@given(
    mode=st.sampled_from(["delta", "delta", "mla", "mla+gate+forget", "xsa+mla+local", "conv"]),
    length=st.sampled_from([3, 16, 33, 70]),
    chosen=st.fixed_dictionaries(
        {
            "n_layer": st.sampled_from([1, 5]),
            "n_sink": st.integers(0, 2),
            "n_kv_head": st.sampled_from([None, 2]),
            "head_dim": st.sampled_from([4, 20]),
            "pos_emb": st.sampled_from(["rope", "none"]),
        }
        | dict.fromkeys(["bias", "qk_norm", "key_shift"], st.booleans())
        | dict.fromkeys(["value_residual", "document_mask"], st.booleans())
    ),
)
def test_the_other_mixers_with_any_settings(mode, length, chosen):
    if "mla" in mode:
        chosen |= {"n_kv_head": None, "window": 9 if length == 33 else None}
    check_cached_or_not(lively(attn_mode=mode, **chosen), length)


def check_cached_or_not(model, length):
    idx = tokens(2, length)
    check_against_reference(model, idx, all_matter=False)
    cache = model.new_cache()
    with torch.no_grad():
        pieces = [model(piece, cache=cache)[0] for piece in idx.tensor_split([1, length - 1], 1)]
        assert_close(torch.cat(pieces, 1), model(idx)[0], **EXACT)


@variants
@pytest.mark.parametrize("p", [0.0, 0.3])
def test_gradients_match_finite_differences(variant, p):
    model, idx = lively(**VARIANTS[variant], dropout=p, block_size=260).train(), tokens(1, 261)
    direction = [torch.randn_like(w) for w in model.parameters()]

    def loss_at(step):
        moved = copy.deepcopy(model)
        for w, d in zip(moved.parameters(), direction, strict=True):
            w.data += step * d
        torch.manual_seed(5)
        return moved, moved(idx[:, :-1], idx[:, 1:])[1]

    moved, loss = loss_at(0)
    loss.backward()
    slope = sum((w.grad * d).sum() for w, d in zip(moved.parameters(), direction, strict=True))
    assert_close(slope, (loss_at(1e-7)[1] - loss_at(-1e-7)[1]) / 2e-7, rtol=1e-4, atol=1e-6)


def test_blocked_dropout_keeps_the_mean():
    q, k, v = torch.zeros(1, 8, 300, 4), torch.zeros(1, 8, 300, 4), torch.ones(1, 8, 300, 4)
    y = blocked.blocked_attention([q, k, v], 0.5)[0][:, :, 100:]
    assert y.mean().item() == pytest.approx(1, abs=0.01)
    assert y.std() > 0.03


@variants
@sinks
def test_a_prefix_ignores_what_follows(variant, n_sink):
    model, idx = lively(**VARIANTS[variant], n_sink=n_sink), tokens(2, 80)
    whole = model(idx)[0]
    for length in (1, 7, 65):
        other = torch.cat([idx[:, :length], tokens(2, 80 - length, seed=9)], 1)
        assert_close(model(other)[0][:, :length], whole[:, :length], **EXACT)
        assert_close(model(idx[:, :length])[0], whole[:, :length], **EXACT)


@variants
@sinks
@settings(max_examples=4)
@given(cuts=st.sets(st.integers(1, 79), max_size=5))
def test_cached_equals_uncached(variant, n_sink, cuts):
    model, idx = lively(**VARIANTS[variant], n_sink=n_sink), tokens(2, 80)
    cache = model.new_cache()
    with torch.no_grad():
        pieces = [
            model(piece, cache=cache)[0] for piece in idx.tensor_split(sorted({*cuts, 79}), 1)
        ]
        assert_close(torch.cat(pieces, 1), model(idx)[0], **EXACT)
        with pytest.raises(ValueError, match="81 tokens exceed block_size=80"):
            model(idx[:, :1], cache=cache)


@variants
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_stays_close(variant, dtype):
    model, idx = lively(torch.float32, **VARIANTS[variant]), tokens(2, 41)
    results = []
    for mixed in (False, True):
        with torch.autocast("cpu", dtype, enabled=mixed):
            loss = model(idx[:, :-1], idx[:, 1:])[1]
        grads = torch.autograd.grad(loss, list(model.parameters()))
        results.append((loss, torch.cat([g.flatten() for g in grads])))
    assert_close(results[0][0], results[1][0], rtol=0.01, atol=0)
    assert 0 < (results[0][1] - results[1][1]).norm() < 0.15 * results[0][1].norm()


def test_xsa_with_a_zero_value_in_float16():
    attention = lively(torch.float16, attn_mode="xsa").transformer.h[0].attn
    q, k, v = (torch.randn(1, 4, 5, 8, dtype=torch.float16) for _ in range(3))
    v[:, :, 2] = 0
    y = F.scaled_dot_product_attention(*(t.requires_grad_() for t in (q, k, v)), is_causal=True)
    out = attention.change_output(y, v, None)
    out.sum().backward()
    assert all(t.isfinite().all() for t in (out, q.grad, k.grad))
    assert v.grad.isfinite().all()
    assert out[:, :, 0].abs().max() < 1e-3  # the first token sees only itself


def test_positions_survive_a_cast_to_bfloat16():
    model = lively(torch.bfloat16, attn_mode="local", block_size=2048)
    attention, seen = model.transformer.h[0].attn, []
    attention.register_forward_pre_hook(lambda _, args: seen.append(args[1].rope))
    with torch.no_grad():
        model(tokens(1, 1858))
        x = torch.randn(1, 1858, 4, 8).bfloat16()
        expected = reference.turned(model.config, x[0, :, 0].double())[1857]
        assert_close(
            network.rotate(x.float(), seen[0])[0, 1857, 0].double(), expected, rtol=0, atol=1e-5
        )
        attention.local_hidden.weight.copy_(torch.eye(32))  # so that its own output is not rounded
        attention.local_hidden.bias.zero_()
        inputs = model.inputs_for(tokens(1, 1858), None, {})
        inputs.q = inputs.k = x
        centre, width = attention.window(inputs, 1858)
    w = {f"attn.{name}": p.double() for name, p in attention.named_parameters()}
    heads, causal = x[0].double().unbind(1), torch.ones(1858, 1858).tril()
    layer = SimpleNamespace(c=model.config, w=w, q=heads, seen=causal)
    for ours, theirs in zip((centre, width), reference.window(layer), strict=True):
        assert_close(ours[0, :, 1857].double(), theirs[1857], rtol=0, atol=0.01)


@variants
def test_arms_share_their_common_initial_weights(variant):
    shape = {"n_layer": 2, "n_head": 4, "n_embd": 64, "vocab_size": 300}
    base = GPT(GPTConfig(**shape), seed=7).state_dict()
    arm = GPT(GPTConfig(**shape, **VARIANTS[variant], n_sink=2), seed=7).state_dict()
    shared = [name for name, w in base.items() if name in arm and arm[name].shape == w.shape]
    shared = [name for name in shared if "head" not in name]
    assert len(shared) == len(base) - 1 or variant in ("backbone", "mla", "average")
    assert all(torch.equal(arm[name], base[name]) for name in shared)
    other = GPT(GPTConfig(**shape), seed=8).state_dict()
    assert not torch.equal(other["lm_head.weight"], base["lm_head.weight"])
    assert base["lm_head.weight"].shape == (320, 64)
    assert base["transformer.h.1.mlp.c_fc.weight"].std() == pytest.approx(0.02, rel=0.05)
    assert base["transformer.h.1.mlp.c_proj.weight"].std() == pytest.approx(0.01, rel=0.05)


@pytest.mark.parametrize("tie_head", [False, True])
def test_fan_in_starts_from_blocks_that_do_nothing(tie_head):
    shape = {"n_layer": 2, "n_head": 4, "n_embd": 64, "vocab_size": 300, "bigram_rows": 1}
    model = GPT(GPTConfig(**shape, init="fan_in", tie_head=tie_head), seed=7)
    idx, parts = tokens(2, 9), model.transformer
    assert torch.equal(model.hidden(idx), parts.ln_f(parts.ln_e(parts.wte(idx), None), None))
    assert parts.h[0].mlp.c_fc.weight.std().item() == pytest.approx(1 / 8, rel=0.05)
    assert parts.wte.weight.std().item() == pytest.approx(1 / 8 if tie_head else 1, rel=0.05)
    assert model(idx)[0].any() == tie_head


@pytest.mark.parametrize("variant", [*ATTENTION, "sigmoid", "neighbours", "backbone"])
def test_no_square_matrix_and_no_whole_logits(variant, monkeypatch):
    """The largest tensor, inside the custom operators too, only doubles with the length."""

    monkeypatch.setattr(head, "head_rows", lambda *_: 64)
    model = lively(torch.float32, **VARIANTS[variant], block_size=2048, vocab_size=8192, n_head=2)

    def peak(length):
        idx = tokens(1, length)
        return inspect(lambda: model(idx, idx)[1].backward(), torch.device("cpu"))[0]

    peak(8)
    short, long = peak(1024), peak(2048)
    assert short < long < 2.1 * short
    assert long < 4 * 2048 * 2048 * 2  # one layer's maps; the logits would be twice that


@modes
def test_no_host_synchronisation_in_a_micro_step(mode):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(func.__name__.split(".")[0])
            return func(*args, **kwargs or {})

    model, idx, seen = lively(torch.float32, attn_mode=mode), tokens(2, 20), set()
    with Watch():
        model(idx, idx)[1].backward()
    assert "mm" in seen
    assert not seen & {"_local_scalar_dense", "nonzero", "is_nonzero", "masked_select"}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"attn_mode": "diff", "n_head": 3}, "n_head=3 is odd"),
        ({"attn_mode": "xas"}, "attn_mode=xas is not one of sa, xsa"),
        ({"local_window": "wide"}, "local_window=wide"),
        ({"n_head": 5}, "must divide n_embd"),
        ({"head_dim": 7}, "head_dim=7 is odd"),
        ({"attn_layers": (12,)}, "0..11"),
        ({"n_kv_head": 5}, "n_kv_head=5 must divide n_head=12"),
        ({"window": 0}, "window=0 must be positive"),
        ({"attn_mode": "xsa+gat"}, "'gat' is not one of.*Did you mean gate"),
        ({"attn_mode": "xsa+"}, "'' is not one of"),
        ({"attn_mode": "xsa+sa"}, "sa is what the others change"),
        ({"attn_mode": "xsa+gate+xsa"}, "the same idea twice"),
        ({"attn_mode": "diff+diff2"}, "diff and diff2 both replace the whole"),
        ({"attn_mode": "sigmoid+sink_logit"}, "both decide how logits become weights"),
        ({"attn_mode": "xsa+diff", "n_head": 3}, "n_head=3 is odd"),
        ({"xsa_gate": True}, "needs attn_mode=xsa"),
    ],
)
def test_impossible_networks_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        GPTConfig(**given)
