"""Compiling, the benchmark's plumbing, and sampling. No test here is timed."""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from scripts import gpu_check
from tests import runs
from tests.models import BACKBONE, WITH_EXAMPLES, examples, lively, tokens  # noqa: F401
from tests.runs import column, train
from xsagpt import bench, ops, sample
from xsagpt import device as devices
from xsagpt.arguments import build, read_arguments
from xsagpt.benchmark import peers
from xsagpt.benchmark.race import Contender, Result
from xsagpt.configurator import Settings
from xsagpt.generate import generate, threaded_linear
from xsagpt.kernels import choose, flex
from xsagpt.kernels.trial import trials
from xsagpt.loss import head_loss
from xsagpt.model import ATTENTION, GPT, Attention, GPTConfig
from xsagpt.rules import Mask
from xsagpt.training import costs, work
from xsagpt.training.compile import backends_for, parallelise
from xsagpt.world import World

CPU = torch.device("cpu")
modes = pytest.mark.parametrize("mode", ATTENTION)
WHOLE_GRAPH = {"sa", "xsa", "diff", "local", "diff2", "gate", "sink_logit", "conv", "shared_keys"}


@pytest.mark.parametrize("variant", WITH_EXAMPLES)
@pytest.mark.slow
def test_compiling_changes_nothing_and_layers_share_their_graphs(variant, monkeypatch):
    settings = WITH_EXAMPLES[variant] | {"n_sink": 1, "block_size": 256, "n_head": 2}
    portable = not set(settings["attn_mode"].split("+")) <= WHOLE_GRAPH  # it runs between graphs
    counter = CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    compile_ = partial(torch.compile, backend=counter, fullgraph=not portable)
    monkeypatch.setattr(torch, "compile", compile_)
    monkeypatch.setattr(devices, "can_compile", lambda _: True)
    model, idx = lively(torch.float32, **settings | {"n_layer": 4}), tokens(2, 257)

    def gradients():
        loss = model(idx[:, :-1], idx[:, 1:])[1]
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    expected = gradients()
    world = World(torch.device("cpu"), torch.float32)
    model.backends = backends_for(model.config, Settings(), world)
    parallelise(model, Settings(), world)
    assert_close(gradients(), expected, rtol=1e-3, atol=1e-5)
    graphs = counter.frame_count
    kinds = len({type(block.attn) for block in model.transformer.h})
    kinds += variant in ("backbone", "shared_keys")  # the first layer fills inputs.shared
    assert graphs == kinds + 1 or (portable and graphs <= 5 * kinds + 1)  # and one for the head
    gradients()
    assert counter.frame_count == graphs


@given(
    length=st.integers(1, 700),
    window=st.sampled_from([None, 1, 100, 128, 300]),
    n_sink=st.sampled_from([0, 1, 130]),
    ends=st.sets(st.integers(0, 699), max_size=4),
)
def test_flex_attentions_blocks_cover_the_mask(length, window, n_sink, ends):
    i = torch.arange(length)
    starts = torch.stack([(i * torch.isin(i, torch.tensor([*ends]))).cummax(0).values, 0 * i])
    mask = Mask(window, n_sink, starts)
    seen = mask.sees(torch.arange(2)[:, None, None], None, i[:, None], i)
    blocks = flex.block_mask(mask, length, torch.device("cpu"))
    whole = BlockMask.from_kv_blocks(blocks.full_kv_num_blocks, blocks.full_kv_indices)
    needed, whole = (
        b.to_dense()[:, 0][:, i[:, None] // 128, i // 128] > 0 for b in (blocks, whole)
    )
    assert not (seen & ~needed).any() and not (whole & ~seen).any()
    grid = F.max_pool2d(seen.float(), 128, ceil_mode=True) > 0
    assert grid.equal(blocks.to_dense()[:, 0] > 0)


@pytest.mark.parametrize(
    ("mode", "refused"), [("forget", True), ("shaw", True), ("local", True), ("xsa", False)]
)
def test_deterministic_runs_keep_learned_logits_out_of_flex_attention(mode, refused):
    """FlexAttention adds up the gradients of what a score function reads with atomics."""
    model = lively(torch.float32, attn_mode=mode, window=4)
    (trial,), _ = trials(model.config, CPU)
    ((*_, rules),) = trial.calls()
    assert bool(choose.flex_refusal(rules, trial.x, 0.0, deterministic=True)) == refused
    assert not choose.flex_refusal(rules, trial.x, 0.0, deterministic=False)


@pytest.mark.parametrize("too_large", [0, 2, len(flex.BY_TILE_SIZE)])
def test_flex_attention_takes_the_first_tiles_that_fit(too_large):
    """`make rehearse` compiles them, for shaw and for diff with document_mask."""
    config = lively(attn_mode="shaw").config
    (trial,), _ = trials(config, CPU)

    def compile_(backend, *_, **__):
        if backend in flex.BY_TILE_SIZE[:too_large]:
            raise RuntimeError("out of resource: shared memory, Required: 262144")
        return backend

    trial.agreeing = compile_
    if too_large < len(flex.BY_TILE_SIZE):
        assert choose.try_flex(trial, config, torch.bfloat16) is flex.BY_TILE_SIZE[too_large]
    else:
        with pytest.raises(RuntimeError, match="smallest tiles"):
            choose.try_flex(trial, config, torch.bfloat16)


@pytest.mark.parametrize("test", [choose.try_flex, choose.try_triton])
def test_a_t4_is_not_given_tritons_kernels(test, monkeypatch):
    config = lively(attn_mode="local", head_dim=16).config
    (trial,), _ = trials(config, CPU)
    trial.agreeing = lambda backend, *_, **__: backend
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    assert test(trial, config, torch.float16) in (flex.attention, choose.in_triton)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 5))
    with pytest.raises(choose.Unsuited, match="no tensor cores"):
        test(trial, config, torch.float16)


def test_an_idea_that_rules_out_a_narrow_copy_is_tried_at_its_own_size(monkeypatch):
    class Mine(ATTENTION["local"]):
        def change_output(self, y, own, inputs):
            return y + inputs.x.view(2, 400, 2, 80).transpose(1, 2)

    monkeypatch.setitem(ATTENTION, "mine", Mine)
    config = GPTConfig(attn_mode="mine", n_layer=2, n_head=2, n_embd=160, block_size=400)
    state = torch.get_rng_state()
    chosen = choose.choose_backends(config, CPU, torch.float32, compiled=False)
    assert chosen == [choose.by_hand, ops.attention] and torch.get_rng_state().equal(state)


class Centred(Attention):
    """Its output, and so the gradients, depend on a buffer that it updates."""

    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.register_buffer("mean", torch.zeros(config.kv_heads, config.head_size))

    def change_qkv(self, q, k, v, inputs):
        centred = v - self.mean.clone()
        if self.training:
            self.mean.lerp_(v.detach().mean((0, 1)), 0.1)
        return q, k, centred


class Skips(Attention):
    """As a U-net's: the early layers push onto a list, and the late ones pop. Each adds a loss."""

    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.early = layer < config.n_layer // 2

    def change_qkv(self, q, k, v, inputs):
        inputs.add_loss(v.square().mean())
        if self.early:
            inputs.shared.setdefault("skips", []).append(v)
            return q, k, v
        return q, k, v * inputs.shared["skips"].pop()


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("idea", [Centred, Skips])
def test_recomputing_leaves_the_same_gradients_and_buffers(idea, compiled, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    monkeypatch.setattr(devices, "can_compile", lambda _: True)
    monkeypatch.setitem(ATTENTION, "mine", idea)
    plain, recomputed = (lively(attn_mode="mine", n_layer=4).train() for _ in range(2))
    s = Settings(compile=compiled, activation_checkpointing=True)
    parallelise(recomputed, s, World(CPU, torch.float32))
    found = []
    for model in (plain, recomputed):
        for idx in tokens(2, 2, 12):
            model(idx, idx)[1].backward()
        found.append([*model.buffers(), *(p.grad for p in model.parameters())])
    assert_close(*found, rtol=1e-9, atol=1e-12)


@pytest.mark.slow
def test_without_a_compiler_the_error_names_the_flag(tmp_path):
    env = os.environ | {"CXX": "none", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    command = [*runs.command("train.py"), *runs.flags(compile=True)]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode and "--compile=False" in done.stderr and "Traceback" not in done.stderr


def test_a_second_target_is_counted(monkeypatch):
    def twice(self, hidden, targets):
        return head_loss(self, hidden, targets) + head_loss(self, hidden, targets.roll(-1, 1))

    config = GPTConfig(n_layer=1, n_head=2, n_embd=16, block_size=8, vocab_size=128)
    once = work.flops_per_token(config)
    monkeypatch.setattr(GPT, "training_loss", twice)
    assert work.flops_per_token(config) == once + 6 * 16 * 128


def test_the_rehearsal_says_at_once_what_it_lacks():
    command = [sys.executable, runs.ROOT / "tests/rehearsal/needs.py"]
    done = subprocess.run(command, env={"PATH": ""}, capture_output=True, text=True)
    lacking = "gcc" if sys.platform == "linux" else "Linux"
    assert done.returncode == 1 and f"the rehearsal needs {lacking}" in done.stderr


def test_a_mac_takes_its_gpu_only_when_asked(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    assert [devices.choose_device(name).type for name in ("auto", "mps")] == ["cpu", "mps"]
    assert not devices.can_compile(torch.device("mps"))


def test_gpu_check_takes_every_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    command = gpu_check.commands(gpu_check.Options(), Path(), "run")["1p4b"]
    assert "--nproc_per_node=8" in command


def test_the_flops_are_those_that_torch_counts():
    s = Settings(**runs.TINY | BACKBONE | {"window": None, "document_mask": False})
    model, idx = GPT(s.model_config(256)), tokens(1, 16)
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        model(idx)[0].sum().backward()
    counts = counter.get_flop_counts()["Global"]
    dense = counts[torch.ops.aten.mm] + counts[torch.ops.aten.bmm] / 2  # the causal half
    assert 16 * costs.size_of(model).flops_per_token == dense


@pytest.mark.slow
def test_a_compiled_run_resumes_bit_for_bit():
    torch.compiler.reset()
    settings = {"attn_mode": "xsa", "compile": True, "dropout": 0.1}
    train(**settings, max_iters=3)
    runs.assert_same_run(train(**settings), train("whole", **settings))


@pytest.mark.slow
def test_compiled_bfloat16_follows_float32():
    torch.compiler.reset()
    mixed = train(attn_mode="local", compile=True, dtype="bfloat16", activation_checkpointing=True)
    expected = column(train("exact", attn_mode="local"), "loss")
    assert column(mixed, "loss") != expected
    assert column(mixed, "loss") == pytest.approx(expected, abs=0.02)


def test_compiled_gradients_stay_in_float32_where_autocast_is_off(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    monkeypatch.setattr(devices, "can_compile", lambda _: True)
    model, world = lively(torch.float32, n_layer=1), World(torch.device("cpu"), torch.bfloat16)
    block, x, weight = model.transformer.h[0], torch.randn(8, 8), torch.randn(8, 8)

    def forward(x):
        with torch.autocast("cpu", enabled=False):
            return x @ weight

    block.forward = forward
    parallelise(model, Settings(), world)
    with world.autocast():
        y = block(x.requires_grad_())
    assert_close(torch.autograd.grad(y, x, x)[0], x @ weight.T)


@modes
def test_sampling_past_block_size_matches_the_uncached_pass(mode):
    model, idx = lively(attn_mode=mode, block_size=8, n_sink=2), tokens(2, 5)
    with torch.no_grad():
        model.lm_head.weight[70:] = 1000 * torch.randn(58, 24)  # padding ids would win
    for new in generate(model, idx, 9, temperature=0):
        assert new.equal(model(idx[:, -8:])[0][:, -1:].argmax(-1))
        idx = torch.cat([idx, new], 1)
    assert torch.cat(list(generate(model, idx, 50, temperature=5))).max() < 70


def test_temperature_and_top_k():
    model, idx = lively(), tokens(1, 3)
    with torch.no_grad():
        best, ids = model(idx)[0][0, -1].topk(3)
    drawn = next(generate(model, idx.expand(4000, -1), 1, temperature=0.5, top_k=3))
    shares = (drawn == ids).double().mean(0)
    assert shares.sum() == pytest.approx(1)
    assert next(generate(model, idx, 1, temperature=1e-300)) == ids[0]
    assert_close(shares, (best / 0.5).softmax(0), atol=0.03, rtol=0)


@pytest.mark.parametrize("shape", [(1, 12), (1, 1, 12), (2, 3, 12)])
def test_the_threaded_product_is_the_layers_own(shape):
    layer, x = torch.nn.Linear(12, 40), torch.randn(shape)
    assert_close(threaded_linear(layer, x), layer(x))


def test_sample_is_seeded_and_survives_half_a_character(capsys):
    train(max_iters=1)

    def text(seed):
        capsys.readouterr()
        sample.main(["out", "--start=雪", "--max_new_tokens=60", f"--seed={seed}"])
        return capsys.readouterr().out

    assert text(1) == text(1) != text(2)
    assert text(1).startswith("雪")
    assert "\ufffd" in text(1)


def test_a_mode_of_the_benchmark_may_change_any_part():
    Path("leaky.py").write_text(
        "from xsagpt.model import MLP, Option\n\nclass Leaky(MLP):\n    slope: Option[float] = 0.5\n"
    )
    argv = ["bench_small", "--modes=sa,leaky.py,xsa+leaky.py", "--slope=0.1"]
    s = build(bench.BenchSettings, read_arguments(bench.BenchSettings, argv, None))
    assert [(arm.attn_mode, arm.idea, arm.options) for arm in map(s.training, s.modes)] == [
        ("sa", None, {}),
        ("sa", "leaky.py", {"slope": 0.1}),
        ("xsa", "leaky.py", {"slope": 0.1}),
    ]


def test_ratios_are_taken_within_rounds():
    assert Result([2, 20, 6]).over(Result([1, 10, 2])) == [2, 2, 3]


def test_the_plain_peer_is_the_same_network():
    s = Settings(**runs.TINY)
    ours, plain, idx = GPT(s.model_config(257)), peers.PlainGPT(s), tokens(2, 16)
    layers = [(b.attn.c_attn, b.attn.c_proj, b.mlp.c_fc, b.mlp.c_proj) for b in ours.transformer.h]
    for theirs, own in zip(plain.layers, layers, strict=True):
        for a, b in zip(theirs[2:], own, strict=True):
            a.weight = b.weight
    plain.embedding.weight = torch.nn.Parameter(ours.lm_head.weight[:257])
    assert_close(plain(idx, idx), ours(idx, idx)[1])


@pytest.mark.slow
def test_bench_writes_its_tables_plot_and_json(capsys):
    options = ["--suite=modes,block,loader", "--modes=local", "--rounds=1", "--lengths=64"]
    bench.main([*runs.flags(), *options, "--widths=16", "--json=b.json", "--plot=b.png"])
    result = json.loads(Path("b.json").read_text())
    step = result["modes"]["contenders"]["local"]
    assert step["tokens_per_s"] == pytest.approx(128 / step["seconds"][0])
    assert step["kernel"] == "blocked_attention + flash_attention_for_cpu"
    assert result["block"][0]["work_bytes"] > 4 * 64 * 16
    assert len(result["loader"]) == 2
    assert Path("b.png").read_bytes().startswith(b"\x89PNG")
    assert "of matmul" in capsys.readouterr().out


def test_a_contender_ends_quietly_when_the_benchmark_is_gone():
    contender = Contender("idle", partial(partial, int), "cpu")
    assert contender.pipe.poll(60)  # its "ready" stays unread, so closing resets the connection
    contender.pipe.close()
    contender.process.join(60)
    assert contender.process.exitcode == 0
