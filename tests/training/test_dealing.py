"""Ranks share Muon's matrices: each does its part of the work, and the result is one process's."""

import math
from functools import cache, partial
from itertools import chain, groupby

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import xsagpt
from tests import runs
from tests.models import tokens
from tests.runs import column, run_forked, train, train_command
from xsagpt import model as network
from xsagpt.configurator import Settings
from xsagpt.optim import Muon, alike
from xsagpt.parallel.dealing import deal
from xsagpt.parallel.shards import whole
from xsagpt.parallel.world import join_world
from xsagpt.settings.arguments import read_arguments
from xsagpt.train import train_step
from xsagpt.training.activations import skeleton
from xsagpt.training.run import build

# A batch that 2 and 3 ranks can split, and rows that neither can.
MUON = {"optimizer": "muon", "batch_size": 1, "tokens_per_step": 96, "n_embd": 17, "head_dim": 8}
ARMS = {
    "plain": {"n_layer": 3},
    "one of each shape": {"n_layer": 1},
    "hooks and stacks": {"idea": "normuon+cautious+moe"},
    "stacks": {"idea": "moe"},
    "unused weights": {},
}


class SometimesUsed(nn.Module):
    """A sequence's first token chooses one of seven, and the eighth is never used. So each rank
    uses other weights, and some are used in one step and by no rank in the next."""

    def __init__(self, config, layer):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(config.n_embd, config.n_embd) for _ in range(8))

    def forward(self, x, inputs):
        return self.experts[int(inputs.tokens[0, 0]) % 7](x)


@cache
def flops(shape):
    """Of orthogonalising, by torch's own count."""
    with FlopCounterMode(display=False) as counter:
        Muon.orthogonalise(None, torch.empty(1, *shape, device="meta").flatten(0, -3))
    return counter.get_total_flops()


def work_of_each(shapes, ranks):
    parts = [deal(shapes, rank, ranks) for rank in range(ranks)]
    work = [0] * ranks
    for number, shape in enumerate(shapes):
        matrices = range(math.prod(shape[:-2]))
        dealt = [matrices[own[number]] for own in parts]
        assert sorted(chain(*dealt)) == list(matrices)
        work = [w + len(own) * flops(shape[-2:]) for w, own in zip(work, dealt, strict=True)]
    return work


SHAPES = st.sampled_from([(1, 8, 8), (5, 8, 8), (2, 24, 8), (7, 8, 32), (3, 4, 16, 8), (1, 2, 90)])


@given(st.lists(SHAPES, min_size=1, max_size=8), st.integers(1, 9))
def test_each_matrix_is_dealt_once_and_no_rank_is_more_than_one_ahead(shapes, ranks):
    work = work_of_each(shapes, ranks)
    assert max(work) - min(work) <= max(flops(shape[-2:]) for shape in shapes)


@pytest.mark.parametrize(("ranks", "most"), [(8, 1 / 8), (64, 0.0235)])
def test_the_busiest_ranks_share_at_1p4b(ranks, most):
    """Each shape has 24 matrices, so dealing each shape by itself would leave 1 / 24 at best."""
    s = Settings(**read_arguments(Settings, ["sa_1p4b"], "")).resolved()
    blocks = skeleton(s.model_config(64)).transformer.h
    batches = alike([p for p in blocks.parameters() if p.dim() == 2])
    work = work_of_each([(len(batch), *batch[0].shape) for batch in batches], ranks)
    assert max(work) / sum(work) == pytest.approx(most, rel=0.01)


def three_steps(s, world):
    """How far each weight moved, and the last step's orthogonalising and collectives in order."""
    parts, events = build(s, world), []
    muon, all_reduce = parts.optimizer.parts[0], dist.all_reduce
    orthogonalise, step = muon.orthogonalise, muon.step

    def noted_work(matrices):
        events.append(tuple(matrices.shape))
        return orthogonalise(matrices)

    def noted_collective(collective, *arguments, **options):
        events.append("collective")
        return collective(*arguments, **options)

    def noted_step():
        events.clear()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dist, "all_reduce", partial(noted_collective, all_reduce))
            patch.setattr(dist, "all_gather", partial(noted_collective, dist.all_gather))
            step()

    muon.orthogonalise, muon.step = noted_work, noted_step
    start = {name: whole(w).clone() for name, w in parts.model.state_dict().items()}
    for number, batch in enumerate(tokens(3, 6, 17).numpy()):
        train_step(parts, batch, number, s, world)
    return {name: whole(w) - start[name] for name, w in parts.model.state_dict().items()}, events


def every_arm(layouts):
    found, settings = {}, runs.TINY | MUON | {"weight_decay": 1.0}
    with join_world(Settings(**settings)) as world:
        for arm, own in ARMS.items():
            if arm == "unused weights":
                network.MLP = SometimesUsed
            for layout in layouts:
                s = Settings(**settings | own, parallel=layout).resolved()
                found[arm, layout] = three_steps(s, world)
        torch.save(found, f"{world.rank} of {world.size}.pt")


@pytest.mark.slow
def test_ranks_share_the_work_and_move_the_weights_as_one_process_does():
    run_forked(partial(every_arm, ["ddp"]))
    alone = torch.load("0 of 1.pt")
    assert any(not move.any() for move in alone["unused weights", "ddp"][0].values())
    for ranks in (2, 3):
        run_forked(partial(every_arm, ["ddp", "fsdp"]), ranks)
        assert_shared([torch.load(f"{rank} of {ranks}.pt") for rank in range(ranks)], alone)


def assert_shared(everyone, alone):
    for arm, layout in everyone[0]:
        expected, all_work = alone[arm, "ddp"]
        moves, events = zip(*(found[arm, layout] for found in everyone), strict=True)
        for name, move in expected.items():
            assert all(own[name].equal(moves[0][name]) for own in moves)
            # Rounding to bfloat16 makes a few percent, and another matrix's update over 100%.
            assert (moves[0][name] - move).norm() <= 0.2 * move.norm(), (arm, layout, name)

        work = [sum(flops(e) for e in own if e != "collective") for own in events]
        assert sum(work) == sum(map(flops, all_work))
        assert max(work) / sum(work) < 1.2 / len(everyone), (arm, layout)
        for own in events:  # all of a rank's work is in one stretch, so none waits for its turn
            assert [waits for waits, _ in groupby(e == "collective" for e in own)].count(False) == 1


@pytest.mark.slow
def test_a_muon_run_with_ideas_goes_on_under_any_layout():
    """The first launch also checks the ideas, which rank 0 does alone."""
    settings = MUON | ARMS["hooks and stacks"]
    for steps, layout, ranks in (2, "fsdp", 2), (4, "ddp", 3), (5, "ddp", 1), (7, "fsdp", 3):
        more = {"max_iters": steps, "parallel": layout, "model_check": steps == 2}
        run_forked(partial(train_command, **settings, **more), ranks)
    alone = train("alone", **settings, max_iters=7, model_check=False)
    assert column("out", "loss") == pytest.approx(column(alone, "loss"), abs=2e-3)
    ours, theirs = (xsagpt.load(run).state_dict() for run in ("out", alone))
    assert all((ours[name] - w).norm() < 0.03 * w.norm() for name, w in theirs.items())
