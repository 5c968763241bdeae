"""How model.py's classes become a network: stacks of variants, and the initial weights."""

import copy
import difflib
import inspect
import itertools
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

Table = dict[str, Any]  # ATTENTION
CHAINED = ("change_qkv", "change_mask", "change_logits", "change_output", "readings")
# Of each group, only one part of a stack can have any.
EXCLUSIVE = {
    ("attend",): "replace the whole of `attend`",
    ("weigh_logits", "kept_share"): "decide how logits become weights",
    ("softmax",): "replace `softmax`",
    ("forward",): "replace `forward`",
}
NEED_FORWARD = ("n_kv_head", "qk_norm", "value_residual", "window", "document_mask")
DRAWN_BY_TORCH: tuple[Any, ...] = (
    *(nn.Linear, nn.Bilinear, nn.Embedding, nn.RNNBase, nn.RNNCellBase),
    nn.Conv1d.__base__,
)


def parts_of(mode: str, table: Table) -> list[str]:
    """xsa+gate -> [xsa, gate]"""
    names = [mode] if mode in table else [name.strip() for name in mode.split("+")]
    for name in names:
        if name not in table:
            # Swapped letters are the commonest slip, and the one that difflib ranks worst.
            swapped = [known for known in table if sorted(known) == sorted(name.lower())]
            close = swapped or difflib.get_close_matches(name.lower(), table, n=1, cutoff=0.3)
            hint = f" Did you mean {close[0]}?" if close else ""
            subject = f"attn_mode={mode}" + (f": {name!r}" if len(names) > 1 else "")
            raise ValueError(f"{subject} is not one of {', '.join(table)}.{hint}")
    return names


def overrides(part: Any, base: Any, hook: str) -> bool:
    return getattr(part, hook) is not getattr(base, hook)


def takes_no_context(part: Any) -> bool:
    """Is its `forward` one of (x, rope, cache) alone?"""
    try:
        inspect.signature(part.forward).bind("self", "x", "rope", "cache", "context")
    except TypeError:
        return True
    return False


def own_names(part: Any, base: Any, config: Any) -> set[str]:
    """The attributes, methods and weights that a variant adds."""
    config = copy.copy(config)
    vars(config).setdefault("vocab_size", 64)  # a run's settings do not know it yet
    with torch.device("meta"):
        return set(dir(part(config, 0))) - set(dir(base(config, 0)))


def check_mode(config: Any, table: Table, base: Any) -> None:
    """Raise ValueError if attn_mode cannot be built, or is a stack that means nothing."""
    mode, names = config.attn_mode, parts_of(config.attn_mode, table)
    for name in names:
        table[name].check(config)
        in_use = [setting for setting in NEED_FORWARD if getattr(config, setting)]
        if takes_no_context(table[name]) and (in_use or len(names) > 1):
            raise ValueError(
                f"{name} has a `forward` of its own that takes no `context`, so it cannot be "
                f"combined with {in_use[0] if in_use else 'another variant'}. Use the hooks."
            )
        if table[name] is base and len(names) > 1:
            raise ValueError(f"attn_mode={mode}: {name} is what the others change; leave it out")
    for a, b in itertools.combinations(names, 2):
        if set(table[a].__mro__) & set(table[b].__mro__) != set(base.__mro__):
            raise ValueError(f"attn_mode={mode}: {a} and {b} would apply the same idea twice")
        for hooks, reason in EXCLUSIVE.items():
            if all(any(overrides(table[n], base, hook) for hook in hooks) for n in (a, b)):
                raise ValueError(f"attn_mode={mode}: {a} and {b} both {reason}")
        if clash := own_names(table[a], base, config) & own_names(table[b], base, config):
            raise ValueError(f"attn_mode={mode}: {a} and {b} both define `{min(clash)}`")


def attention_for(config: Any, layer: int, table: Table, base: Any) -> Any:
    """The class of one layer's attention: the parts of attn_mode that apply there."""
    parts = []
    for name in parts_of(config.attn_mode, table):
        default = table[name].default_layers(config.n_layer)
        if layer in (default if config.attn_layers is None else config.attn_layers):
            parts.append(table[name])
    if not parts:
        return base
    if len(parts) == 1 and not takes_no_context(parts[0]) and not output_left_out(parts[0], base):
        return parts[0]
    return stack(tuple(parts), base)


def output_left_out(part: Any, base: Any) -> bool:
    """Has it a `change_output` that its own `attend` was not written to call?"""
    output_at, attend_at = (
        next(i for i, ancestor in enumerate(part.__mro__) if hook in vars(ancestor))
        for hook in ("change_output", "attend")
    )
    return overrides(part, base, "attend") and output_at <= attend_at


@cache  # layers of one class share a compiled graph
def stack(parts: tuple[Any, ...], base: Any) -> Any:
    """One class that inherits from all the parts, and runs their hooks from left to right."""
    hooks = {
        hook: [getattr(part, hook) for part in parts if overrides(part, base, hook)]
        for hook in CHAINED
    }
    whole = next((part for part in parts if overrides(part, base, "attend")), base)
    inner_output = base.change_output
    if overrides(whole, base, "change_output") and not output_left_out(whole, base):
        inner_output = whole.change_output  # inherited, so `super().attend` applies it
        hooks["change_output"].remove(inner_output)

    def change_qkv(self: Any, q: Tensor, k: Tensor, v: Tensor, inputs: Any) -> Any:
        for hook in hooks["change_qkv"]:
            q, k, v = hook(self, q, k, v, inputs)
        return q, k, v

    def change_mask(self: Any, mask: Any, inputs: Any) -> Any:
        for hook in hooks["change_mask"]:
            mask = hook(self, mask, inputs)
        return mask

    def change_logits(self: Any, inputs: Any) -> Any:
        scores = [hook(self, inputs) for hook in hooks["change_logits"]]
        scores = [score for score in scores if score is not None]
        if len(scores) < 2:
            return scores[0] if scores else None

        def in_turn(logit: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            for score in scores:
                logit = score(logit, b, h, i, j)
            return logit

        return in_turn

    def attend(self: Any, q: Tensor, k: Tensor, v: Tensor, inputs: Any) -> Tensor:
        y = whole.attend(self, q, k, v, inputs)
        B, H, T, _ = q.shape
        y, own = (
            t.transpose(1, 2).reshape(B, T, H // self.maps_per_head, -1).transpose(1, 2)
            for t in (y, v[:, :, -T:])
        )
        for hook in hooks["change_output"]:
            y = hook(self, y, own, inputs)
        return y

    def readings(self: Any, inputs: Any) -> dict[str, Tensor]:
        return {k: v for hook in hooks["readings"] for k, v in hook(self, inputs).items()}

    def forward(self: Any, x: Tensor, rope: Any, cache: Any = None, context: Any = None) -> Tensor:
        return parts[0].forward(self, x, rope, cache)

    members = {f.__name__: f for f in (change_qkv, change_mask, change_logits, readings)}
    body: dict[str, Any] = {hook: member for hook, member in members.items() if hooks[hook]}
    body |= {"attend": attend, "change_output": inner_output}
    body["init_std"] = {name: std for part in parts for name, std in part.init_std.items()}
    if takes_no_context(parts[0]):
        body["forward"] = forward
    # After each part comes a class of the base's hooks, so that a part which calls super() in a
    # hook does not run the next part's a second time.
    unchanged = {hook: getattr(base, hook) for hook in CHAINED}
    bases = [kind for part in parts for kind in (part, type("Unchanged", (base,), unchanged))]
    return type("+".join(part.__name__ for part in parts), tuple(bases), body)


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
