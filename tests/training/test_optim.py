"""Muon, the groups' learning rates, the schedules, and what FSDP sends."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import runs
from tests.models import tokens
from xsagpt import train as trainer
from xsagpt.configurator import Settings
from xsagpt.optim import Muon, Schedule
from xsagpt.parallel.world import World
from xsagpt.settings.arguments import read_arguments
from xsagpt.training import memory
from xsagpt.training.run import build


@given(st.integers(2, 40), st.integers(2, 40), st.integers(0, 99))
def test_orthogonalising_is_the_polynomial_on_the_singular_values(rows, columns, seed):
    x = torch.randn(3, rows, columns, generator=torch.Generator().manual_seed(seed)).bfloat16()
    u, values, v = torch.linalg.svd(x.double(), full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = u * values[:, None] @ v
    assert (
        Muon.orthogonalise(None, x) - expected
    ).norm() < 0.15 * expected.norm()  # bfloat16's rounding


def test_muon_is_torchs():
    start = [torch.randn(shape) for shape in [(24, 8), (8, 32), (8, 8)] * 2]
    ours, theirs = ([torch.nn.Parameter(w.clone()) for w in start] for _ in range(2))
    optimizers = (
        Muon(
            [{"params": ours, "weight_decay": 0.1}], Settings(learning_rate=0.1, muon_momentum=0.9)
        ),
        torch.optim.Muon(theirs, 0.1, 0.1, 0.9, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(4):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = b.grad = torch.randn(a.shape)
        for optimizer in optimizers:
            optimizer.step()
    for a, b, w in zip(ours, theirs, start, strict=True):
        assert (a - b).norm() < 0.02 * (b - w).norm()


def test_each_group_moves_at_its_own_rate():
    """AdamW's first step moves a number by just its rate."""
    given = {"tie_head": False, "embedding_lr_scale": 7, "head_lr_scale": 3, "lr_width": 4}
    s = Settings(**runs.TINY | given, decay_lr=False, weight_decay=0).resolved()
    world = World(torch.device("cpu"), torch.float32)
    parts = build(s, world)
    before = {name: w.clone() for name, w in parts.model.state_dict().items()}
    trainer.train_step(parts, tokens(8, 17).numpy(), 0, s, world)
    after = parts.model.state_dict()
    names = ("transformer.wte", "lm_head", "transformer.h.0.mlp.c_fc", "transformer.ln_f")
    moved = [(after[f"{n}.weight"] - before[f"{n}.weight"]).abs().max().item() for n in names]
    assert moved == pytest.approx([0.07, 0.03 / 4, 0.01 / 4, 0.01], rel=1e-3)


def test_wsd_is_flat_and_then_falls_in_a_line():
    shape = {"learning_rate": 1.0, "max_iters": 100, "schedule": "wsd", "min_lr": 0.0}
    s = Settings(**shape, warmup_iters=9, decay_fraction=0.4).resolved()
    rates = [Schedule(s).rate(step) for step in (0, 9, 60, 80, 99, 100)]
    assert rates == pytest.approx([0.1, 1, 1, 0.5, 0.025, 0])
    late = Settings(**shape, warmup_iters=50).resolved()  # the decay waits for the warm-up
    assert [Schedule(late).rate(step) for step in (50, 75)] == pytest.approx([1, 0.5])


COUNT = """
import json, sys, torch
from xsagpt import train
from xsagpt.training.run import build
from xsagpt.settings.arguments import read_arguments
from xsagpt.configurator import Settings
from xsagpt.training.run import build
from xsagpt.parallel.world import join_world
s = Settings(**read_arguments(Settings, sys.argv[1:], "")).resolved()
with join_world(s) as world:
    parts, batch = build(s, world), torch.arange(8 * 17).view(8, 17).numpy()
    found = {"loss": [train.train_step(parts, batch, i, s, world)["loss"] for i in range(3)]}
    for p in parts.model.parameters():
        p.grad = torch.ones_like(p)
    with torch.profiler.profile() as profile:
        parts.optimizer.step()
    found["collectives"] = sum(event.name.startswith("gloo:") for event in profile.events())
    block = parts.model.transformer.h[0]
    block.unshard()
    found["gathered"] = str(block.mlp.c_fc.weight.dtype)
    if world.rank == 0:
        json.dump(found, open("found.json", "w"))
"""


@pytest.mark.slow
def test_fsdp_gathers_bfloat16_and_muon_makes_two_collectives_a_shape():
    given = {"optimizer": "muon", "dtype": "bfloat16", "n_layer": 3, "n_embd": 15, "head_dim": 6}
    given |= {"attn_mode": "xsa+sink_logit", "qk_norm": True, "bias": True}
    Path("count.py").write_text(COUNT)
    *torchrun, _ = runs.command("train.py", 2)
    runs.execute([*torchrun, "count.py", *runs.flags(**given, parallel="fsdp")])
    found = json.loads(Path("found.json").read_text())
    assert (found["collectives"], found["gathered"]) == (8, "torch.bfloat16")
    s = Settings(**runs.TINY | given).resolved()
    world, batch = World(torch.device("cpu"), torch.bfloat16), torch.arange(8 * 17).view(8, 17)
    parts = build(s, world)
    alone = [trainer.train_step(parts, batch.numpy(), i, s, world)["loss"] for i in range(3)]
    assert found["loss"] == pytest.approx(alone, abs=0.01)


@pytest.mark.parametrize(
    ("gigabytes", "processes", "device", "expected"),
    [(85, 8, "cuda", 8), (60, 8, "cuda", 4), (85, 64, "cuda", 4), (85, 8, "cpu", 4)],
)
def test_the_larger_batch_is_taken_only_where_it_fits(
    gigabytes, processes, device, expected, monkeypatch
):
    monkeypatch.setattr(memory.devices, "capacity", lambda _: gigabytes * 1e9)
    world = SimpleNamespace(device=torch.device(device), dtype=torch.bfloat16, size=processes)
    world.gather = lambda fits: [fits]
    s = Settings(**read_arguments(Settings, ["sa_1p4b"], "")).resolved()
    chosen = memory.with_largest_batch(s, world)
    assert (chosen.batch_size, chosen.step_tokens) == (expected, 524_288)
