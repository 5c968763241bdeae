"""The CUDA path: python -m pytest -m gpu"""

import json
import os
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests import runs
from tests.models import VARIANTS, examples, lively, tokens  # noqa: F401
from tests.rehearsal import kernel
from tests.runs import column, train
from xsagpt import sample
from xsagpt.configurator import Settings
from xsagpt.eval import needles, outliers, positions, similarity
from xsagpt.kernels import choose, flex
from xsagpt.measure import scoring
from xsagpt.model import ATTENTION, Gaussian
from xsagpt.parallel.world import World
from xsagpt.training.compile import backends_for, parallelise

pytestmark = pytest.mark.gpu
modes = pytest.mark.parametrize("mode", ATTENTION)
SMOOTH = {"n_embd": 32, "learning_rate": 0.002}  # so that rounding is not amplified


def error(ours, exact):
    return ((ours.cpu().double() - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.15)])
def test_gradients_match_float64(variant, dtype, tolerance):
    torch.set_float32_matmul_precision("highest")
    results, idx = [], tokens(2, 301)
    for device, kind in (("cuda", torch.float32), ("cpu", torch.float64)):
        model = lively(kind, **VARIANTS[variant], block_size=300, n_sink=1).to(device)
        with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.bfloat16):
            model(idx[:, :-1].to(device), idx[:, 1:].to(device))[1].backward()
        results.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
    assert error(*results) < tolerance


@pytest.mark.parametrize(
    ("head_dim", "length", "dtype"),
    [
        (16, 3, torch.float16),
        (32, 129, torch.bfloat16),
        (64, 1024, torch.bfloat16),
        (128, 2049, torch.bfloat16),
        (256, 300, torch.float16),
    ],
)
def test_the_fused_kernel_matches_the_dense_formula_and_repeats(head_dim, length, dtype):
    from xsagpt.kernels.gaussian_op import gaussian_attention

    tensors = kernel.draw(head_dim, length, dtype)
    ours = kernel.results(gaussian_attention, tensors, "cuda")
    assert all(map(torch.equal, ours, kernel.results(gaussian_attention, tensors, "cuda")))
    errors = kernel.errors(ours, tensors)
    assert all(e < kernel.TOLERANCE[dtype] for e in errors), errors
    tensors[4].fill_(0.1)  # the narrowest width: nearly all logits are below -1e4
    narrow = kernel.results(gaussian_attention, tensors, "cuda")
    assert kernel.errors(narrow, tensors)[0] < kernel.TOLERANCE[dtype]
    assert all(t.isfinite().all() for t in narrow)


def test_tiles_that_are_too_large_give_way_to_smaller_ones(monkeypatch):
    from xsagpt.kernels import gaussian_op

    q, k, v = torch.randn(3, 1, 2, 300, 256, device="cuda", dtype=torch.bfloat16)
    centre, width = torch.full((2, 1, 2, 300), 9.0, device="cuda")
    expected = gaussian_op.gaussian_attention(q, k, v, centre, width)
    monkeypatch.setitem(gaussian_op.TILES, 256, [(128, 128, 8, 4)] * 3)
    found = gaussian_op.gaussian_attention(q, k, v, centre, width)
    assert_close(found, expected, atol=0.03, rtol=0)
    assert any(tiles == (128, 128, 8, 4) for *_, tiles in gaussian_op.too_large)


@pytest.mark.parametrize("mode", ["xsa", "local", "forget"])
def test_deterministic_runs_repeat_bit_for_bit(mode):
    shape = {"n_embd": 128, "block_size": 512, "tokens_per_step": 4096, "eval_tokens": 512}
    options = {"device": "cuda", "dtype": "bfloat16", "compile": True, "deterministic": True}
    for name in ("first", "second"):  # cuBLAS is set up once in a process
        flags = runs.flags(**shape, **options, attn_mode=mode, out_dir=name, shuffle_mb=1)
        runs.execute([*runs.command("train.py"), *flags])
    runs.assert_same_run("first", "second")


def test_an_edited_formula_turns_the_fused_kernel_off(monkeypatch, capsys):
    def backend(**settings):
        config = lively(attn_mode="local", head_dim=16, **settings).config
        return choose.choose_backends(config, torch.device("cuda", 0), torch.bfloat16, True)[0]

    assert backend() is choose.in_triton and not capsys.readouterr().err
    assert backend(dropout=0.1) is choose.by_hand and "no dropout" in capsys.readouterr().err
    own = Gaussian.__call__
    monkeypatch.setattr(Gaussian, "__call__", lambda *a: 0.99 * own(*a))
    assert backend() is flex.attention and "differs from model.py" in capsys.readouterr().err


@pytest.mark.parametrize(
    "settings",
    [
        *({"attn_mode": m} for m in ("sink_logit", "forget", "shaw", "alibi", "softcap")),
        {"attn_mode": "neighbours"},
        {"attn_mode": "diff+local", "window": 140},
        VARIANTS["backbone"] | {"window": 200},
    ],
    ids=lambda settings: settings["attn_mode"],
)
def test_flex_attention_matches_float64(settings, capsys):
    torch.compiler.reset()
    settings, idx = settings | {"head_dim": 16, "block_size": 400, "n_sink": 1}, tokens(2, 401)
    results = []
    for device, kind in (("cuda", torch.float32), ("cpu", torch.float64)):
        model = lively(kind, **settings).to(device)
        if device == "cuda":
            world = World(torch.device("cuda", 0), torch.float16)
            model.backends = backends_for(model.config, Settings(), world)
            assert model.backends[0] is flex.attention, capsys.readouterr()
            parallelise(model, Settings(), world)
        with torch.autocast("cuda", torch.float16):
            (100 * model(idx[:, :-1].to(device), idx[:, 1:].to(device))[1]).backward()
        results.append([p.grad for p in model.parameters()])
    assert max(map(error, *results)) < 0.05


@modes
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_trains_compiled_resumes_and_samples(mode, dtype, capsys):
    torch.compiler.reset()
    settings = SMOOTH | {"attn_mode": mode, "n_sink": 1}
    for steps in (3, 6):
        train(**settings, device="cuda", dtype=dtype, compile=True, max_iters=steps)
    said = capsys.readouterr().err
    assert "is not used" not in said, said
    expected = train("cpu", **settings)
    assert column("out", "loss") == pytest.approx(column(expected, "loss"), abs=0.02)
    assert column("out", "grad_norm") == pytest.approx(column(expected, "grad_norm"), rel=0.1)
    texts = []
    for device in ("cuda", "cpu"):
        capsys.readouterr()
        sample.main(["out", f"--device={device}", "--max_new_tokens=30", "--temperature=0"])
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1]


@pytest.mark.parametrize(
    "settings",
    [{"optimizer": "muon"}, {"dropout": 0.1, "activation_checkpointing": True}],
    ids=["muon", "dropout"],
)
def test_a_run_resumes_and_moves_to_a_cpu(settings):
    settings = SMOOTH | settings | {"attn_mode": "local", "device": "cuda"}
    train(**settings, max_iters=3)
    expected = column(train("whole", **settings, max_iters=7), "loss")
    assert column(train(**settings), "loss") == pytest.approx(expected[:6], abs=1e-3)
    moved = train(**settings | {"device": "cpu"}, max_iters=7)
    assert column(moved, "loss")[-1] == pytest.approx(expected[-1], abs=0.1)


@modes
def test_measurements_match_the_cpus(mode):
    train(attn_mode=mode, block_size=128, batch_size=1, n_sink=1, max_iters=2, eval_tokens=128)
    commands = {
        similarity: [],
        outliers: [],
        positions: ["--dataset=corpus.jsonl"],
        needles: ["--needles=2", "--asked=1"],
    }

    def numbers(value):
        if isinstance(value, dict | list):
            parts = value.values() if isinstance(value, dict) else value
            return [number for part in parts for number in numbers(part)]
        return [value] if isinstance(value, float) else []

    for script, options in commands.items():
        found = []
        for device in ("cuda", "cpu"):
            script.main(["out", *options, "--samples=2", f"--device={device}", "--json=a.json"])
            found.append(numbers(json.loads(Path("a.json").read_text())))
        assert found[0] and found[0] == pytest.approx(found[1], rel=0.01, abs=1e-3)
    model, pairs = lively(torch.float32, attn_mode=mode), [([1, 2, 3], [4, 5]), ([1, 2, 3], [6])]
    expected = scoring.loglikelihoods(model, pairs)[0]
    assert_close(scoring.loglikelihoods(model.cuda(), pairs)[0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_two_processes_on_one_gpu_match_one(layout):
    """As two nodes would, but over gloo: NCCL refuses to share a GPU."""
    settings = SMOOTH | {"attn_mode": "local"}
    options = {"device": "cuda", "backend": "gloo", "dtype": "bfloat16", "compile": True}
    command = [*runs.command("train.py"), *runs.flags(**settings, **options, parallel=layout)]
    env = os.environ | {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1"}
    env["MASTER_PORT"] = str(runs.free_port())
    with runs.background(command, env=env | {"RANK": "1"}) as other:
        runs.execute(command, env=env | {"RANK": "0"})
        assert other.wait(60) == 0
    assert column("out", "loss") == pytest.approx(
        column(train("cpu", **settings), "loss"), abs=0.02
    )


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_nccl_matches_one_process(layout):
    if (cards := torch.cuda.device_count()) < 2:
        pytest.skip("needs two GPUs")
    batch = {"tokens_per_step": 64 * cards}
    arguments = runs.flags(**batch, device="cuda", parallel=layout, compile=True)
    runs.execute([*runs.command("train.py", cards), *arguments])
    assert column("out", "loss") == pytest.approx(column(train("cpu", **batch), "loss"), abs=0.01)
