"""Against other people's implementations, with weights copied across."""

import sys

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers.models.diffllama import modeling_diffllama as diffllama
from transformers.models.qwen3_next import modeling_qwen3_next as qwen3_next

from tests.models import lively, tokens
from xsagpt.benchmark.peers import neox_model
from xsagpt.configurator import Settings
from xsagpt.model import ATTENTION


def test_sa_is_gpt_neox():
    shape = {"n_layer": 2, "n_head": 4, "n_embd": 32, "block_size": 80, "bias": True}
    ours = lively(torch.float32, **shape, embed_norm=False, vocab_size=257)
    theirs = neox_model(Settings(**shape, tokenizer="bytes")).eval()
    names = {
        "wte": "embed_in",
        "ln_f": "final_layer_norm",
        "h.": "layers.",
        "ln_1": "input_layernorm",
        "ln_2": "post_attention_layernorm",
        "attn.c_attn": "attention.query_key_value",
        "attn.c_proj": "attention.dense",
        "c_fc": "dense_h_to_4h",
        "c_proj": "dense_4h_to_h",
    }
    state = {}
    for name, w in ours.transformer.state_dict().items():
        if "c_attn" in name:  # theirs is ordered by head, then Q, K, V
            w = w.unflatten(0, (3, 4, 8)).transpose(0, 1).flatten(0, 2)
        for old, new in names.items():
            name = name.replace(old, new)
        state[name] = w
    theirs.gpt_neox.load_state_dict(state)
    idx = tokens(2, 80)
    assert_close(ours(idx)[0], theirs(idx).logits[..., :257], atol=1e-4, rtol=0)


def test_diff_is_diffllama():
    model = lively(torch.float32, attn_mode="diff", n_embd=48, n_head=6)
    ours, inputs = model.transformer.h[1].attn, model.inputs_for(tokens(2, 20), None, {})
    config = transformers.DiffLlamaConfig(
        hidden_size=48,
        num_attention_heads=6,
        head_dim=8,
        rms_norm_eps=1e-5,
        attn_implementation="sdpa",
    )
    theirs = diffllama.DiffLlamaAttention(config, layer_idx=1).eval()
    state = {name: w for name, w in ours.state_dict().items() if "lambda" in name}
    for name, w in zip("qkv", ours.c_attn.weight.chunk(3), strict=True):
        state[f"{name}_proj.weight"] = w.view(6, 8, 48)[[0, 2, 4, 1, 3, 5]].flatten(0, 1)
    theirs.load_state_dict(state | {"o_proj.weight": ours.c_proj.weight})
    x, positions = torch.randn(2, 20, 48), torch.arange(20)
    rotary = diffllama.DiffLlamaRotaryEmbedding(config)(x, positions[None])
    causal = torch.full((1, 1, 20, 20), -torch.inf).triu(1)
    expected = theirs(x, rotary, causal)[0]
    assert_close(ours(x, inputs), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("length", "head_dim"), [(1, 8), (50, 8), (150, 64)])
def test_delta_is_qwen3_nexts_rule_token_by_token(length, head_dim):
    ours = sys.modules[ATTENTION["delta"].__module__]
    q, k, v = (torch.randn(2, length, 3, head_dim, requires_grad=True) for _ in range(3))
    g = (-torch.rand(2, length, 3) * torch.tensor([0.01, 0.3, 20])).requires_grad_()
    beta, first = torch.rand(2, length, 3, requires_grad=True), torch.randn(2, 3, *[head_dim] * 2)
    place = torch.arange(1, length + 1).expand(2, -1)
    results = [
        ours.delta_rule(ours.unit(q) / head_dim**0.5, ours.unit(k), v, g, beta, place, first),
        qwen3_next.torch_recurrent_gated_delta_rule(
            q, k, v, g, beta, first, output_final_state=True, use_qk_l2norm_in_kernel=True
        ),
    ]
    assert_close(*results, atol=1e-5, rtol=0)
    weights = [torch.randn_like(t) for t in results[0]]
    gradients = [torch.autograd.grad(r, [q, k, v, g, beta], weights) for r in results]
    assert_close(*gradients, atol=1e-4, rtol=1e-4)
