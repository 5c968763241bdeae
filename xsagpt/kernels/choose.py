"""Giving each layer the fastest back end that agrees with what model.py says."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xsagpt import device as devices
from xsagpt import model as network
from xsagpt import ops
from xsagpt.console import notice
from xsagpt.kernels import cpu
from xsagpt.kernels.folded import can_fold, folded
from xsagpt.model import GPT, Attention
from xsagpt.rules import Rules

Backend = Callable[..., Tensor]  # as ops.attention
# Relative. Rounding to bfloat16 gives about 0.01.
TOLERANCE = {torch.float64: 1e-8, torch.float32: 5e-3, torch.bfloat16: 0.04, torch.float16: 0.01}
GAUSSIAN = getattr(network, "Gaussian", None)  # a user may have deleted local


class Unsuited(Exception):
    """A back end cannot do what a layer asks."""


def only_gaussian(rules: Rules) -> bool:
    rest = Rules(rules.mask, None, rules.weigh, rules.kept_share)
    return type(rules.score) is GAUSSIAN and rest.are_plain()


def learned_tensors(rules: Rules, q: Tensor) -> list[Tensor]:
    """Those that the score function reads, and that need gradients."""
    captured, first = ops.Captured(), q.new_zeros(1, 1, 1, 1, dtype=torch.long)
    if rules.score is not None:
        with captured:
            rules.score(first.float(), first, first, first, first)
    return list(captured.tensors.values())


def flex_refusal(rules: Rules, q: Tensor, dropout: float, deterministic: bool) -> str | None:
    if dropout or rules.weigh:
        return "it takes neither dropout nor weigh_logits"
    if deterministic and learned_tensors(rules, q):  # it uses atomics, and torch does not object
        return "deterministic=True, and it adds up change_logits' gradients in no fixed order"
    return None


def by_hand(q: Tensor, k: Tensor, v: Tensor, rules: Rules, p: float) -> Tensor:
    """local's Gaussian, with its derivatives written out."""
    if not only_gaussian(rules):  # another layer of the class that was tried may ask for more
        return ops.attention(q, k, v, rules, p)
    score: Any = rules.score
    rules.followed = True
    return ops.causal_in_blocks(q, k, v, p, score.centre, score.width)


def in_triton(q: Tensor, k: Tensor, v: Tensor, rules: Rules, p: float) -> Tensor:
    from xsagpt.kernels.gaussian_op import gaussian_attention

    if q.shape != k.shape or not only_gaussian(rules):  # the kernel takes no cache
        return by_hand(q, k, v, rules, p)
    score: Any = rules.score
    rules.followed = True
    ys = [
        gaussian_attention(q, k, part, score.centre, score.width) for part in v.split(q.size(3), 3)
    ]
    return torch.cat(ys, dim=3) if len(ys) > 1 else ys[0]


class Trial:
    """A disturbed copy of one layer, and random input of the run's own length."""

    def __init__(self, model: GPT, layer: Attention) -> None:
        config, self.device = model.config, model.lm_head.weight.device
        generator = torch.Generator().manual_seed(0)
        self.layer = copy.deepcopy(layer).eval()
        for p in self.layer.parameters():
            spread = p[0].numel() ** -0.5 if p.dim() > 1 else 0.1
            p.data.add_(spread * torch.randn(p.shape, generator=generator).to(p))
        length = config.n_sink + config.block_size
        self.x, self.dy = torch.randn(2, 2, length, config.n_embd, generator=generator)
        ends = torch.rand(2, config.block_size, generator=generator) < 3 / config.block_size
        idx = ((config.end_of_text + ~ends) % config.vocab_size).to(self.device)
        self.inputs = model.inputs_for(idx, None, {})
        self.shared = shared_before(model, layer, idx)

    def rules(self) -> list[Rules]:
        """Those of each softmax that the layer takes."""
        found = []

        def note(q: Tensor, k: Tensor, v: Tensor, rules: Rules, *rest: Any) -> Tensor:
            rules.followed = True
            found.append(Rules() if len(rest) > 1 else rules)  # it brings a Gaussian of its own
            return v[:, :, -q.size(2) :]

        with torch.enable_grad():  # so that `learned_tensors` can tell
            self.output(note, torch.float32)
        return found

    def output(self, backend: Backend, dtype: torch.dtype, compiled: bool = False) -> Tensor:
        precise = dtype if dtype == torch.float64 else torch.float32
        layer = self.layer.to(precise)
        self.x = self.x.detach().to(self.device, precise).requires_grad_()
        inputs = self.inputs.for_layer(None, backend)
        inputs.shared = {name: t.to(precise) for name, t in self.shared.items()}
        forward = torch.compile(layer.forward, dynamic=False) if compiled else layer.forward
        with devices.autocast(self.device, torch.float32 if dtype == precise else dtype):
            return forward(self.x, inputs)

    def require_agreement(self, backend: Backend, dtype: torch.dtype, compiled: bool) -> None:
        """In the output and in every gradient, with the portable path."""
        results = []
        for run in (
            partial(self.output, backend, compiled=compiled),
            partial(self.output, ops.attention),
        ):
            y = run(dtype)
            inputs = [self.x, *(p for p in self.layer.parameters() if p.requires_grad)]
            grads = torch.autograd.grad(y, inputs, self.dy.to(y), materialize_grads=True)
            results.append([ops.wide(t.detach()) for t in (y, *grads)])
        # A gradient that nearly cancels is mostly rounding, so it is judged beside the others.
        floor = 0.05 * max(t.norm() for t in results[1][1:])
        errors = [(a - b).norm() / b.norm().clamp_min(floor) for a, b in zip(*results, strict=True)]
        errors.append((results[0][0] - results[1][0]).norm() / results[1][0].norm())
        error = torch.stack(errors).max().item()
        if not error < TOLERANCE[dtype]:
            raise Unsuited(f"it differs from model.py by {100 * error:.2g}%")


class Reached(Exception):
    pass


@torch.no_grad()
def shared_before(model: GPT, layer: Attention, idx: Tensor) -> dict[str, Tensor]:
    """What the earlier layers leave in `inputs.shared` for this one."""

    def stop(_: Any, arguments: tuple[Any, ...]) -> None:
        raise Reached(arguments[1].shared)

    with layer.register_forward_pre_hook(stop):
        try:
            model.hidden(idx)
        except Reached as reached:
            return reached.args[0]
    return {}


def candidates(
    trial: Trial, dtype: torch.dtype, compiled: bool
) -> Iterator[tuple[str, Callable[[], Backend]]]:
    """The back ends worth trying, fastest first: each one's name, and a test that returns it."""
    calls, config = trial.rules(), trial.layer.config
    if all(rules.are_plain() for rules in calls):
        return
    gaussian = all(map(only_gaussian, calls))

    def same_formula() -> Backend:
        exact = torch.float32 if trial.device.type == "mps" else torch.float64
        trial.require_agreement(by_hand, exact, compiled=False)
        return by_hand

    def triton_test() -> Backend:
        if dtype == torch.float32 or config.dropout:
            raise Unsuited("it needs bfloat16 or float16, and no dropout")
        if config.head_size not in (16, 32, 64, 128, 256):
            raise Unsuited("it needs a head_dim of 16, 32, 64, 128 or 256")
        same_formula()
        trial.require_agreement(in_triton, dtype, compiled=False)
        return in_triton

    def flex_test() -> Backend:
        deterministic = torch.are_deterministic_algorithms_enabled()
        for rules in calls:
            if reason := flex_refusal(rules, trial.x, config.dropout, deterministic):
                raise Unsuited(reason)
        for backend in flex.BY_TILE_SIZE:
            try:
                trial.require_agreement(backend, dtype, compiled=True)
                return backend
            except Exception as failure:  # torch wraps Triton's error in several ways
                if "out of resource" not in str(failure):
                    raise
        raise RuntimeError("even its smallest tiles need more shared memory than this GPU has")

    if compiled and trial.device.type == "cuda":
        from xsagpt.kernels import flex

        if gaussian:
            yield "local's fused kernel", triton_test
        yield "FlexAttention", flex_test
    if gaussian:
        yield "local's hand-written gradient", same_formula


def index(model: GPT, layer: Attention) -> int:
    return [block.attn for block in model.transformer.h].index(layer)


def choose_backends(model: GPT, dtype: torch.dtype, compiled: bool) -> None:
    """The first layer of each class is tried, and stands for the others."""
    chosen: dict[type, Backend] = {}
    device = model.lm_head.weight.device
    layers = [b.attn for b in model.transformer.h if isinstance(b.attn, Attention)]
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        for layer in layers:
            if type(layer) not in chosen:
                chosen[type(layer)] = choose(model, layer, dtype, compiled)
        for layer in layers:  # only now, since a trial runs the layers before its own in float32
            model.backends[index(model, layer)] = chosen[type(layer)]
        if compiled and device.type == "cpu" and not model.config.dropout:
            use_cpu_kernel(model, layers)
            fold_scores(model, layers)


def use_cpu_kernel(model: GPT, layers: list[Attention]) -> None:
    """It takes q, k and v as the hooks left them, so one test stands for every idea."""
    layers = [layer for layer in layers if model.backends[index(model, layer)] is ops.attention]
    config = model.config
    T = config.n_sink + config.block_size
    if not layers or T > cpu.LONGEST:
        return
    q, k, v, dy = torch.randn(4, 1, config.n_head, T, config.head_size, device="cpu").unbind()
    if not cpu.suits(q, k, v, Rules(), 0.0):
        return
    try:
        results, inputs = [], [t.requires_grad_() for t in (q, k, v)]
        for backend in (cpu.attention, ops.attention):
            y = backend(q, k, v, Rules(), 0.0)
            results.append([y, *torch.autograd.grad(y, inputs, dy)])
        if not all(torch.allclose(a, b, atol=1e-4) for a, b in zip(*results, strict=True)):
            raise Unsuited("it differs from PyTorch's")
    except Exception as failure:  # a compiler without GCC's vector types, say
        say_not_used("the kernel for short sequences", failure)
        return
    for layer in layers:
        model.backends[index(model, layer)] = cpu.attention


def say_not_used(name: str, failure: Exception) -> None:
    reason = str(failure).strip().split("\n")[0][:200] or type(failure).__name__
    notice(f"{name} is not used ({reason}); attention is slower without it", True)


def foldable_layers(model: GPT, layers: list[Attention]) -> list[Attention]:
    """Each layer answers for itself, in one forward pass that leaves the model as it was."""
    answers: dict[Attention, list[bool]] = {layer: [] for layer in layers}

    def note(layer: Attention, q: Tensor, k: Tensor, v: Tensor, rules: Rules, *rest: Any) -> Tensor:
        rules.followed = True
        answers[layer].append(len(rest) == 1 and can_fold(rules, q))
        return v[:, :, -q.size(2) :]

    shared: Any = {id(p): p for p in model.parameters()}  # the weights need no copy
    twin = copy.deepcopy(model, shared)
    for layer in layers:
        twin.backends[index(model, layer)] = partial(note, layer)
    with torch.no_grad():
        twin.hidden(torch.zeros(1, model.config.block_size, dtype=torch.long))
    return [layer for layer, found in answers.items() if found and all(found)]


def fold_scores(model: GPT, layers: list[Attention]) -> None:
    layers = [
        layer
        for layer in layers
        if model.backends[index(model, layer)] in (ops.attention, cpu.attention)
    ]
    layers = [layer for layer in layers if type(layer).change_logits != Attention.change_logits]
    if not layers or model.config.block_size < 2:
        return
    backend = partial(folded, own_kernel=model.backends[index(model, layers[0])] is cpu.attention)
    try:
        layers = foldable_layers(model, layers)
        for layer in {type(layer): layer for layer in reversed(layers)}.values():
            Trial(model, layer).require_agreement(backend, torch.float32, compiled=False)
    except Exception as failure:  # the user's code, which may raise anything
        say_not_used("the fused kernel", failure)
        return
    for layer in layers:
        model.backends[index(model, layer)] = backend


def choose(model: GPT, layer: Attention, dtype: torch.dtype, compiled: bool) -> Backend:
    on_offer = compiled and model.lm_head.weight.is_cuda
    if not (on_offer or isinstance(layer, getattr(network, "LocalAttention", ()))):
        return ops.attention
    for name, test in candidates(Trial(model, layer), dtype, compiled):
        try:
            return test()
        except Exception as failure:  # also no Triton, or a GPU with too little shared memory
            say_not_used(name, failure)
    return ops.attention
