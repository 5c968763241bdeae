"""The optimisers and the schedule. An idea can subclass each: see docs/new-variant.md."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from xsagpt.net.part import Option, Part  # noqa: F401 (ideas import Option from here)
from xsagpt.parallel.dealing import shared_map
from xsagpt.parallel.shards import keep_own_rows, own, own_rows, stack_whole, whole

NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # x -> a x + b x^3 + c x^5 on each singular value
BATCH_NUMBERS = 2**27  # in the matrices that Muon takes together, to bound the memory
Group = dict[str, Any]  # weights that share a learning rate and a weight decay


class Schedule(Part):
    """A linear warm-up, and then a decay from learning_rate to min_lr."""

    part_kind = "schedule"

    def __init__(self, config: Any) -> None:
        self.take_options(config)

    def rate(self, step: int) -> float:
        """For the update that follows `step` finished ones."""
        s = self.config
        if not s.decay_lr:
            return s.learning_rate
        if step < s.warmup_iters:
            return s.learning_rate * (step + 1) / (s.warmup_iters + 1)
        if step >= s.lr_decay_iters:
            return s.min_lr
        length = s.lr_decay_iters - s.warmup_iters
        if s.schedule == "wsd":  # flat until the last part of the run
            length = min(length, s.decay_fraction * s.lr_decay_iters)
        progress = max(0.0, 1 - (s.lr_decay_iters - step) / length)
        return s.min_lr + (s.learning_rate - s.min_lr) * self.remaining(progress)

    def remaining(self, progress: float) -> float:
        """The decay's shape: from 1 to 0, as `progress` goes from 0 to 1."""
        if self.config.schedule == "wsd":
            return 1 - progress
        return (1 + math.cos(math.pi * progress)) / 2

    def momentum(self, step: int) -> float:
        """Muon's, for the same update as `rate`."""
        return self.config.muon_momentum


class Optimizer(Part, torch.optim.Optimizer):
    """What Muon and AdamW share. Their hooks get whole tensors, under FSDP too."""

    def __init__(self, groups: list[Group], config: Any) -> None:
        self.take_options(config)
        super().__init__(groups, {"lr": config.learning_rate, "momentum": config.muon_momentum})

    def change_update(self, update: Tensor, state: dict[str, Any]) -> Tensor:
        """The direction that one weight moves against. What is put in `state` is saved."""
        return update

    def decay(self, weight: Tensor, update: Tensor, rate: float) -> None:
        """In place. `rate` is the learning rate times the weight decay."""
        weight.mul_(1 - rate)

    def has_hooks(self) -> bool:
        hooks = type(self).change_update, type(self).decay
        return hooks != (Optimizer.change_update, Optimizer.decay)

    def move(self, p: Tensor, update: Tensor, step_size: float, group: Group) -> None:
        """The plain form of an update, which calls the hooks."""
        kept = self.state[p]
        state = {k.removeprefix("own."): whole(v) for k, v in kept.items() if k.startswith("own.")}
        update = self.change_update(update, state)
        kept |= {f"own.{name}": value for name, value in state.items()}
        weight = whole(p)
        if group["weight_decay"]:
            self.decay(weight, update, group["lr"] * group["weight_decay"])
        keep_own_rows(p, weight.sub_(update, alpha=step_size))


class AdamW(Optimizer):
    part_kind = "adamw"

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights = [p for p in group["params"] if p.grad is not None]
            for p in weights:
                if "step" not in self.state[p]:
                    self.state[p]["step"] = torch.zeros((), dtype=torch.float32, device=p.device)
                    self.state[p]["exp_avg"] = torch.zeros_like(p)
                    self.state[p]["exp_avg_sq"] = torch.zeros_like(p)
            if self.has_hooks():
                for p in weights:
                    self.move(p, whole(self.direction(p)), group["lr"], group)
            elif weights:
                self.move_all(weights, group)

    def direction(self, p: Any) -> Tensor:
        state, beta1, beta2 = self.state[p], self.config.beta1, self.config.beta2
        step = state["step"].add_(1)
        mean = state["exp_avg"].lerp_(p.grad, 1 - beta1) / (1 - beta1**step)
        square = state["exp_avg_sq"].lerp_(p.grad.square(), 1 - beta2) / (1 - beta2**step)
        return mean / (square.sqrt() + 1e-8)

    def move_all(self, weights: list[Any], group: Group) -> None:
        """`direction` and `move`, in torch's fused kernel."""
        means, squares, steps = (
            [self.state[p][slot] for p in weights] for slot in ("exp_avg", "exp_avg_sq", "step")
        )
        betas = {"beta1": self.config.beta1, "beta2": self.config.beta2}
        adamw(
            *(weights, [p.grad for p in weights], means, squares, [], steps),
            **betas,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=1e-8,
            amsgrad=False,
            maximize=False,
            fused=True,
        )


class Muon(Optimizer):
    """Momentum, made nearly orthogonal before it is applied. The arithmetic of torch.optim.Muon,
    but matrices of one shape go together, so a step takes few matmuls and few collectives."""

    part_kind = "muon"
    process_group: Any = None  # the ranks that share the orthogonalising; None: this one does all

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            batches = list(alike([p for p in group["params"] if p.grad is not None]))
            shapes = [(len(weights), *weights[0].shape) for weights in batches]
            momenta = (
                stack_whole(self.momenta(weights, group["momentum"]), like=weights[0])
                for weights in batches
            )
            orthogonal = shared_map(self.orthogonalise, momenta, shapes, self.process_group)
            for weights, updates in zip(batches, orthogonal, strict=True):
                self.move_all(weights, updates.to(weights[0].dtype).contiguous(), group)

    def move_all(self, weights: list[Tensor], updates: Tensor, group: Group) -> None:
        # As large as AdamW's updates, so that one learning rate serves both.
        step_size = group["lr"] * (0.2 * math.sqrt(max(updates.shape[-2:])))
        if self.has_hooks():
            for p, update in zip(weights, updates, strict=True):
                self.move(p, update, step_size, group)
            return
        shards, rows = [own(p) for p in weights], own_rows(weights[0])  # `move`, for all at once
        if group["weight_decay"]:
            torch._foreach_mul_(shards, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(shards, updates[:, rows].unbind(), alpha=-step_size)

    def momenta(self, weights: list[Any], momentum: float) -> Tensor:
        """Nesterov's, of this rank's rows, stacked and in bfloat16."""
        for p in weights:
            if "momentum_buffer" not in self.state[p]:
                self.state[p]["momentum_buffer"] = torch.zeros_like(p)
        grads = [own(p.grad) for p in weights]
        averages = [own(self.state[p]["momentum_buffer"]) for p in weights]
        torch._foreach_lerp_(averages, grads, 1 - momentum)
        return torch.stack(torch._foreach_lerp(grads, averages, momentum)).bfloat16()

    def orthogonalise(self, matrices: Tensor) -> Tensor:
        """(N, rows, columns) in bfloat16 -> the same, with singular values near 1."""
        # Most CPUs emulate bfloat16 matmuls, slowly. Rounding float32 ones gives the same numbers.
        dtype = torch.bfloat16 if matrices.is_cuda else torch.float32

        def rounded(x: Tensor) -> Tensor:
            return x.bfloat16().to(dtype)

        tall = matrices.size(1) > matrices.size(2)
        x = (matrices.mT if tall else matrices).to(dtype)
        x = rounded(x / rounded(x.norm(dim=(1, 2), keepdim=True)).clamp_min(1e-7))
        a, b, c = NEWTON_SCHULZ
        for _ in range(5):
            gram = rounded(x @ x.mT)
            polynomial = rounded(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
            x = rounded(torch.baddbmm(x, polynomial, x, beta=a))
        return x.mT if tall else x


def alike(weights: list[Tensor]) -> Iterator[list[Tensor]]:
    """In batches of one shape."""
    by_shape = defaultdict(list)
    for p in weights:
        by_shape[p.shape].append(p)
    for shape, same in by_shape.items():
        size = max(1, BATCH_NUMBERS // shape.numel())
        yield from (same[start : start + size] for start in range(0, len(same), size))
