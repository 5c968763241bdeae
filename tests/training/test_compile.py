"""Compiling and recomputing change nothing."""

import os
import subprocess
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from tests import runs
from tests.models import BACKBONE, WITH_EXAMPLES, examples, lively, tokens  # noqa: F401
from tests.runs import column, train
from xsagpt.configurator import Settings
from xsagpt.model import ATTENTION, Attention
from xsagpt.parallel.world import World
from xsagpt.system import device as devices
from xsagpt.training.compile import backends_for, compile_between_blocks, parallelise

CPU = torch.device("cpu")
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


@pytest.mark.slow
def test_what_only_a_gpu_compiles_changes_nothing_and_layers_share_its_graphs(monkeypatch):
    counter = CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter, fullgraph=True))
    settings = {"n_layer": 3, "bigram_rows": 2, "n_sink": 1, "document_mask": True}
    plain, compiled = (lively(**settings, idea="smear").train() for _ in range(2))
    compile_between_blocks(compiled)
    found = []
    for model in (plain, compiled):
        losses = [model(idx, idx)[1] for idx in tokens(2, 2, 12)]
        found.append([*losses, *torch.autograd.grad(sum(losses), list(model.parameters()))])
    assert_close(*found, rtol=1e-9, atol=1e-12)
    assert sum(len(traced.graph.nodes) > 0 for traced in counter.graphs) == 4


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


def test_recomputing_blocks_changes_nothing_with_state_between_layers():
    settings = BACKBONE | {"attn_mode": "forget", "n_layer": 3, "dropout": 0.1}
    recomputed = train(**settings, activation_checkpointing=True, memory_check=True)
    assert column(recomputed, "loss") == pytest.approx(column(train("b", **settings), "loss"))
