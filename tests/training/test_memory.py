"""The memory estimate, and networks that it cannot trace. `make rehearse` holds it to the peak."""

import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from tests import runs
from tests.rehearsal.card import CARDS
from tests.runs import column, run_forked, train
from xsagpt import model as network
from xsagpt.configurator import Settings
from xsagpt.settings.arguments import read_arguments
from xsagpt.system import device as devices
from xsagpt.training import memory
from xsagpt.training.activations import block_bytes


class Experts(nn.Module):
    """A token goes to one of eight, so a micro-batch may leave some out. The ninth gets none."""

    def __init__(self, config, layer):
        super().__init__()
        self.router = nn.Linear(config.n_embd, 8, bias=False)
        self.experts = nn.ModuleList(nn.Linear(config.n_embd, config.n_embd) for _ in range(9))

    def forward(self, x, inputs):
        share, choice = self.router(x).softmax(-1).max(-1)
        y = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            if (chosen := choice == number).any():
                y[chosen] = expert(x[chosen]) * share[chosen][:, None]
        return y


def test_a_mixture_of_experts_trains(monkeypatch, capsys):
    monkeypatch.setattr(network, "MLP", Experts)
    losses = column(train(memory_check=True, model_check=False), "loss")
    assert losses[-1] < losses[0]
    assert capsys.readouterr().err.count("cannot be traced") == 1


def train_experts(layout):
    network.MLP = Experts
    train(layout, parallel=layout.replace("alone", "ddp"), model_check=False)


@pytest.mark.slow
def test_a_mixture_of_experts_on_two_processes_matches_one():
    run_forked(partial(train_experts, "alone"))
    for layout in ("ddp", "fsdp"):
        run_forked(partial(train_experts, layout), 2)
        assert column(layout, "loss") == pytest.approx(column("alone", "loss"), abs=1e-3)
        assert column(layout, "grad_norm")[0] == pytest.approx(column("alone", "grad_norm")[0])


def preset(*arguments):
    return Settings(**read_arguments(Settings, [*arguments, "--n_layer=2"], "")).resolved()


def on_eight_cards(s):
    return sum(memory.estimate(s, "cuda", torch.bfloat16, 8).values())


def test_fsdp_counts_every_table_whole():
    """The embedding, the head, and bigrams of four times their size, each with its gradient."""
    s = preset("sa_1p4b", "base/modern", "--parallel=fsdp", "--batch_size=1")
    assert on_eight_cards(s) > 2 * 6 * 50_304 * 2048 * 4 + memory.CUDA_ITSELF


@pytest.mark.parametrize(("room", "expected"), [(1.02, 4), (1.2, 8)])
def test_the_larger_batch_leaves_a_margin(room, expected, monkeypatch):
    needed = on_eight_cards(preset("sa_1p4b", "--batch_size=8"))
    monkeypatch.setattr(devices, "capacity", lambda _: room * needed)
    world = SimpleNamespace(device=torch.device("cuda"), dtype=torch.bfloat16, size=8)
    world.gather = lambda fits: [fits]
    assert memory.with_largest_batch(preset("sa_1p4b"), world).batch_size == expected


@pytest.mark.parametrize(("tie_head", "tables"), [(True, 5), (False, 6)])
def test_a_run_says_how_many_parameters_are_in_tables(tie_head, tables, capsys):
    train(max_iters=1, bigram_rows=4, tie_head=tie_head)
    padded_vocabulary = 320
    assert f"({tables * padded_vocabulary * runs.TINY['n_embd']:,} in " in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("size", ["124m", "0p7b", "1p4b", "2p7b"])
def test_the_presets_fit_the_cards_that_the_docs_name(size, monkeypatch):
    page = (runs.ROOT / "docs/cluster.md").read_text("utf-8")
    cells = re.search(rf"^\| {size} \|(.*)\|$", page, re.MULTILINE)[1].split("|")
    machines = [(8, "a100"), (8, "h100"), (1, "h100")]
    for mode in ("sa", "xsa", "diff", "local"):
        own = read_arguments(Settings, [f"{mode}_{size}"], "")
        one = Settings(**own | {"batch_size": 1}).resolved()
        blocks, _ = block_bytes(one.model_config(50_257), one, "cuda", torch.bfloat16)  # once
        monkeypatch.setattr(
            memory,
            "block_bytes",
            lambda _, s, *__, each=blocks: ([s.batch_size * b for b in each], 0),
        )
        flags = [read_arguments(Settings, re.findall(r"--[\w=]+", cell), "") for cell in cells]
        for more, (cards, card) in zip(flags, machines, strict=True):
            s = Settings(**own | more).resolved()
            needed = sum(memory.estimate(s, "cuda", torch.bfloat16, cards).values())
            assert needed < memory.USABLE * CARDS[card].mebibytes * 2**20, (mode, cards, card)
