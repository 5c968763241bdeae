"""What a network computes, as a few numbers from trials on a narrow copy with all its layers.

Runs store these numbers, so the way that a trial is run can never change. Add a kind or a start.
"""

import itertools
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xsagpt.checks import miniature
from xsagpt.model import GPT, GPTConfig
from xsagpt.settings.plugins import stand_in_for
from xsagpt.system.files import digest

Trial = dict[str, Any]  # kind, start, sizes (settings changed), length, dtype; then numbers
SHORT, LONGEST = 48, 4096
LENGTHS = {"medium": 600, "long": LONGEST}  # a backward pass at the longest would cost too much
TOLERANCE = {"float64": 1e-6, "float32": 1e-3}
SHOWS = {
    "disturbed": "with ordinary weights",
    "extreme": "with large weights",
    "medium": "in training on a longer sequence",
    "long": "on a long sequence",
}


def redraw_as_released(model: GPT) -> None:
    """Trials of releases up to 0.3.0 began at their initial weights, rounded. Those drew every
    matrix of an idea by one rule, under which some round to 1 if init=fan_in."""
    for name, p in model.named_parameters():
        owner, _, leaf = name.rpartition(".")
        stated = leaf in getattr(model.get_submodule(owner), "init_std", {})
        if model.config.init == "fan_in" and ".h." in name and p.dim() >= 2 and not stated:
            generator = torch.Generator().manual_seed(zlib.crc32(f"0 {name}".encode()))
            draw = torch.empty(p.shape).normal_(generator=generator).to(p)
            if p.any() and torch.allclose(p, draw * p.norm() / draw.norm()):  # not set by the idea
                p.copy_(draw * (0 if "c_proj" in name else p[0].numel() ** -0.5))


@torch.no_grad()
def disturb(model: GPT, start: str, extreme: bool) -> None:
    """Trained weights do not depend on how they were first drawn, so a trial's are noise around 0,
    or 1 in a norm. An idea that cannot run there starts at its initial weights, rounded.

    Extreme weights reach caps and clamps. The branches then add next to nothing to the residual
    stream, or the layers would amplify rounding. Their changes still show in the gradients."""
    if start == "0.3.0":
        redraw_as_released(model)
    for name, p in model.named_parameters():
        if start == "plain":
            p.fill_(p.dim() == 1 and name.endswith(".weight"))
        else:
            p.round_()  # drops the small random start, whose last bits depend on the processor
    miniature.disturb(model, lambda name: (1e-6 if "c_proj" in name else 4) if extreme else 1)


def summary(name: str, tensor: Tensor, floor: float) -> Tensor:
    """Its size, and its direction along a random one: a small tensor counts as a large one does."""
    tensor = tensor.detach().double()
    if not tensor.isfinite().all():
        raise FloatingPointError(f"{name} is not finite")
    size = tensor.norm() + floor
    direction = miniature.noise(f"along {name}", tensor)
    return torch.stack([size.log(), (tensor * direction).sum() / size])


def run_trial(network: Any, config: GPTConfig, trial: Trial) -> list[float]:
    """`network` is the class GPT. Raises whatever its code raises."""
    kind, floor = trial["kind"], 1e-7 if trial["dtype"] == "float64" else 1e-2
    small = replace(config, **trial["sizes"])
    with miniature.seeded(0), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        model = network(small, 0).to(getattr(torch, trial["dtype"]))
        disturb(model, trial["start"], extreme=kind == "extreme")
        shape = (1 if kind in LENGTHS else 2, trial["length"] + 1)
        last = small.vocab_size - 1
        tokens = torch.from_numpy(np.random.RandomState(0).randint(last, size=shape))
        tokens[:, shape[1] // 8] = small.end_of_text % small.vocab_size
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        torch.default_generator.manual_seed(1)  # whatever building the network has drawn
        parts = []
        if kind != "long":
            with torch.enable_grad():
                loss = model.train()(inputs, targets)[1]
                loss.backward()
            gradients = {n: p.grad for n, p in model.named_parameters() if p.grad is not None}
            parts.append(summary("loss", loss, floor))
            parts.append(torch.stack([summary(n, g, floor) for n, g in gradients.items()]).sum(0))
        with torch.no_grad():
            parts.append(summary("logits", model.eval()(inputs)[0], floor))
    return [round(number, 9) for number in torch.cat(parts).tolist()]


def attempts(config: GPTConfig, kind: str) -> Iterator[Trial]:
    """The cheapest first. A variant's own code can rule out a size, a length or float64."""
    common = {"vocab_size": min(config.vocab_size, miniature.VOCABULARY), "dropout": 0.0}
    narrow, longest = miniature.narrow(config), min(config.block_size, LONGEST)
    choices = [narrow, miniature.shallow(config)]
    if kind in LENGTHS and config.n_head > 2:
        two_heads = {"n_head": 2, "n_embd": 2 * narrow["head_dim"]}
        grouped = {"n_kv_head": 1} if config.n_kv_head else {}
        choices.insert(0, narrow | two_heads | grouped)
    lengths = dict.fromkeys([min(LENGTHS.get(kind, SHORT), longest), longest])
    dtypes = ["float64"] if kind == "extreme" else TOLERANCE
    for sizes in choices:
        for length, dtype, start in itertools.product(lengths, dtypes, ["plain", "rounded"]):
            yield {
                "kind": kind,
                "start": start,
                "sizes": common | sizes,
                "length": length,
                "dtype": dtype,
            }
        if kind == "extreme" and sizes is narrow:
            return  # not worth a copy at the full width


def shapes(network: Any, config: GPTConfig) -> str | None:
    """Of the weights at the run's own size."""
    with suppress(Exception), miniature.seeded(0), torch.device("meta"):
        return digest({name: list(p.shape) for name, p in network(config, 0).named_parameters()})
    return None


def take(network: Any, config: GPTConfig, kinds: Iterable[str] = SHOWS) -> dict[str, Any]:
    """No trials if the network does not run on the CPU."""
    skipped = {"medium": config.block_size <= SHORT, "long": config.block_size <= LENGTHS["medium"]}
    trials: list[Trial] = []
    for kind in (kind for kind in kinds if not skipped.get(kind)):
        for trial in attempts(config, kind):
            with suppress(Exception):  # the user's code, which may raise anything
                trials.append(trial | {"numbers": run_trial(network, config, trial)})
                break
        if not trials:
            break
    return {"shapes": shapes(network, config), "trials": trials}


def difference(stored: dict[str, Any], config: GPTConfig) -> str | None:
    """How today's network departs from a stored fingerprint. None if it does not."""
    network = stand_in_for(config)
    if stored["shapes"] and shapes(network, config) != stored["shapes"]:
        return "it has other weights"
    for trial in stored["trials"]:
        try:
            numbers = run_trial(network, config, trial)
        except Exception as error:
            return f"its small copy now fails with {type(error).__name__}: {error}"
        if not np.allclose(numbers, trial["numbers"], rtol=0, atol=TOLERANCE[trial["dtype"]]):
            return f"it computes something else {SHOWS[trial['kind']]}"
    return None
