"""The check of a network, before training and after it. docs/new-variant.md describes it.

What would make the losses wrong is refused. What leaves them right gets a notice. What cannot be
judged may be trained, but gets no verdict.
"""

import traceback
from collections.abc import Callable
from contextlib import nullcontext, suppress
from copy import copy
from functools import partial

import torch

from xsagpt.checks import effects, leaks, pieces
from xsagpt.checks.leaks import Fault, Inconclusive
from xsagpt.checks.miniature import VOCABULARY, NoMiniature, in_float64, miniature, seeded
from xsagpt.configurator import Settings
from xsagpt.model import GPT, GPTConfig
from xsagpt.settings.plugins import stand_in_for
from xsagpt.system.console import UserError, notice, waiting
from xsagpt.system.device import one_thread

# Of the noise on the weights. Strong noise can make a weight under a root or a logarithm negative.
STRENGTHS = (1.0, 0.1, 1e-3, 1e-5)
IN_FLOAT32 = STRENGTHS[:2]  # with less, a leak behind a gate that starts at 0 is lost in rounding
Check = Callable[[float], list[str]]  # the noise's strength -> notices; it may raise Fault
Fill = Callable[[GPT], object]


class Unsound(UserError):
    """The network's losses would mean nothing."""


class Crash(Fault):
    """The network cannot be trained at all."""


class Unchecked(str):
    """A notice that the network could not be judged. Its runs get no verdict."""


def describe(error: Exception) -> str:
    """With the last line of an idea's file that it came through."""
    if isinstance(error, Inconclusive):
        return str(error)
    cause = error.__cause__ if isinstance(error, NoMiniature) and error.__cause__ else error
    frames = traceback.walk_tb(cause.__traceback__)
    lines = [(f.f_code.co_filename, n) for f, n in frames if "__source__" in f.f_globals]
    place = f"{lines[-1][0]}, line {lines[-1][1]}: " if lines else ""
    return f"{place}{type(cause).__name__}: {cause}"


def attempt(
    what: str, check: Check, float64: bool = True, if_float32: str = "", must_run: bool = True
) -> list[str]:
    """The notices of `check`, with the strongest noise that the network can stand, and in float64
    if it runs so."""
    for wide in (True, False) if float64 else (False,):
        for strength in STRENGTHS if wide or not float64 else IN_FLOAT32:
            try:
                with in_float64() if wide else nullcontext():
                    return check(strength) + ([if_float32] if if_float32 and not wide else [])
            except Fault:
                raise
            except Exception as error:  # the user's code, which may raise anything
                last = error
                if isinstance(error, NoMiniature):  # which is not the noise's doing
                    break
    if must_run and not isinstance(last, Inconclusive):
        raise Crash(f"fails on a small copy on the CPU ({describe(last)})")
    return [Unchecked(f"could NOT be checked for {what} on a small copy ({describe(last)})")]


def check_leaks_and_tiles(config: GPTConfig, strength: float) -> list[str]:
    deep = miniature(config, strength=strength)
    leaks.in_small_copies(config, deep, strength)
    pieces.check_tiles(deep)
    pieces.check_output_changed_once(deep)
    return []


def check_loss_and_cache(config: GPTConfig, strength: float) -> list[str]:
    model = miniature(config, strength=strength)
    pieces.check_reloaded(model)
    pieces.check_loss(model)
    notices = []
    if fault := pieces.cache_fault(model):
        notices.append(
            f"cannot decode from the cache ({fault}). Training does not use it, but do not trust "
            "the text that it generates"
        )
    return notices


@one_thread()
def decoding_fault(config: GPTConfig) -> str | None:
    """How this network's logits from the cache differ from those of the whole sequence."""
    for strength in STRENGTHS:
        with suppress(Inconclusive):
            return pieces.cache_fault(miniature(config, strength=strength))
    return "that could not be checked, since a small copy's logits are not finite"


def findings_on(config: GPTConfig, idle_parts: bool) -> list[str]:
    network = stand_in_for(config)
    if own := getattr(network, "leaks_in_small_copy", None):  # it is no language model
        found = attempt("leaks", partial(own, config))
    else:
        coarse = "does not run in float64, so a leak below 1e-4 would be missed"
        found = attempt("leaks", partial(check_leaks_and_tiles, config), if_float32=coarse)
        if not first_doubt(found):  # what hindered that, such as chance, would mislead this
            found += attempt("its loss", partial(check_loss_and_cache, config), float64=False)
    if doubt := first_doubt(found):
        return [Unchecked(f"{doubt}, so its runs get no verdict")]
    found += attempt("ignored parts", partial(effects.refuse_bypass, config, network))
    if idle_parts:  # as plain text, since the losses are right even if this cannot be judged
        idle = attempt(
            "parts without effect", partial(effects.find_idle, config, network), must_run=False
        )
        found += map(str, idle)
    return found


@waiting("checking the network")
@one_thread()
def check_model(config: GPTConfig, idle_parts: bool = True) -> list[str]:
    """Raises Unsound, or returns what the user should be told. Looking for `idle_parts`, which
    have no effect, is of use only before training."""
    subject = f"the network with {'idea' if config.idea else 'attn_mode'}={config.label}"
    try:
        with torch.compiler.set_stance("force_eager"):
            found = findings_on(config, idle_parts)
    except Fault as fault:
        why = "" if isinstance(fault, Crash) else " Its losses would mean nothing."
        raise Unsound(
            f"{subject} {fault}.{why} Mend its code, or go on with --model_check=False and get "
            "no verdict."
        ) from None
    return [type(finding)(f"{subject} {finding}") for finding in found]


def in_weights(config: GPTConfig, fill: Fill, float64: bool, rounding: float) -> None:
    """Raises Fault if a logit that must not move does so by more than `rounding`."""
    network = stand_in_for(config)
    precision = in_float64 if float64 else nullcontext
    with torch.compiler.set_stance("force_eager"), seeded(0):
        with precision():
            model = network(copy(config), 0)
        fill(model)  # outside, or the stored bytes would be read as float64
        with precision():
            getattr(network, "leaks_in_weights", leaks.in_trained)(model, rounding)


@waiting("checking the trained weights for leaks")
def check_trained(config: GPTConfig, fill: Fill) -> str:
    """Training can open a leak that no noise did. `fill` gives a network the trained weights.
    Returns what is wrong with them, or an Unchecked; empty if they pass."""
    with suppress(Exception):  # most networks pass to the last bit, and need no float64
        in_weights(config, fill, float64=False, rounding=0.0)
        return ""
    for float64, rounding in ((True, 1e-9), (False, 1e-3)):  # real layers round more than small
        try:
            in_weights(config, fill, float64, rounding)
            return ""
        except Fault as fault:
            return f"with its trained weights, the network {fault}"
        except Exception as error:  # the user's code, which may raise anything
            reason = describe(error)
    return Unchecked(f"its trained weights could NOT be checked for leaks ({reason})")


def first_doubt(findings: list[str]) -> str:
    return next((finding for finding in findings if isinstance(finding, Unchecked)), "")


def check_before_training(s: Settings) -> str:
    """Raises Unsound. Returns why the network could not be judged, or nothing."""
    if not s.model_check:
        notice("model_check=False: the network is not checked, and reports will give no verdict")
        return ""
    for finding in (findings := check_model(s.model_config(VOCABULARY))):
        notice(finding)
    return first_doubt(findings)
