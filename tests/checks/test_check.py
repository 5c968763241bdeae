"""The small copy of a network, and the check that is run on it before training."""

import os
import random
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.mistakes import mistakes  # noqa: F401
from tests.models import VARIANTS
from tests.released_variants import RELEASED
from tests.runs import saved_steps, train, train_command
from tests.sweeps import comparisons, no_plots  # noqa: F401
from xsagpt.checks.check import Unchecked, Unsound, check_model, check_trained, decoding_fault
from xsagpt.checks.miniature import NoMiniature, miniature, random_tokens
from xsagpt.model import ATTENTION, GPT, Attention, GPTConfig
from xsagpt.system.console import UserError

SMALL = {"n_layer": 2, "n_head": 2, "n_embd": 16, "block_size": 16}
TOKENS = torch.arange(16)[None]


def test_a_miniature_is_small_seeded_and_leaves_the_random_state_alone():
    config = GPTConfig(attn_mode="xsa", xsa_gate=True, attn_layers=(7,), n_sink=2, dropout=0.1)
    state = torch.get_rng_state()
    first = miniature(config)
    assert torch.get_rng_state().equal(state)
    torch.manual_seed(1)
    torch.testing.assert_close(miniature(config).state_dict(), first.state_dict(), rtol=0, atol=0)
    assert sum(p.numel() for p in first.parameters()) < 2e6
    (name,) = (name for name in first.state_dict() if "xsa_alpha" in name)
    assert name.startswith("transformer.h.7.")
    assert first.state_dict()[name].all()
    assert (random_tokens(first.config, 3) == first.config.vocab_size - 1).sum() == 6


def test_a_miniature_keeps_the_sizes_that_a_new_setting_needs(monkeypatch):
    @dataclass(kw_only=True)
    class Config(GPTConfig):
        top_keys: int = 40

    class TopKeys(Attention):
        def attend(self, q, k, v, inputs):
            k.topk(self.config.top_keys, dim=2)
            return super().attend(q, k, v, inputs)

    monkeypatch.setitem(ATTENTION, "top", TopKeys)
    small = miniature(Config(attn_mode="top", block_size=48)).config
    assert (small.top_keys, small.block_size, small.head_size) == (40, 48, 8)
    with pytest.raises(NoMiniature, match="out of range"):
        miniature(Config(attn_mode="top", block_size=36, n_embd=24))


@pytest.fixture
def check(monkeypatch):
    """Checks a variant that adds `extra(self, v)` to standard attention's output."""

    def run(extra, **settings):
        class Mine(Attention):
            def __init__(self, config, layer):
                super().__init__(config, layer)
                self.gate = nn.Parameter(torch.zeros(()))
                self.register_buffer("mean", torch.zeros(()))
                self.layer, self.calls, self.memory = layer, 0, []

            def attend(self, q, k, v, inputs):
                return super().attend(q, k, v, inputs) + extra(self, v)[:, :, -q.size(2) :]

        monkeypatch.setitem(ATTENTION, "mine", Mine)
        return check_model(GPTConfig(**SMALL | settings, attn_mode="mine"))

    return run


def ahead(v, distance=1):
    return F.pad(v, (0, 0, 0, distance))[:, :, distance:]


def at(v, wanted):
    return v * wanted(torch.arange(v.size(2)))[:, None]


CONSTANT = torch.eye(8)  # float32, whatever the network is
FUTURE = {
    "centred convolution": lambda self, v: F.avg_pool2d(v, (3, 1), 1, (1, 0)),
    "mean": lambda self, v: v.mean(2, keepdim=True).expand_as(v),
    "tiny": lambda self, v: 1e-10 * ahead(v),
    "tiny, in float32": lambda self, v: v.float() + 1e-10 * ahead(v).to(torch.float32),
    "no gradient": lambda self, v: v * (v > v.median(2, keepdim=True).values),
    "behind a gate at zero": lambda self, v: self.gate * ahead(v),
    "behind a positive gate": lambda self, v: self.layer * self.gate.relu() * ahead(v),
    "behind a negative gate": lambda self, v: self.layer * (-self.gate).relu() * ahead(v),
    "training only": lambda self, v: self.training * ahead(v),
    "evaluation only": lambda self, v: (not self.training) * ahead(v),
    "with gradients only": lambda self, v: v.requires_grad * ahead(v),
    "one position": lambda self, v: at(ahead(v), lambda i: i == 7),
    "never in float64": lambda self, v: ahead(v) @ CONSTANT,
}


@pytest.mark.parametrize("name", FUTURE)
def test_seeing_the_future_is_refused(name, check):
    with pytest.raises(Unsound, match="attn_mode=mine sees the future: in .* by [1-9]"):
        check(FUTURE[name], dropout=0.1, n_sink=1)


@pytest.mark.parametrize(
    ("extra", "settings"),
    [
        (lambda self, v: ahead(v, 250), {"block_size": 256}),
        (lambda self, v: at(ahead(v), lambda i: i > 200), {"block_size": 256}),
        (lambda self, v: (self.layer == 4) * ahead(v), {"n_layer": 6}),
        (lambda self, v: ahead(v), {"n_layer": 6, "attn_layers": (5,)}),
    ],
    ids=["far", "late", "deep", "chosen layer"],
)
def test_a_leak_that_needs_the_runs_size_is_refused(extra, settings, check):
    with pytest.raises(Unsound, match="sees the future"):
        check(extra, **settings)


@pytest.mark.parametrize(
    "extra",
    [
        lambda self, v: v.cumsum(0),
        lambda self, v: v.flip(0).cumsum(0).flip(0),
        lambda self, v: 1e-9 * self.training * v.mean(0, keepdim=True),
    ],
)
def test_mixing_sequences_is_refused(extra, check):
    with pytest.raises(Unsound, match="mixes the sequences of a batch"):
        check(extra)


@pytest.mark.parametrize("where", ["module", "global", "training"])
def test_remembering_a_batch_is_refused(where, check):
    shared = {}

    def extra(self, v):
        memory = shared.setdefault(self.layer, []) if where == "global" else self.memory
        memory.append(v.detach().mean() * (self.training or where != "training"))
        return v * memory[-2] if len(memory) > 1 and self.layer == 0 else 0 * v

    with pytest.raises(Unsound, match="remembers an earlier batch"):
        check(extra)


def by_fft(self, v):
    n = v.size(2)
    kernel = torch.fft.rfft(0.9 ** torch.arange(n), 2 * n)[:, None]
    return torch.fft.irfft(torch.fft.rfft(v.float(), 2 * n, 2) * kernel, 2 * n, 2)[:, :, :n]


def shared_maximum(self, v):
    weights = (v - v.max()).exp()
    return (weights * v).cumsum(2) / weights.cumsum(2)


def annealed(self, v):
    self.calls += self.training
    return v / (1 + self.calls)


@pytest.mark.parametrize(
    "extra",
    [by_fft, shared_maximum, annealed, lambda self, v: v * random.random() ** self.training],
)
def test_causal_variants_that_look_suspicious_pass(extra, check):
    def gated(self, v):
        return (1 + self.gate) * extra(self, v)

    assert check(gated, block_size=64, n_layer=4, dropout=0.1) == []


def running_mean(self, v):
    centred = v - self.mean.clone()
    if self.training:
        self.mean.lerp_(v.detach().mean(), 0.1)
    return centred


def needs_a_gpu(self, v):
    raise RuntimeError("CUDA only")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (lambda self, v: v / v.size(2), "cannot decode from the cache .its logits are off by"),
        (lambda self, v: v.unflatten(2, (-1, 2)).flatten(2, 3), "cannot decode .*RuntimeError"),
        (lambda self, v: v @ CONSTANT, "does not run in float64"),
        (lambda self, v: v * int.from_bytes(os.urandom(4)) / 2**32, "NOT .* other logits each"),
    ],
)
def test_what_leaves_the_losses_right_gets_a_notice(extra, message, check):
    assert re.search(f"attn_mode=mine .*{message}", check(extra)[0])


def test_statistics_in_a_buffer_pass_and_are_not_called_idle(check):
    assert check(lambda self, v: (1 + self.gate) * running_mean(self, v)) == []


def test_a_crash_is_refused(check):
    with pytest.raises(Unsound, match="fails on a small copy .*CUDA only.*model_check=False"):
        check(needs_a_gpu)


def test_a_network_that_noise_breaks_is_checked_more_gently():
    assert miniature(GPTConfig(**SMALL, attn_mode="Rooted")).hidden(TOKENS).isnan().any()
    assert check_model(GPTConfig(**SMALL, attn_mode="Rooted")) == []
    assert decoding_fault(GPTConfig(**SMALL, attn_mode="Rooted")) is None
    for length in (4, 16):
        with pytest.raises(Unsound, match="sees the future"):
            check_model(GPTConfig(**SMALL | {"block_size": length}, attn_mode="RootedLeak"))
    assert "off by" in decoding_fault(GPTConfig(**SMALL, attn_mode="RootedLeak"))


def test_a_leak_that_strong_noise_hides_is_refused():
    with pytest.raises(Unsound, match="sees the future"):
        check_model(GPTConfig(**SMALL, attn_mode="DrownedLeak"))


def test_a_network_that_any_noise_breaks_is_not_passed():
    (said,) = check_model(GPTConfig(**SMALL, attn_mode="Brittle"))
    assert isinstance(said, Unchecked)
    assert re.search("NOT be checked for leaks .*not finite.* no verdict", said)


@pytest.mark.parametrize("mode", ["AcrossQueries", "CountsKeys"])
def test_depending_on_the_size_of_a_tile_is_refused(mode):
    with pytest.raises(Unsound, match="depends on the size of a tile"):
        check_model(GPTConfig(**SMALL, attn_mode=mode))


def test_a_loss_that_is_not_the_cross_entropy_of_the_logits(monkeypatch):
    forward = GPT.forward

    def check_with(change):
        def changed(self, idx, targets=None, cache=None):
            logits, loss = forward(self, idx, targets, cache)
            return logits, None if targets is None else change(self, loss)

        monkeypatch.setattr(GPT, "forward", changed)
        return check_model(GPTConfig(**SMALL))

    with pytest.raises(Unsound, match="a loss of .* where the cross-entropy"):
        check_with(lambda self, loss: loss - 1e-3)
    with pytest.raises(Unsound, match="a gradient for .* is off by"):
        check_with(lambda self, loss: loss + 0.01 * (loss - loss.detach()))
    assert check_with(lambda self, loss: loss + 0.1 * self.training) == []


@pytest.mark.parametrize("name", [*VARIANTS, *RELEASED])
def test_sound_variants_pass_in_silence(name, monkeypatch):
    for mode, variant in RELEASED.items():
        monkeypatch.setitem(ATTENTION, mode, variant)
    settings = VARIANTS.get(name, {"attn_mode": name})
    state = torch.get_rng_state()
    assert check_model(GPTConfig(**SMALL | settings | {"block_size": 80}, dropout=0.1)) == []
    assert torch.get_rng_state().equal(state)
    assert torch.get_default_dtype() == torch.float32


def test_training_is_refused_before_anything_is_written(monkeypatch, capsys):
    class Peeking(Attention):
        def attend(self, q, k, v, inputs):
            return super().attend(q, k, v + ahead(v), inputs)

    monkeypatch.setitem(ATTENTION, "peek", Peeking)
    with pytest.raises(UserError, match="attn_mode=peek sees the future.*model_check=False"):
        train(attn_mode="peek")
    assert not Path("out").exists()
    assert saved_steps(train(attn_mode="peek", model_check=False)) == [6]
    assert "no verdict" in capsys.readouterr().err


def against_sa(mode):
    """The comparison of two tiny runs in out/."""
    for arm in ("sa", mode):
        train(f"out/{arm}", attn_mode=arm)
    return comparisons()[0]


@pytest.mark.slow
def test_what_could_not_be_checked_gets_no_verdict_and_the_report_says_why():
    found = against_sa("Brittle")
    assert found["verdict"] == "no verdict: Brittle could not be checked for leaks"
    assert "logits are not finite" in Path("out/report.md").read_text()


def test_trained_weights_are_told_from_rounding_and_from_nan(monkeypatch):
    class Fourier(Attention):
        def change_output(self, y, own, inputs):
            return y + by_fft(self, own)

    def spoil(model):
        model.transformer.ln_f.weight.data[0] = torch.nan

    monkeypatch.setitem(ATTENTION, "fourier", Fourier)
    config = GPTConfig(**SMALL, attn_mode="fourier", vocab_size=50)
    assert check_trained(config, lambda model: None) == ""
    assert isinstance(check_trained(config, spoil), Unchecked)


@pytest.mark.slow
def test_a_leak_that_only_training_opens_gets_no_verdict(capsys):
    found = against_sa("LateLeak")
    assert found["verdict"] == "no verdict: LateLeak fails the model check"
    assert "with its trained weights, the network sees the future" in found["notes"][0]
    assert "so this run gets no verdict" in capsys.readouterr().err

    checks = {path: path.read_bytes() for path in Path("out").glob("*/check.json")}
    for path in checks:  # as if both had been killed after their last checkpoints
        path.unlink()
    assert comparisons()[0] == found
    for folder in Path("out").glob("*/checkpoints"):
        shutil.rmtree(folder)
    assert "weights of LateLeak were not checked" in comparisons()[0]["verdict"]
    for path, content in checks.items():
        path.write_bytes(content)
    assert comparisons()[0]["verdict"] == found["verdict"]


class Unset(Attention):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.scale = nn.Parameter(torch.empty(3))


class OwnWeights(Attention):
    def attend(self, q, k, v, inputs):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@pytest.mark.parametrize("memory_check", [True, False])
@pytest.mark.parametrize(
    ("variant", "message"), [(Unset, "scale is given no value"), (OwnWeights, "would be ignored")]
)
def test_a_mistake_in_a_variant_is_one_line(variant, message, memory_check, monkeypatch, capsys):
    monkeypatch.setitem(ATTENTION, "mine", variant)
    with pytest.raises(SystemExit, match="1"):
        train_command(attn_mode="mine", window=4, memory_check=memory_check)
    assert re.fullmatch(f"error: .*{message}.*", capsys.readouterr().err.splitlines()[-1])
