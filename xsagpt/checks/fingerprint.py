"""What a network computes, as a few numbers from trials on a narrow copy with all its layers.

Runs store these numbers, so the way that they are made can never change. Add a trial instead.
"""

import platform
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xsagpt.checks import miniature
from xsagpt.files import digest
from xsagpt.model import GPT, GPTConfig
from xsagpt.networks import stand_in_for

Trial = dict[str, Any]  # kind, sizes (the settings changed), length, dtype; and once run, numbers
SHORT, LONGEST = 48, 4096
LENGTHS = {"medium": 600, "long": LONGEST}  # a backward pass at the longest would cost too much
TOLERANCE = {"float64": 1e-6, "float32": 1e-3}
INITIAL_TOLERANCE = 3e-4  # other processors round the float32 initial values differently
SHOWS = {
    "initial": "with its initial weights",
    "disturbed": "once its weights have moved",
    "extreme": "with large weights",
    "dropout": "under dropout",
    "medium": "in training on a longer sequence",
    "long": "on a long sequence",
}


def machine() -> str:
    return f"{torch.__version__} {platform.machine()} {torch.backends.cpu.get_cpu_capability()}"


@torch.no_grad()
def disturb(model: GPT, extreme: bool) -> None:
    """Extreme weights reach caps and clamps. The branches then add next to nothing to the residual
    stream, or the layers would amplify rounding. Their changes still show in the gradients."""
    for p in model.parameters():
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
        if kind != "initial":
            disturb(model, extreme=kind == "extreme")
        shape = (1 if kind in LENGTHS else 2, trial["length"] + 1)
        last = small.vocab_size - 1
        tokens = torch.from_numpy(np.random.RandomState(0).randint(last, size=shape))
        tokens[:, shape[1] // 8] = getattr(small, "end_of_text", -1) % small.vocab_size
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
    common = {
        "vocab_size": min(config.vocab_size, miniature.VOCABULARY),
        "dropout": config.dropout if kind == "dropout" else 0.0,
    }
    narrow, longest = miniature.narrow(config), min(config.block_size, LONGEST)
    choices = [narrow, miniature.shallow(config)]
    if kind in LENGTHS and config.n_head > 2:
        two_heads = {"n_head": 2, "n_embd": 2 * narrow["head_dim"]}
        grouped = {"n_kv_head": 1} if getattr(config, "n_kv_head", None) else {}
        choices.insert(0, narrow | two_heads | grouped)
    for sizes in choices:
        for length in dict.fromkeys([min(LENGTHS.get(kind, SHORT), longest), longest]):
            for dtype in ["float64"] if kind == "extreme" else TOLERANCE:
                yield {"kind": kind, "sizes": common | sizes, "length": length, "dtype": dtype}
        if kind == "extreme" and sizes is narrow:
            return  # not worth a copy at the full width


def shapes(network: Any, config: GPTConfig) -> str | None:
    """Of the weights at the run's own size."""
    with suppress(Exception), miniature.seeded(0), torch.device("meta"):
        return digest({name: list(p.shape) for name, p in network(config, 0).named_parameters()})
    return None


def take(network: Any, config: GPTConfig, kinds: Iterable[str] = SHOWS) -> dict[str, Any]:
    """No trials if the network does not run on the CPU."""
    skipped = {"dropout": not config.dropout, "medium": config.block_size <= SHORT}
    skipped["long"] = config.block_size <= LENGTHS["medium"]
    trials: list[Trial] = []
    for kind in (kind for kind in kinds if not skipped.get(kind)):
        for trial in attempts(config, kind):
            with suppress(Exception):  # the user's code, which may raise anything
                trials.append(trial | {"numbers": run_trial(network, config, trial)})
                break
        if not trials:
            break
    return {"shapes": shapes(network, config), "machine": machine(), "trials": trials}


def difference(stored: dict[str, Any], config: GPTConfig) -> str | None:
    """How today's network departs from a stored fingerprint. None if it does not."""
    network = stand_in_for(config)
    if stored["shapes"] and shapes(network, config) != stored["shapes"]:
        return "it has other weights"
    for trial in stored["trials"]:
        if trial["kind"] == "dropout" and stored["machine"] != machine():
            continue  # its draws depend on the build of torch
        try:
            numbers = run_trial(network, config, trial)
        except Exception as error:
            return f"its small copy now fails with {type(error).__name__}: {error}"
        tolerance = TOLERANCE[trial["dtype"]]
        if trial["kind"] == "initial" and stored["machine"] != machine():
            tolerance = max(tolerance, INITIAL_TOLERANCE)
        if not np.allclose(numbers, trial["numbers"], rtol=0, atol=tolerance):
            return f"it computes something else {SHOWS[trial['kind']]}"
    return None
