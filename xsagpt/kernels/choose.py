"""For each layer, the fastest back end that agrees with what model.py says.

Every back end here hands what it cannot do to `ops.attention`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xsagpt import model as network
from xsagpt.kernels import cpu
from xsagpt.kernels.folded import can_fold, folded, folded_in_our_kernel
from xsagpt.kernels.trial import Trial, Unsuited, trials
from xsagpt.model import GPTConfig
from xsagpt.net import ops
from xsagpt.net.blocked import causal_in_blocks
from xsagpt.net.inputs import Backend
from xsagpt.net.rules import Rules
from xsagpt.system.console import notice

GAUSSIAN = getattr(network, "Gaussian", None)  # a user may have deleted local
Candidates = dict[str, Callable[[], Backend]]  # a name -> a test, which returns it or raises


def choose_backends(
    config: GPTConfig, device: torch.device, dtype: torch.dtype, compiled: bool
) -> list[Backend]:
    """For GPT's constructor. Of layers that ask for the same, the first stands for the others."""
    backends: list[Backend] = []
    chosen: dict[Any, Backend] = {}
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        torch.manual_seed(0)
        for own in trials(config, device):
            if len(own) != 1:  # another kind of mixer, or a block with several
                backends.append(ops.attention)
                continue
            on_offer = candidates(own[0], config, dtype, compiled)
            kind = (type(own[0].layer), *on_offer)
            if kind not in chosen:
                chosen[kind] = first_that_passes(on_offer)
            backends.append(chosen[kind])
    return backends


def candidates(trial: Trial, config: GPTConfig, dtype: torch.dtype, compiled: bool) -> Candidates:
    """Those worth trying, fastest first."""
    calls, found = trial.calls(), Candidates()
    if not calls:
        return found
    gaussian = all(only_gaussian(rules) for *_, rules in calls)
    if compiled and trial.x.is_cuda and not all(rules.are_plain() for *_, rules in calls):
        if gaussian:
            found["local's fused kernel"] = partial(try_triton, trial, config, dtype)
        found["FlexAttention"] = partial(try_flex, trial, config, dtype)
    if gaussian:
        found["local's hand-written gradient"] = partial(try_by_hand, trial)
    if compiled and trial.x.is_cpu and not config.dropout:
        folds = all(can_fold(rules, q) for q, _, _, rules in calls)
        suited = [rules for q, k, v, rules in calls if cpu.suits(q, k, v, rules, 0.0)]
        short = cpu.is_faster(config.n_sink + config.block_size)
        if short and any(folds or rules.score is None for rules in suited):
            ours = folded_in_our_kernel if folds else cpu.attention
            found["the kernel for short sequences"] = partial(trial.agreeing, ours, torch.float32)
        if folds:
            found["PyTorch's fused kernel"] = partial(trial.agreeing, folded, torch.float32)
    return found


def first_that_passes(on_offer: Candidates) -> Backend:
    for name, test in on_offer.items():
        try:
            return test()
        except Exception as failure:  # also a compiler's, or the user's code's
            reason = str(failure).strip().split("\n")[0][:200] or type(failure).__name__
            notice(f"{name} is not used ({reason}); attention is slower without it", True)
    return ops.attention


def triton_refusal() -> str | None:
    if torch.cuda.is_available() and torch.cuda.get_device_capability()[0] < 8:  # such as a T4
        return "Triton uses no tensor cores on this GPU, so it may well be the slower"
    return None


def one_logit(rules: Rules, q: Tensor) -> Tensor:
    """It needs a gradient if the score function reads anything learned."""
    first = q.new_zeros(1, 1, 1, 1, dtype=torch.long)
    return rules.score(first.float(), first, first, first, first) if rules.score else first


def flex_refusal(rules: Rules, q: Tensor, dropout: float, deterministic: bool) -> str | None:
    if dropout or rules.weigh:
        return "it takes neither dropout nor weigh_logits"
    if deterministic and one_logit(rules, q).requires_grad:  # atomics, and torch does not object
        return "deterministic=True, and it adds up change_logits' gradients in no fixed order"
    return triton_refusal()


def try_flex(trial: Trial, config: GPTConfig, dtype: torch.dtype) -> Backend:
    from xsagpt.kernels import flex

    deterministic = torch.are_deterministic_algorithms_enabled()
    for q, _, _, rules in trial.calls():
        if reason := flex_refusal(rules, q, config.dropout, deterministic):
            raise Unsuited(reason)
    for backend in flex.BY_TILE_SIZE:
        try:
            return trial.agreeing(backend, dtype, compiled=True)
        except Exception as failure:  # torch wraps Triton's error in several ways
            if "out of resource" not in str(failure):
                raise
    raise RuntimeError("even its smallest tiles need more shared memory than this GPU has")


# local's two back ends. They have its formula written out, so an edit to it must turn them off.


def only_gaussian(rules: Rules) -> bool:
    rest = Rules(rules.mask, None, rules.weigh, rules.kept_share)
    return type(rules.score) is GAUSSIAN and rest.are_plain()


def by_hand(q: Tensor, k: Tensor, v: Tensor, rules: Rules, p: float) -> Tensor:
    if not only_gaussian(rules):
        return ops.attention(q, k, v, rules, p)
    score: Any = rules.score
    return causal_in_blocks(q, k, v, p, score.centre, score.width)


def in_triton(q: Tensor, k: Tensor, v: Tensor, rules: Rules, p: float) -> Tensor:
    from xsagpt.kernels.gaussian_op import gaussian_attention

    if q.shape != k.shape or not only_gaussian(rules):  # the kernel takes no cache
        return by_hand(q, k, v, rules, p)
    score: Any = rules.score
    ys = [
        gaussian_attention(q, k, part, score.centre, score.width) for part in v.split(q.size(3), 3)
    ]
    return torch.cat(ys, dim=3) if len(ys) > 1 else ys[0]


def try_by_hand(trial: Trial) -> Backend:
    return trial.agreeing(by_hand, torch.float32 if trial.x.is_mps else torch.float64)


def try_triton(trial: Trial, config: GPTConfig, dtype: torch.dtype) -> Backend:
    if reason := triton_refusal():
        raise Unsuited(reason)
    if dtype == torch.float32 or config.dropout:
        raise Unsuited("it needs bfloat16 or float16, and no dropout")
    if config.head_size not in (16, 32, 64, 128, 256):
        raise Unsuited("it needs a head_dim of 16, 32, 64, 128 or 256")
    try_by_hand(trial)  # in 16 bits, a slight edit would pass for rounding
    return trial.agreeing(in_triton, dtype)
