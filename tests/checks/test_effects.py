"""All that is asked for has an effect, or the user is told before training."""

import re
from pathlib import Path

import pytest

from tests.mistakes import mistakes  # noqa: F401
from tests.runs import saved_steps, train
from xsagpt.checks import effects
from xsagpt.checks.check import Unchecked, Unsound, check_model
from xsagpt.checks.miniature import in_float64
from xsagpt.model import ATTENTION, GPT, GPTConfig

SMALL = {"n_layer": 2, "n_head": 2, "n_embd": 16, "block_size": 16, "vocab_size": 100}
MODERN = {"qk_norm": True, "value_residual": True, "tie_head": False, "init": "fan_in"}


def idle(mode, **settings):
    with in_float64():
        return effects.find_idle(GPTConfig(**SMALL | settings, attn_mode=mode), GPT, 1.0)


@pytest.mark.parametrize(
    ("mode", "settings", "message"),
    [
        ("Sharper", MODERN, "scaling of q in change_qkv of Sharper, .* use change_normed_qk"),
        ("LearnedSharper", {"qk_norm": True}, "scaling of q in change_qkv of LearnedSharper"),
        ("SharperAndSquashed+xsa", {"qk_norm": True}, "q in change_qkv of SharperAndSquashed"),
        ("RowConstant", {}, "without change_logits of RowConstant"),
        ("xsa+Placebo", {}, "without change_output of Placebo"),
        ("Stuck", MODERN, "never trains the weights of Stuck, such as .*first"),
        ("Nowhere+xsa", {"n_layer": 3}, "has Nowhere in none of its layers"),
        ("WideWindow", {"block_size": 48}, "without change_mask of WideWindow"),
        ("OwnForward", {"qk_norm": True}, "without qk_norm=True"),
        ("SameRope", {}, "without encode_positions of SameRope"),
        ("Optional", {"options": {"used": 0.2, "forgotten": [3]}}, r"without forgotten=\[3\]"),
        ("Averaging", {"n_kv_head": 1}, "without n_kv_head=1"),
        ("delta", {"qk_norm": True}, "without qk_norm=True"),
        ("xsa", {"local_window": "head"}, "without local_window=head"),
        ("sa", {"window": 16}, "without window=16"),
        ("sa", {"pos_emb": "learned", "rope_base": 500.0}, "without rope_base=500"),
        ("sa", {"mlp": "relu2", "gelu": "tanh"}, "without gelu=tanh"),
        ("sa", {"n_layer": 1, "value_residual": True}, "without value_residual=True"),
        ("sa", {"attn_layers": (1,)}, "without attn_layers"),
        ("local", {"n_layer": 4, "attn_layers": (0, 1)}, "without attn_layers"),
    ],
)
def test_what_has_no_effect_is_named_once(mode, settings, message):
    table = dict(ATTENTION.classes)
    (said,) = idle(mode, **settings)
    assert re.search(message, said)
    assert ATTENTION.classes == table


@pytest.mark.parametrize(
    ("mode", "settings"),
    [
        ("Sharper", {}),
        ("SharperAfterNorm", MODERN),
        ("FromZero", MODERN),
        ("conv+xsa", {"options": {"conv_width": 2}}),
        ("delta", {"qk_norm": True, "n_layer": 4}),
        ("xsa", MODERN | {"xsa_gate": True, "dropout": 0.1, "logit_cap": 50.0}),
        ("OnlyGradients", {}),
        ("WideWindow", {"block_size": 64}),
        ("sa", {"block_size": 64, "window": 63, "gelu": "tanh"}),
    ],
)
def test_what_has_an_effect_however_hidden_gets_no_notice(mode, settings):
    assert idle(mode, **settings) == []


@pytest.mark.parametrize(
    ("mode", "settings", "ignored"),
    [
        ("OwnForward+xsa", {}, "change_output of xsa"),
        ("gate+OwnForward", {}, "change_output of gate"),
        ("OwnForward", {"window": 4, "attn_layers": (1,)}, "window=4"),
        ("OwnHeads+conv", {"options": {"conv_width": 2}}, "change_qkv of conv"),
        ("Averaging", {"window": 4}, "window=4"),
    ],
)
def test_a_forward_that_skips_the_hooks_or_the_window_is_refused(mode, settings, ignored):
    with pytest.raises(Unsound, match=f"ignores {ignored}, because .* has a `.*` of its own"):
        check_model(GPTConfig(**SMALL | settings, attn_mode=mode))


@pytest.mark.slow
def test_a_forward_is_not_blamed_for_what_is_idle_anyway():
    (said,) = check_model(GPTConfig(**SMALL, attn_mode="Wrapping+Placebo", window=4))
    assert "without change_output of Placebo" in said
    assert not isinstance(said, Unchecked)


@pytest.mark.slow
def test_a_placebo_is_trained_after_a_notice(capsys):
    assert saved_steps(train(attn_mode="Placebo")) == [6]
    assert "Placebo, so that has no effect" in capsys.readouterr().err


def test_a_misspelt_hook_is_refused():
    with pytest.raises(ValueError, match="nothing calls `change_outputs`.*mean change_output"):
        GPTConfig(attn_mode="Misspelt")


def test_the_hooks_of_an_idea_in_a_file_are_tried():
    Path("idea.py").write_text(
        "from xsagpt.model import Attention\n"
        "class Doubled(Attention):\n"
        "    def change_qkv(self, q, k, v, inputs):\n"
        "        return q, 2 * k, v\n"
    )
    (said,) = idle("idea.py+gate", qk_norm=True)
    assert "scaling of k in change_qkv of idea.py" in said
    assert "idea.py" not in list(ATTENTION)
