"""From attn_mode to the class of each layer's mixer, and which stacks of ideas make sense."""

import copy
import itertools
from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .mixer import Mixer, options_of
from .modes import parts_of

Table = Mapping[str, Any]  # ATTENTION
CHAINED = (
    *("change_qkv", "change_normed_qk", "change_mask", "change_logits", "change_output"),
    "readings",
)
OWN_FORWARD = ("forward", "mix_tokens")
# Of each group, only one part of a stack can have any.
EXCLUSIVE = {
    ("attend",): "replace the whole of `attend`",
    ("weigh_logits", "kept_share"): "decide how logits become weights",
    ("encode_positions",): "replace RoPE",
    ("queries_keys_values", "make_heads"): "make their own queries, keys and values",
    ("softmax",): "replace `softmax`",
    OWN_FORWARD: "replace `forward`",
}


def overrides(part: Any, base: Any, hook: str) -> bool:
    return getattr(part, hook, getattr(base, hook)) is not getattr(base, hook)


def weightless(part: Any, config: Any) -> Any:
    """A first layer of that class, with no memory behind its weights."""
    config = copy.copy(config)
    vars(config).setdefault("vocab_size", 64)  # a run's settings do not know it yet
    with torch.device("meta"):
        return part(config, 0)


def check_mode(config: Any, table: Table, base: Any) -> None:
    """Raise ValueError if attn_mode cannot be built, or is a stack that means nothing."""
    mode, names = config.attn_mode, parts_of(config.attn_mode, table)
    check_options(config, {name: table[name] for name in names})
    for name in names:
        check_part(config, name, table[name], base, stacked=len(names) > 1)
    for a, b in itertools.product(names, repeat=2):
        for hook in base.hooks:
            if overrides(table[a], base, hook) and hook not in table[b].hooks:
                raise ValueError(f"attn_mode={mode}: {b} has no hook `{hook}`, which {a} uses")
    for a, b in itertools.combinations(names, 2):
        for name in (a, b):
            if not issubclass(table[name], base):
                raise ValueError(f"attn_mode={mode}: {name} is not Attention, so it cannot stack")
        if set(table[a].__mro__) & set(table[b].__mro__) != set(base.__mro__):
            raise ValueError(f"attn_mode={mode}: {a} and {b} would apply the same idea twice")
        for hooks, reason in EXCLUSIVE.items():
            if all(any(overrides(table[n], base, hook) for hook in hooks) for n in (a, b)):
                raise ValueError(f"attn_mode={mode}: {a} and {b} both {reason}")
        in_a, in_b, in_base = (set(dir(weightless(c, config))) for c in (table[a], table[b], base))
        if clash := in_a & in_b - in_base:
            raise ValueError(f"attn_mode={mode}: {a} and {b} both define `{min(clash)}`")


def check_part(config: Any, name: str, part: Any, base: Any, stacked: bool) -> None:
    part.check(config)
    if part is base and stacked:
        raise ValueError(
            f"attn_mode={config.attn_mode}: {name} is what the others change; leave it out"
        )
    for mask in base.honoured_masks:
        if getattr(config, mask) and mask not in part.honoured_masks:
            raise ValueError(f"{name} cannot follow {mask}, which is not in its `honoured_masks`")
    if not issubclass(part, base) and not any(overrides(part, Mixer, m) for m in OWN_FORWARD):
        raise ValueError(f"{name} is a Mixer, and must define `mix_tokens(self, inputs)`")


def check_options(config: Any, parts: dict[str, Any]) -> None:
    settings, owners = {setting.name for setting in fields(config)}, dict[str, str]()
    for name, part in parts.items():
        for option in options_of(part):
            if option in settings:
                raise ValueError(f"{name} has an option `{option}`, but a setting has that name")
            if owners.setdefault(option, name) != name:
                raise ValueError(f"{owners[option]} and {name} both have an option `{option}`")
    if unknown := config.options.keys() - owners.keys():
        raise ValueError(f"{min(unknown)} is not an option of attn_mode={config.attn_mode}")


def mixer_class(config: Any, layer: int, table: Table, base: Any) -> Any:
    """For one layer: the parts of attn_mode that apply there, or else `base`."""
    parts = []
    for name in parts_of(config.attn_mode, table):
        default = table[name].default_layers(config.n_layer)
        if layer in (default if config.attn_layers is None else config.attn_layers):
            parts.append(table[name])
    if not parts:
        return base
    if len(parts) == 1:
        return parts[0]
    return stack(tuple(parts), base)


@cache  # layers of one class share a compiled graph
def stack(parts: tuple[Any, ...], base: Any) -> Any:
    """One class that inherits from all the parts, and runs their hooks from left to right."""
    hooks = {
        hook: [getattr(part, hook) for part in parts if overrides(part, base, hook)]
        for hook in CHAINED
    }

    def change_qkv(self: Any, q: Tensor, k: Tensor, v: Tensor, inputs: Any) -> Any:
        for hook in hooks["change_qkv"]:
            q, k, v = hook(self, q, k, v, inputs)
        return q, k, v

    def change_normed_qk(self: Any, q: Tensor, k: Tensor, inputs: Any) -> Any:
        for hook in hooks["change_normed_qk"]:
            q, k = hook(self, q, k, inputs)
        return q, k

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

    def change_output(self: Any, y: Tensor, own: Tensor, inputs: Any) -> Tensor:
        for hook in hooks["change_output"]:
            y = hook(self, y, own, inputs)
        return y

    def readings(self: Any, inputs: Any) -> dict[str, Tensor]:
        return {k: v for hook in hooks["readings"] for k, v in hook(self, inputs).items()}

    def softmax_alone(self: Any, q: Tensor, k: Tensor, v: Tensor, inputs: Any) -> Tensor:
        return self.softmax(q, k, v)

    members = (change_qkv, change_normed_qk, change_mask, change_logits, change_output, readings)
    body: dict[str, Any] = {member.__name__: member for member in members if hooks[member.__name__]}
    body["attend"] = next((p for p in parts if overrides(p, base, "attend")), base).attend
    for table in ("init_std", "optimizers"):
        body[table] = {k: v for part in parts for k, v in getattr(part, table).items()}
    # After each part comes a class of the base's hooks, so that a part which calls super() in a
    # hook does not run the next part's a second time.
    unchanged = {hook: getattr(base, hook) for hook in CHAINED} | {"attend": softmax_alone}
    bases = [kind for part in parts for kind in (part, type("Unchanged", (base,), unchanged))]
    return type("+".join(part.__name__ for part in parts), tuple(bases), body)
