"""The check before training, on miniatures of the run's network. docs/model-check.md describes it.

What would make the losses wrong is refused. What leaves them right gets a notice.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xsagpt.checks.leaks import Inconclusive, Leak, Trial, in_float64
from xsagpt.checks.miniature import VOCABULARY, forgetting, miniature, random_tokens, seeded
from xsagpt.configurator import Settings
from xsagpt.console import UserError, notice
from xsagpt.model import GPT, GPTConfig
from xsagpt.networks import translates

LONGEST = 4096  # positions; a variant may well build a T x T matrix


class Unsound(UserError):
    """The network's losses would mean nothing."""


class WrongLoss(Exception):
    """The message says how the loss differs from the cross-entropy of the logits."""


def check_leaks(config: GPTConfig) -> list[str]:
    def check_positions(trial: Trial) -> None:
        trial.no_future()
        if getattr(config, "document_mask", False):
            trial.no_other_document()

    notices = []
    deep = miniature(config)
    for training in (False, True):
        trial = Trial(deep, 3, training)
        if trial.no_earlier_batch():
            notices.append("keeps statistics of earlier training batches in its buffers")
        trial.no_other_sequence()
        check_positions(trial)

    # The opposite noise opens a gate that the first happened to shut.
    short = miniature(config, slim=True, noise=-1)
    for training in (False, True):
        check_positions(Trial(short, min(config.block_size, 32), training))

    if config.block_size > short.config.block_size:
        long = miniature(config, LONGEST, slim=True)
        for training in (False, True):
            check_positions(Trial(long, 2, training))
    return notices


def leaks_in_float64(config: GPTConfig) -> list[str]:
    with in_float64():
        return check_leaks(config)


def leaks_in_float32(config: GPTConfig) -> list[str]:
    return [*check_leaks(config), "does not run in float64, so a leak below 1e-4 would be missed"]


def loss_and_gradients(model: GPT, plain: bool) -> tuple[float, dict[str, Tensor]]:
    tokens = random_tokens(model.config, 2)
    idx, targets = tokens[:, :-1], tokens[:, 1:].clone()
    targets[0, 0] = -1  # skipped
    with seeded(0), forgetting(model):
        if plain:
            logits = model.logits(model.hidden(idx))
            loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)
        else:
            loss = model(idx, targets)[1]
        if not torch.is_grad_enabled():
            return loss.item(), {}
        weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
        gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    return loss.item(), dict(zip(weights, gradients, strict=True))


def loss_fault(model: GPT) -> str | None:
    """How the loss that GPT.forward makes in chunks differs from the plain formula."""
    loss, gradients = loss_and_gradients(model, plain=False)
    plain_loss, plain_gradients = loss_and_gradients(model, plain=True)
    if abs(loss - plain_loss) > 5e-6 * max(1, plain_loss):
        return f"a loss of {loss:.6f} where the cross-entropy of GPT.logits is {plain_loss:.6f}"
    total = torch.nn.utils.get_total_norm(list(plain_gradients.values()))
    for name, plain in plain_gradients.items():
        error = (gradients[name] - plain).norm()
        if error > 1e-3 * plain.norm() + 1e-5 * total:  # some gradients are nothing but rounding
            return (
                f"a gradient for {name} that is off by {error:.1e}, where that of the "
                f"cross-entropy of GPT.logits has norm {plain.norm():.1e}"
            )
    return None


def check_loss(model: GPT) -> list[str]:
    model.eval()
    with torch.no_grad():
        fault = loss_fault(model)
        if fault and fault != loss_fault(model):
            raise Inconclusive("the same tokens and seed give another loss each time")
    if fault := fault or loss_fault(model):
        raise WrongLoss(f"gets {fault}")
    if fault := loss_fault(model.train()):  # an extra term, say; val_loss is still right
        return [f"gets, in training only, {fault}"]
    return []


@torch.no_grad()
def cache_fault(model: GPT) -> str | None:
    """How decoding a miniature from the cache differs from reading the whole sequence."""
    idx = random_tokens(model.config, 2)[:, :-1]
    length = idx.size(1)
    # A prompt, single tokens, and then several at once.
    edges = sorted({0, length // 2, length // 2 + 1, min(length // 2 + 2, length), length})
    with seeded(0), forgetting(model.eval()):
        whole = model(idx)[0]
    try:
        with seeded(0), forgetting(model):
            cache = model.new_cache()
            pieces = [model(idx[:, a:b], cache=cache)[0] for a, b in pairwise(edges)]
        error = (torch.cat(pieces, dim=1) - whole).nan_to_num(0).abs().max()
    except Exception as failure:  # the user's code, which may raise anything
        return f"{type(failure).__name__}: {failure}"
    return f"its logits are off by {error:.1e}" if error > 1e-3 else None


def check_fast_paths(config: GPTConfig) -> list[str]:
    model = miniature(config)
    notices = check_loss(model)
    if fault := cache_fault(model):
        notices.append(
            f"cannot decode from the cache ({fault}). Its losses are right, but do not trust "
            "the text that it generates"
        )
    return notices


def attempt(what: str, config: GPTConfig, *ways: Callable[[GPTConfig], list[str]]) -> list[str]:
    """The notices of the first way that runs. A variant may need a GPU, or refuse float64."""
    for way in ways:
        try:
            return way(config)
        except (Leak, WrongLoss) as fault:
            raise Unsound(
                f"the network with attn_mode={config.attn_mode} {fault}. Its losses would mean "
                "nothing. Mend model.py, or go on with --model_check=False and get no verdict."
            ) from None
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
    return [f"could NOT be checked for {what} on a small copy ({reason})"]


def check_translator(config: Any) -> list[str]:
    from xsagpt.translation.check import fault

    if found := fault(config):
        raise Unsound(
            f"the network with attn_mode={config.attn_mode} and attn_place={config.attn_place} "
            f"{found}. Mend model.py, or go on with --model_check=False and get no verdict."
        )
    return []


def check_model(config: GPTConfig) -> list[str]:
    """Raises Unsound, or returns what the user should be told."""
    if translates(config):
        return check_translator(config)
    with torch.compiler.set_stance("force_eager"):
        found = attempt("leaks", config, leaks_in_float64, leaks_in_float32)
        found += attempt("its loss and its cache", config, check_fast_paths)
    return [f"the network with attn_mode={config.attn_mode} {finding}" for finding in found]


def check_before_training(s: Settings) -> None:
    if not s.model_check:
        notice("model_check=False: the network is not checked, and reports will give no verdict")
        return
    for finding in check_model(s.model_config(VOCABULARY)):
        notice(finding)
