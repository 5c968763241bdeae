"""Initial weights. Each is drawn from the seed and its own name, so arms start alike."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

DRAWN_BY_TORCH: tuple[Any, ...] = (
    *(nn.Linear, nn.Bilinear, nn.Embedding, nn.RNNBase, nn.RNNCellBase),
    nn.Conv1d.__base__,
)


def is_stack(owner: nn.Module, weight: Tensor) -> bool:
    """A 3-D weight is a stack of matrices (N, outputs, inputs), unless one of torch's layers,
    such as a convolution, has it."""
    return weight.dim() == 3 and not isinstance(owner, DRAWN_BY_TORCH)


def fan_in(owner: nn.Module, weight: Tensor) -> int:
    return weight.size(2) if is_stack(owner, weight) else weight[0].numel()


@contextmanager
def noting_defaults() -> Iterator[dict[Tensor, Tensor]]:
    """Meanwhile torch.empty gives NaN, and what torch's layers draw for themselves is noted."""
    defaults: dict[Tensor, Tensor] = {}

    def noting(reset: Callable[[nn.Module], None]) -> Callable[[nn.Module], None]:
        def reset_and_note(layer: nn.Module) -> None:
            reset(layer)
            defaults.update({p: p.detach().clone() for p in layer.parameters()})

        return reset_and_note

    with ExitStack() as undo:
        for kind in DRAWN_BY_TORCH:
            undo.callback(setattr, kind, "reset_parameters", kind.reset_parameters)
            kind.reset_parameters = noting(kind.reset_parameters)
        filling: Any = torch.utils.deterministic
        undo.callback(
            setattr, filling, "fill_uninitialized_memory", filling.fill_uninitialized_memory
        )
        undo.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        filling.fill_uninitialized_memory = True
        torch.set_deterministic_debug_mode("warn")
        yield defaults


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """For what an idea draws itself. The generators are put back afterwards."""
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type):
        torch.default_generator.manual_seed(seed % 2**63)  # torch.manual_seed would seed every GPU
        if devices:
            torch.get_device_module(device).manual_seed(seed % 2**63)
        yield


def initialised(build: Callable[[], Any], seed: int | None) -> Any:
    """The network that `build` gives. Each number that its code did not set is drawn from (seed,
    the parameter's name), or in a bias is 0. Whatever the code set is kept."""
    device = torch.empty(0).device
    if device.type == "meta":
        return build()
    seed = torch.initial_seed() if seed is None else seed
    with seeded(seed, device), noting_defaults() as defaults:
        model = build()
    for name, p in model.named_parameters():
        owner, _, leaf = name.rpartition(".")
        std = getattr(model.get_submodule(owner), "init_std", {}).get(leaf)
        unset = p.isnan() if std is None else torch.ones_like(p, dtype=torch.bool)
        default = defaults.pop(p, None)
        if default is not None and default.shape == p.shape:
            unset |= p == default
        if std is None and p.dim() >= 2:
            std = model.initial_std(name, p)
        if std is not None:  # drawn on the CPU, so that every device starts from the same
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            drawn = torch.empty(p.shape, device="cpu").normal_(0, std, generator=generator)
            p.data.copy_(torch.where(unset, drawn.to(p), p.data))
        elif leaf == "bias":
            p.data.masked_fill_(unset, 0)
        elif p.isnan().any():
            raise ValueError(f"{name} is given no value: set it, or name it in init_std")
    if unsaved(model):
        with seeded(seed + 1, device), noting_defaults():
            save_what_was_drawn(model, build())
    return model


def unsaved(model: nn.Module) -> dict[str, Tensor]:
    """Tensors that no checkpoint would hold. A single whole number is taken for a constant."""
    found = {}
    for prefix, module in model.named_modules():
        buffers = {name: getattr(module, name) for name in module._non_persistent_buffers_set}
        for name, value in (vars(module) | buffers).items():
            if isinstance(value, Tensor) and (value.dim() or value.is_floating_point()):
                found[f"{prefix}.{name}".lstrip(".")] = value
    return found


def save_what_was_drawn(model: Any, of_another_seed: nn.Module) -> None:
    """A fixed random matrix is part of the network, so it becomes a buffer that is saved."""
    others = unsaved(of_another_seed)
    for name, tensor in unsaved(model).items():
        if name not in others or not tensor.nan_to_num().equal(others[name].nan_to_num()):
            owner, _, leaf = name.rpartition(".")
            delattr(model.get_submodule(owner), leaf)
            model.get_submodule(owner).register_buffer(leaf, tensor.detach())
            model.drawn += (name,)
