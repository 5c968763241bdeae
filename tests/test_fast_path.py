"""Compiling, the benchmark's plumbing, and sampling. No test here is timed."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import xsagpt
from tests import runs
from tests.models import VARIANTS, lively, tokens
from tests.runs import column, train
from xsagpt import bench, sample
from xsagpt.benchmark import peers
from xsagpt.benchmark.race import Contender, Result
from xsagpt.configurator import Settings
from xsagpt.generate import generate, threaded_linear
from xsagpt.model import ATTENTION, GPT

modes = pytest.mark.parametrize("mode", ATTENTION)


@pytest.mark.parametrize("variant", VARIANTS)
def test_no_graph_breaks_and_no_recompiles(variant, monkeypatch):
    settings = VARIANTS[variant] | {"n_layer": 4, "n_sink": 1, "max_iters": 2, "eval_interval": 1}
    settings |= {"block_size": 256, "tokens_per_step": 1024, "eval_tokens": 768}
    counter = CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter, fullgraph=True))
    train(**settings, compile=True)
    kinds = {type(block.attn) for block in xsagpt.load("out").transformer.h}
    assert counter.frame_count == len(kinds) + 2  # with the head's softmax and the compiler probe
    assert column("out", "loss") == pytest.approx(column(train("eager", **settings), "loss"))


def test_a_compiled_run_resumes_bit_for_bit():
    torch.compiler.reset()
    settings = {"attn_mode": "xsa", "compile": True, "dropout": 0.1}
    train(**settings, max_iters=3)
    runs.assert_same_run(train(**settings), train("whole", **settings))


def test_compiled_bfloat16_follows_float32():
    torch.compiler.reset()
    mixed = train(attn_mode="local", compile=True, dtype="bfloat16", activation_checkpointing=True)
    expected = column(train("exact", attn_mode="local"), "loss")
    assert column(mixed, "loss") != expected
    assert column(mixed, "loss") == pytest.approx(expected, abs=0.02)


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
