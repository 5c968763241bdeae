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
def initialising(
    model: nn.Module, seed: int | None, matrix_std: Callable[[str, Tensor], float]
) -> Iterator[None]:
    """Around the building of `model`. Afterwards, each number that the code did not set itself is
    drawn from (seed, its parameter's name); in a bias it is 0. Whatever the code set is kept."""
    device = torch.empty(0).device
    if device.type == "meta":
        yield
        return
    seed = torch.initial_seed() if seed is None else seed
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed % 2**63)  # for what a variant draws itself
        if device.type == "cuda":
            torch.cuda.manual_seed(seed % 2**63)
        with noting_defaults() as defaults:
            yield
    for name, p in model.named_parameters():
        owner, _, leaf = name.rpartition(".")
        std = getattr(model.get_submodule(owner), "init_std", {}).get(leaf)
        unset = p.isnan() if std is None else torch.ones_like(p, dtype=torch.bool)
        default = defaults.pop(p, None)
        if default is not None and default.shape == p.shape:
            unset |= p == default
        if std is None and p.dim() >= 2:
            std = matrix_std(name, p)
        if std is not None:  # drawn on the CPU, so that every device starts from the same
            generator = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
            drawn = torch.empty(p.shape, device="cpu").normal_(0, std, generator=generator)
            p.data.copy_(torch.where(unset, drawn.to(p), p.data))
        elif leaf == "bias":
            p.data.masked_fill_(unset, 0)
        elif p.isnan().any():
            raise ValueError(f"{name} is given no value: set it, or name it in init_std")
