"""The CPU's kernels for short sequences and small heads, against the formulas in float64."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from xsagpt.kernels import cpu, folded
from xsagpt.kernels.choose import choose_backends
from xsagpt.kernels.cpu_head import CPUHead
from xsagpt.model import GPTConfig
from xsagpt.net import ops
from xsagpt.net.rules import Mask, Rules

pytestmark = pytest.mark.skipif(not cpu.is_faster(1), reason="needs AVX2")
B, H, D = 2, 2, 16


def share(log_sum):
    return (log_sum - 1).sigmoid()


@settings(max_examples=30)
@given(
    T=st.integers(1, 100),
    window=st.none() | st.integers(1, 70),
    documents=st.booleans(),
    sink=st.booleans(),
    wide=st.booleans(),
    sharpness=st.sampled_from([1.0, 30.0]),
)
def test_outputs_and_gradients_are_the_dense_formulas(T, window, documents, sink, wide, sharpness):
    torch.manual_seed(T)
    q, k = torch.randn(2, B, H, T, D, dtype=torch.float64).requires_grad_()
    v, dy = torch.randn(2, B, H, T, D * (1 + wide), dtype=torch.float64).requires_grad_()
    bias = torch.randn(B, H, T, dtype=torch.float64, requires_grad=True)
    begins = (torch.rand(B, T) < 0.05) & documents
    starts = (torch.arange(T) * begins).cummax(1).values
    rules = Rules(
        Mask(window, 0, starts if documents else None), None, None, (sink and share) or None
    )
    found = cpu.with_bias(sharpness * q, k, v, rules, bias).double()

    i, j = torch.arange(T)[:, None], torch.arange(T)
    seen = (j <= i) & (i - j < (window or T)) & (j >= starts[:, None, :, None])
    logits = (sharpness * q @ k.mT / D**0.5 + bias[:, :, None]).where(seen, -torch.inf)
    dense = logits.softmax(-1) @ v * (share(logits.logsumexp(-1))[..., None] if sink else 1)
    ours, theirs = ([y, *torch.autograd.grad(y, [q, k, v, bias], dy)] for y in (found, dense))
    torch.testing.assert_close(ours, theirs, atol=3e-5 * sharpness**1.5, rtol=1e-4)


def test_it_is_causal_to_the_last_bit_and_keeps_nan():
    q, k, v = torch.randn(3, B, H, 50, D)
    before = cpu.attention(q, k, v, Rules(), 0.0)
    k[:, :, 40:], v[:, :, 40:] = torch.nan, 7.0
    after = cpu.attention(q, k, v, Rules(), 0.0)
    assert after[:, :, :40].equal(before[:, :, :40]) and after[:, :, 40:].isnan().all()


@pytest.mark.parametrize(
    ("rules", "queries"),
    [
        (Rules(Mask(window=4, n_sink=1)), 40),
        (Rules(Mask().narrowed(rule=lambda b, h, i, j: j != 3)), 40),
        (Rules(None, lambda z, b, h, i, j: z.tanh()), 40),
        (Rules(None, None, torch.sigmoid), 40),
        (Rules(), 3),
    ],
)
def test_what_it_cannot_do_is_left_to_the_other_back_ends(rules, queries):
    q, k, v = torch.randn(3, B, H, 40, D)
    found, expected = (
        f(q[:, :, -queries:], k, v, rules, 0.0) for f in (cpu.attention, ops.attention)
    )
    assert found.equal(expected)


@settings(max_examples=30)
@given(
    N=st.integers(1, 100),
    vocab=st.integers(2, 200),
    C=st.sampled_from([16, 24]),  # the second is left to PyTorch
    threads=st.integers(1, 3),
    sharpness=st.sampled_from([0.0, 1.0, 30.0]),
)
def test_the_head_is_the_cross_entropy_and_its_gradients(N, vocab, C, threads, sharpness):
    torch.manual_seed(N)
    x, w = sharpness * torch.randn(N, C), torch.randn(vocab + -vocab % 64, C)
    targets, before = torch.randint(-1, vocab, (N,)), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        total, dx, dweights = CPUHead().by_hand(w, vocab, x, targets, 32)
    finally:
        torch.set_num_threads(before)
    exact = [t.double().requires_grad_() for t in (x, w)]
    log_p = (exact[0] @ exact[1][:vocab].T).log_softmax(1)
    loss = -(log_p[range(N), targets] * (targets >= 0)).sum()
    found, expected = [total, dx, dweights[w]], [loss, *torch.autograd.grad(loss, exact)]
    tolerance = {"atol": 2e-5 * (1 + sharpness) ** 2, "rtol": 1e-4}
    torch.testing.assert_close(found, expected, check_dtype=False, **tolerance)


def test_the_head_keeps_nan_and_refuses_a_target_that_is_no_token():
    x, w, targets = torch.randn(5, 16), torch.randn(64, 16), torch.arange(5)
    with pytest.raises(IndexError, match="target 4"):
        CPUHead().by_hand(w, 4, x, targets, 32)
    w[9] = torch.nan
    assert CPUHead().by_hand(w, 60, x, targets, 32)[0].isnan()


def backends(**changes):
    shape = {"n_layer": 1, "n_embd": H * D, "n_head": H, "block_size": 24, "vocab_size": 9}
    return choose_backends(GPTConfig(**shape | changes), torch.device("cpu"), torch.float32, True)[
        0
    ]


def test_an_idea_gets_it_unasked_and_only_while_it_agrees(monkeypatch, capsys):
    assert backends(attn_mode="xsa+gate") is cpu.attention
    assert backends(attn_mode="forget") is folded.folded_in_our_kernel
    assert backends(block_size=1024) is backends(dropout=0.1) is ops.attention
    right = cpu.with_bias
    monkeypatch.setattr(cpu, "with_bias", lambda q, *rest: right(1.01 * q, *rest))
    assert backends() is ops.attention
    assert "short sequences is not used (it differs" in capsys.readouterr().err


@pytest.mark.parametrize("capability", ["DEFAULT", "SVE256", "VSX"])
def test_other_processors_keep_pytorchs_kernel(capability, monkeypatch, capsys):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert backends() is ops.attention and backends(attn_mode="forget") is folded.folded
    assert not capsys.readouterr().err


OFFSET_TENSORS = """
import torch
from xsagpt.net import ops
from xsagpt.kernels import cpu
from xsagpt.net.rules import Rules

whole = torch.randn(1 + 4 * 32 * 2 * 16, requires_grad=True)
q, k, v, dy = whole[1:].view(4, 1, 32, 2, 16).transpose(2, 3)  # 4 bytes past a boundary
ys = (attention(q, k, v, Rules(), 0.0) for attention in (cpu.attention, ops.attention))
results = ([y, *torch.autograd.grad(y, whole, dy)] for y in ys)
torch.testing.assert_close(*results, atol=1e-4, rtol=0)
print(cpu.library(cpu.ATTENTION, H=2, D=16, DV=16)._name)
"""


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_offset_tensors_are_safe_and_an_empty_library_is_built_again(compiler, tmp_path):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    env = os.environ | {"CXX": compiler, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}

    def library():
        command = [sys.executable, "-c", OFFSET_TENSORS]
        return Path(subprocess.check_output(command, env=env, text=True).strip())

    library().write_bytes(b"")
    assert library().stat().st_size > 0
