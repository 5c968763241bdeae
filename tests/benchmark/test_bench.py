"""The benchmark's plumbing. No test here is timed."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests import runs
from tests.models import tokens
from xsagpt import bench
from xsagpt.benchmark import peers
from xsagpt.benchmark.race import Contender, Result
from xsagpt.configurator import Settings
from xsagpt.model import GPT
from xsagpt.settings.arguments import build, read_arguments


def test_a_mode_of_the_benchmark_may_change_any_part():
    Path("leaky.py").write_text(
        "from xsagpt.model import MLP, Option\nclass Leaky(MLP):\n    slope: Option[float] = 0.5\n"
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
