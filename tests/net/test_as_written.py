"""The network that is trained, saved and loaded is the one that its idea's file describes."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import xsagpt
from tests import runs
from tests.models import lively, tokens
from tests.runs import column, train
from xsagpt.checks.check import Unchecked, Unsound, check_model
from xsagpt.configurator import Settings
from xsagpt.model import ATTENTION, GPT, Attention, GPTConfig, Option
from xsagpt.net import initial
from xsagpt.training import costs
from xsagpt.training.groups import kinds_of, make_optimizer
from xsagpt.weights import export

SMALL = {"n_layer": 2, "n_head": 2, "n_embd": 16, "block_size": 16, "vocab_size": 100}
TURNED = """import torch
from xsagpt.model import Attention
class Turned(Attention):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        turn = torch.randn(config.head_size, config.head_size)
        self.register_buffer("ramp", torch.arange(config.head_size) / 9, persistent=False)
        {}
    def change_qkv(self, q, k, v, inputs):
        return q, k, v @ {}.to(v) + self.ramp
"""


@pytest.fixture
def register(monkeypatch):
    return lambda idea: monkeypatch.setitem(ATTENTION, "mine", idea)


@pytest.mark.parametrize("kept", ["self.turn = turn", "self.register_buffer('turn', turn, False)"])
def test_what_an_idea_draws_is_saved_and_exported(kept):
    Path("mine.py").write_text(TURNED.format(kept, "self.turn"))
    run = train(attn_mode="mine.py", max_iters=20)
    export.main(["out", "exported"])
    with runs.corpus() as corpus:
        held_out = torch.tensor(corpus.validation(80).astype(int))
    for name in ("out", "exported"):
        model = xsagpt.load(name)
        loss = model(held_out[:, :-1], held_out[:, 1:])[1].item()
        assert loss == pytest.approx(column(run, "val_loss")[-1], abs=1e-5)
        assert not any("ramp" in key for key in model.state_dict())


def test_a_draw_that_cannot_be_saved_is_refused():
    Path("mine.py").write_text(TURNED.format("self.turns = [turn]", "self.turns[0]"))
    with pytest.raises(Unsound, match="another network once it is saved and loaded"):
        check_model(GPTConfig(**SMALL, attn_mode="mine.py"))


def test_dropout_that_is_left_on_gets_no_verdict(register):
    class Drops(Attention):
        def change_output(self, y, own, inputs):
            return F.dropout(y, 0.2)

    register(Drops)
    (said,) = check_model(GPTConfig(**SMALL, attn_mode="mine"))
    assert isinstance(said, Unchecked) and "random in evaluation" in said


@pytest.mark.parametrize("where", ["the clone", "the working folder"])
def test_a_file_with_the_name_of_a_built_in_is_refused(where, monkeypatch):
    file = Path("ideas/local.py" if where == "the working folder" else "clone/local.py")
    file.parent.mkdir()
    file.write_text("")
    if where == "the clone":
        monkeypatch.setitem(ATTENTION.shipped, "local", file)
    with pytest.raises(ValueError, match="local is one of model.py's, and also .*local.py"):
        GPTConfig(attn_mode="local")


def test_each_idea_gets_the_helper_beside_it():
    for folder, factor in (("a", 2), ("b", 3)):
        Path(folder).mkdir()
        Path(folder, "helper.py").write_text("from deeper import FACTOR\n")
        Path(folder, "deeper.py").write_text(f"FACTOR = {factor}\n")
        Path(folder, "idea.py").write_text(
            "from xsagpt.model import Attention\n"
            "class Scaled(Attention):\n"
            "    def change_output(self, y, own, inputs):\n"
            "        import helper\n"
            "        return helper.FACTOR * y\n"
        )
    config = GPTConfig(**SMALL, attn_mode="a/idea.py+b/idea.py")
    assert GPT(config).transformer.h[0].attn.change_output(1, None, None) == 6
    assert len(ATTENTION.files_of(config)) == 6


def test_an_option_that_its_base_would_overwrite_is_refused(register):
    class Narrow(Attention):
        width: Option[int] = 4

    register(Narrow)
    with pytest.raises(ValueError, match="option `width`, but Attention uses that name"):
        GPTConfig(attn_mode="mine")


class ManyKinds(Attention):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        C = config.n_embd
        self.dynamic_proj = nn.Linear(C, C, bias=False)
        self.table = nn.Embedding(128, C)
        self.experts = nn.Parameter(torch.empty(3, 128, C))
        self.conv = nn.Conv1d(C, C, 4)
        self.rates = nn.Parameter(torch.ones(C, C))
        self.rates._no_weight_decay = True


def test_a_new_weight_is_treated_as_its_kind_is(register):
    register(ManyKinds)
    given = {"n_embd": 64, "init": "fan_in", "tie_head": False, "optimizer": "muon"}
    s, plain = (Settings(**runs.TINY | given, attn_mode=m).resolved() for m in ("mine", "sa"))
    model = GPT(s.model_config(), 0)
    kinds = kinds_of(model, s)
    expected = {
        "dynamic_proj.weight": ("hidden", 1 / 8),
        "table.weight": ("embedding", 1),
        "experts": ("hidden", 1 / 8),
        "conv.weight": ("matrix", 1 / 16),
        "rates": ("vector", 0),
    }
    for name, (kind, std) in expected.items():
        full = f"transformer.h.1.attn.{name}"
        assert kinds[full] == kind
        assert model.get_parameter(full).std().item() == pytest.approx(std, rel=0.05)
    sizes = [costs.size_of(costs.skeleton(each)).non_embedding for each in (s, plain)]
    assert sizes[0] - sizes[1] == 2 * (2 * 64 * 64 + 3 * 128 * 64 + 4 * 64 * 64 + 64)

    for p in model.parameters():
        p.grad = torch.zeros_like(p)
    make_optimizer(model, s, kinds).step()
    assert (model.transformer.h[0].attn.rates == 1).all()


def test_shaws_table_is_an_embedding():
    run = train(attn_mode="shaw", optimizer="muon", max_iters=1)
    tensors = json.loads(next(run.glob("checkpoints/*/checkpoint.json")).read_text())["tensors"]
    assert "optimizer/transformer.h.0.attn.distance_keys.weight/exp_avg" in tensors


def test_attend_and_change_output_of_one_class_run_as_written(register):
    class Around(Attention):
        def attend(self, q, k, v, inputs):
            return super().attend(q, k, v, inputs).tanh()

        def change_output(self, y, own, inputs):
            return y + 1

    class Anew(Around):
        def attend(self, q, k, v, inputs):
            return self.softmax(q, k, v).tanh()

    def logits(idea):
        register(idea)
        model = lively(attn_mode="mine")
        assert type(model.transformer.h[0].attn) is idea
        return model(tokens(1, 9))[0]

    def only(change):
        return type("Only", (Attention,), {"change_output": lambda self, y, *_: change(y)})

    assert logits(Around).equal(logits(only(lambda y: (y + 1).tanh())))
    assert logits(Anew).equal(logits(only(lambda y: y.tanh() + 1)))

    class Twice(Around):
        def attend(self, q, k, v, inputs):
            return self.change_output(self.softmax(q, k, v), v, inputs)

    register(Twice)
    with pytest.raises(Unsound, match="has it twice"):
        check_model(GPTConfig(**SMALL, attn_mode="mine"))


def test_an_ideas_own_draws_are_seeded_on_any_device(monkeypatch):
    state = ["before"]
    generator = SimpleNamespace(
        manual_seed=state.append,
        get_rng_state=lambda _: state[-1],
        set_rng_state=lambda value, _: state.append(value),
    )
    for name, function in vars(generator).items():
        monkeypatch.setattr(torch.mps, name, function)
    with initial.seeded(7, torch.device("mps")):
        assert state[-1] == 7
    assert state[-1] == "before"
