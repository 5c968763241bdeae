"""From a config's ideas to the class of each part, and which stacks of ideas make sense."""

import copy
import difflib
import inspect
import itertools
from collections.abc import Iterator
from dataclasses import fields
from functools import cache
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from .mixer import Mixer
from .modes import Modes
from .part import Part, options_of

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


def class_for(base: Any, config: Any, table: Modes, layer: int | None = None) -> Any:
    """`base`, or the idea that takes its place in that layer, or a stack of several."""
    ideas = []
    for _, idea in table.classes_of(config):
        if idea.part_kind == base.part_kind and (layer is None or layer in layers_of(idea, config)):
            ideas.append(idea)
    if len(ideas) < 2:
        return ideas[0] if ideas else base
    return (
        stack_attention(tuple(ideas), base)
        if base.part_kind == "attention"
        else stack(tuple(ideas))
    )


def layers_of(idea: Any, config: Any) -> Any:
    chosen = config.attn_layers if idea.part_kind == "attention" else None
    return idea.default_layers(config.n_layer) if chosen is None else chosen


@cache  # layers of one class share a compiled graph
def stack(parts: tuple[Any, ...], *bases: Any, **body: Any) -> Any:
    """`a+b` is `class Both(a, b)`: a's method runs, and its super() is b's."""
    for table in ("init_std", "optimizers"):
        body[table] = {k: v for part in parts for k, v in getattr(part, table, {}).items()}
    return type("+".join(part.__name__ for part in parts), bases or parts, body)


@cache
def stack_attention(parts: tuple[Any, ...], base: Any) -> Any:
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
    # After each part comes a class of the base's hooks, so that a part which calls super() in a
    # hook does not run the next part's a second time.
    unchanged = {hook: getattr(base, hook) for hook in CHAINED} | {"attend": softmax_alone}
    bases = [kind for part in parts for kind in (part, type("Unchanged", (base,), unchanged))]
    return stack(parts, *bases, **body)


# What is refused. Each of these raises ValueError.


def check_ideas(config: Any, table: Modes, attention: Any) -> None:
    ideas = table.classes_of(config)
    for name in table.split(config.attn_mode):
        if not table.is_attention(name):
            raise ValueError(f"{name} changes more than attention: give it as --idea={name}")
    check_options(config, ideas)
    for name, idea in ideas:
        idea.check(config)
        check_names(config, name, idea)
    of_attention = [(name, idea) for name, idea in ideas if idea.part_kind == "attention"]
    check_attention(config, of_attention, attention)
    for (a, first), (b, second) in itertools.combinations(ideas, 2):
        if first.part_kind == second.part_kind:
            check_pair(config, a, first, b, second)


def base_of(idea: Any) -> Any:
    """The class of model.py or optim.py that it builds on."""
    return next(c for c in idea.__mro__ if "part_kind" in vars(c) and issubclass(c, Part))


def overrides(part: Any, base: Any, hook: str) -> bool:
    return getattr(part, hook, getattr(base, hook)) is not getattr(base, hook)


def own_methods(idea: Any) -> dict[str, Any]:
    base = base_of(idea)
    methods = inspect.getmembers(idea, inspect.isfunction)
    return {name: method for name, method in methods if method is not getattr(base, name, None)}


def names_used(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from names_used(inner) if isinstance(inner, CodeType) else ()


def attributes(part: Any, config: Any) -> set[str]:
    """Of a first layer of that class, built with no memory behind its weights."""
    if not issubclass(part, nn.Module):
        return {*dir(part), "config", "state", "defaults", "param_groups"}
    alone = copy.copy(config)
    alone.attn_mode, alone.idea = "sa", None
    vars(alone).setdefault("vocab_size", 64)  # a run's settings do not know it yet
    with torch.device("meta"):
        return set(dir(part(alone, 0)))


def check_options(config: Any, ideas: list[tuple[str, Any]]) -> None:
    settings, owners = {setting.name for setting in fields(config)}, dict[str, str]()
    for name, idea in ideas:
        for option in options_of(idea):
            if option in settings:
                raise ValueError(f"{name} has an option `{option}`, but a setting has that name")
            if owners.setdefault(option, name) != name:
                raise ValueError(f"{owners[option]} and {name} both have an option `{option}`")
    if unknown := config.options.keys() - owners.keys():
        raise ValueError(f"{min(unknown)} is not an option of {config.label}")


def check_names(config: Any, name: str, idea: Any) -> None:
    """An option that its base would overwrite, and a method that nothing would call."""
    base, methods = base_of(idea), own_methods(idea)
    if options_of(idea) and (taken := options_of(idea).keys() & attributes(base, config)):
        raise ValueError(f"{name} has an option `{min(taken)}`, but {base.__name__} uses that name")
    called = {used for method in methods.values() for used in names_used(method.__code__)}
    theirs = [m for m in dir(base) if m[0] != "_" and not hasattr(nn.Module, m)] + ["forward"]
    for method in sorted(methods.keys() - called - set(dir(base))):
        alone = not any(hasattr(base, other) for other in methods)
        if close := difflib.get_close_matches(method, theirs, n=1, cutoff=0 if alone else 0.8):
            code = methods[method].__code__
            raise ValueError(
                f"{name}, line {code.co_firstlineno}: nothing calls `{method}`, which is no method "
                f"of {base.__name__}. Did you mean {close[0]}?"
            )


def check_attention(config: Any, ideas: list[tuple[str, Any]], base: Any) -> None:
    for name, idea in ideas:
        if idea is base and len(ideas) > 1:
            raise ValueError(f"{config.label}: {name} is what the others change; leave it out")
        for mask in base.honoured_masks:
            if getattr(config, mask) and mask not in idea.honoured_masks:
                raise ValueError(f"{name} cannot follow {mask}, which `honoured_masks` lacks")
        if not issubclass(idea, base) and not any(overrides(idea, Mixer, m) for m in OWN_FORWARD):
            raise ValueError(f"{name} is a Mixer, and must define `mix_tokens(self, inputs)`")
    for (a, first), (b, second) in itertools.product(ideas, repeat=2):
        for hook in base.hooks:
            if overrides(first, base, hook) and hook not in second.hooks:
                raise ValueError(f"{config.label}: {b} has no hook `{hook}`, which {a} uses")
    for pair in itertools.combinations(ideas, 2):
        for name, idea in pair:
            if not issubclass(idea, base):
                raise ValueError(f"{config.label}: {name} is not Attention, so it cannot stack")
        for hooks, reason in EXCLUSIVE.items():
            if all(any(overrides(idea, base, hook) for hook in hooks) for _, idea in pair):
                raise ValueError(f"{config.label}: {pair[0][0]} and {pair[1][0]} both {reason}")


def check_pair(config: Any, a: str, first: Any, b: str, second: Any) -> None:
    """Two ideas of one kind, in the order in which they are stacked."""
    base = base_of(first)
    if set(first.__mro__) & set(second.__mro__) != set(base.__mro__):
        raise ValueError(f"{config.label}: {a} and {b} would apply the same idea twice")
    in_first, in_second, in_base = (attributes(part, config) for part in (first, second, base))
    if clash := in_first & in_second - in_base:
        raise ValueError(f"{config.label}: {a} and {b} both define `{min(clash)}`")
    if first.part_kind != "attention":  # whose hooks are chained
        both = own_methods(first).keys() & own_methods(second).keys() - {"check", "default_layers"}
        for method in sorted(both):
            if "super" not in names_used(getattr(first, method).__code__):
                raise ValueError(
                    f"{config.label}: `{method}` of {a} does not call super().{method}, so that of "
                    f"{b} would never run. Call it, or name {b} first"
                )
