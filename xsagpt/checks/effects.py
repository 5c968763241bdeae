"""Whether all that was asked for has an effect: each part of a stack, each hook, each setting.

Each is left out of a small copy in turn. It is idle if no logit and no gradient moves. The copies
are disturbed, so an idea that starts as the identity and learns is not idle.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields, replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from xsagpt.checks.leaks import Fault, comparable
from xsagpt.checks.miniature import (
    LONGEST,
    disturbed,
    forgetting,
    miniature,
    random_tokens,
    seeded,
)
from xsagpt.model import ATTENTION, GPT, Architecture, Attention, GPTConfig
from xsagpt.net.assembly import layers_of
from xsagpt.net.part import Declaration, Layer, options_of
from xsagpt.settings.plugins import stand_in_for

HOOKS = Attention.hooks
CALL_THE_HOOKS = ("forward", "mix_tokens", "make_heads", "softmax")
# These always have an effect, and the copies have values of their own for them.
SIZES = {"n_layer", "n_head", "n_embd", "head_dim", "block_size", "mlp_width", "norm_eps"}
PLACES = {"attn_mode", "idea", "attn_layers"}  # these name the ideas, and say where they go
ROUNDING = {torch.float64: 1e-10, torch.float32: 1e-5}  # relative to a tensor's largest number
Observed = dict[str, Tensor]


@dataclass
class Asked:
    """One thing that the user has asked for, and how to build the network without it."""

    name: str
    changes: dict[str, Any] = field(default_factory=dict)  # to the config
    part: str = ""  # the idea that it is, or that it belongs to
    methods: dict[str, Any] = field(default_factory=dict)  # in place of that part's own
    hint: str = ""
    present: bool = True  # False until the part has been seen to do this at all


def parts(config: GPTConfig) -> list[str]:
    """The ideas that change the network."""
    ideas = ATTENTION.classes_of(config)
    return list({n: None for n, idea in ideas if issubclass(idea, Layer) and idea is not Attention})


def declared_by(part: str) -> dict[str, Declaration]:
    return {k: v for idea in ATTENTION.classes_in(part) for k, v in options_of(idea).items()}


def without_options(config: GPTConfig, names: Collection[str]) -> dict[str, Any]:
    """Changes to the config that put them back to their defaults."""
    kept = {name: value for name, value in config.options.items() if name not in names}
    return {} if kept == config.options else {"options": kept}


def without_part(config: GPTConfig, part: str) -> Asked:
    changes = without_options(config, declared_by(part))
    for setting, default in (("attn_mode", "sa"), ("idea", None)):
        names = ATTENTION.split(given) if (given := getattr(config, setting)) else []
        changes[setting] = "+".join(name for name in names if name != part) or default
    return Asked(part, changes, part)


def own_methods(part: str, names: Iterable[str]) -> list[str]:
    """Those of Attention's that this part replaces."""
    if ATTENTION[part].part_kind != "attention":
        return []
    theirs = {name: getattr(Attention, name, None) for name in names}
    return [
        name for name, base in theirs.items() if getattr(ATTENTION[part], name, base) is not base
    ]


def hooks_of(part: str) -> Iterator[Asked]:
    for hook in own_methods(part, HOOKS):
        yield Asked(f"{hook} of {part}", part=part, methods={hook: getattr(Attention, hook)})


def options_given(config: GPTConfig, part: str) -> Iterator[Asked]:
    in_network = [idea for idea in ATTENTION.classes_in(part) if issubclass(idea, Layer)]
    for name, option in (item for idea in in_network for item in options_of(idea).items()):
        value = config.options.get(name, option.default)
        if (tuple(value) if isinstance(value, list) else value) != option.default:
            yield Asked(f"{name}={value}", without_options(config, [name]))


def change_before_norm(part: str, index: int) -> Asked:
    """What change_qkv does to q (index 0) or to k (1). The rest of what it does is kept, and so is
    a change of sign: noise can make a learned temperature negative."""
    hook = ATTENTION[part].change_qkv

    def change_qkv(self: Attention, q: Tensor, k: Tensor, v: Tensor, inputs: Any) -> Any:
        before = (q, k)[index].clone()
        changed = list(hook(self, q, k, v, inputs))
        before = before * (before * changed[index]).sum(-1, keepdim=True).sign()
        asked.present |= not changed[index].equal(before)
        changed[index] = before
        return changed

    name = f"the scaling of {'qk'[index]} in change_qkv of {part}"
    hint = "qk_norm undoes it: use change_normed_qk, which comes after it"
    asked = Asked(name, part=part, methods={"change_qkv": change_qkv}, hint=hint, present=False)
    return asked


def all_asked(config: GPTConfig) -> Iterator[Asked]:
    """Within a part, the most exact come first."""
    for part in parts(config):
        if config.qk_norm and own_methods(part, {"change_qkv"}):
            yield from (change_before_norm(part, index) for index in (0, 1))
        yield from hooks_of(part)
        yield without_part(config, part)
        yield from options_given(config, part)
    for setting in fields(Architecture):
        name, value = setting.name, getattr(config, setting.name)
        if name in SIZES | PLACES or setting.default in (MISSING, value):
            continue
        if (name, value) != ("n_kv_head", config.n_head):  # which only spells out the default
            yield Asked(f"{name}={value}", {name: setting.default})


def build_without(asked: Asked, model: GPT) -> GPT:
    stand_ins = {}
    if asked.methods:
        part = ATTENTION[asked.part]
        stand_ins[asked.part] = type(part.__name__, (part,), dict(asked.methods))
    with patch.dict(ATTENTION.classes, stand_ins), seeded(0):
        return stand_in_for(model.config)(replace(model.config, **asked.changes), 0)


def gradients(model: GPT) -> Observed:
    """Of the loss in training, by the weights' names; and that loss."""
    tokens = random_tokens(model.config, 2)
    weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
    with seeded(0), forgetting(model), torch.enable_grad():
        loss = model.train()(tokens[:, :-1], tokens[:, 1:])[1]
        found = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    return dict(zip(weights, map(comparable, found), strict=True)) | {"loss": loss.detach()}


def in_evaluation(model: GPT) -> Observed:
    with seeded(0), forgetting(model), torch.no_grad():
        logits = model.eval()(random_tokens(model.config, 2)[:, :-1])[0]
    return {"logits": comparable(logits).nan_to_num(neginf=0)}


def in_training_too(model: GPT) -> Observed:
    """A hook may act only in training, only on the gradients, or only after a first batch."""
    with seeded(0), forgetting(model):
        with torch.no_grad():
            model.train().hidden(random_tokens(model.config, 2)[:, 1:])
        return in_evaluation(model) | gradients(model)


def alike(a: Observed, b: Observed) -> bool:
    """Some gradients are nothing but rounding, so small tensors are held to an absolute bound."""
    rounding = ROUNDING[a["logits"].dtype]
    return all(
        a[name].shape == b[name].shape
        and torch.allclose(a[name], b[name], 0, rounding * max(1, float(a[name].abs().max())))
        for name in a.keys() & b.keys()
    )


def idle_in(
    model: GPT, strength: float, observe: Callable[[GPT], Observed], suspects: list[Asked]
) -> list[Asked]:
    """Those of the suspects without which `model`, disturbed by `strength`, behaves the same."""
    expected, idle = observe(model), []
    for asked in suspects:
        with suppress(Exception):  # if the network does not run without it, it has an effect
            other = disturbed(build_without(asked, model), strength)
            if alike(expected, observe(other)) and asked.present:
                idle.append(asked)
    return idle


def idle_among(
    suspects: list[Asked], config: GPTConfig, network: type[GPT], strength: float
) -> list[Asked]:
    """Most things show their effect in the first and cheapest copy, and then no other is built."""
    if not suspects:
        return []
    config = replace(config, norm_eps=1e-20)  # or a scale that a norm undoes would leave a trace
    first = miniature(config, network=network, slim=True, strength=strength)
    suspects = idle_in(first, strength, in_evaluation, suspects)
    further = [
        (32, False, -strength),  # all layers and heads; the opposite noise opens a shut gate
        (32, True, 8 * strength),  # large weights reach caps and clamps
        (LONGEST, True, strength),  # a wide window hides nothing in a short context
    ]
    for length, slim, noise in further:
        if suspects:
            with suppress(Exception):  # large weights may give NaN
                model = miniature(config, length, network=network, slim=slim, strength=noise)
                observe = in_evaluation if length == LONGEST else in_training_too
                suspects = idle_in(model, noise, observe, suspects)
    return suspects


def refuse_bypass(config: GPTConfig, network: type[GPT], strength: float) -> list[str]:
    """An idea's own `forward`, say, can skip the other parts of its stack, and the window. The run
    would then be named, and its FLOPs counted, for a network that it is not. Raises Fault."""
    for part in parts(config):
        if not (own := own_methods(part, CALL_THE_HOOKS)):
            continue
        others = [hook for other in parts(config) if other != part for hook in hooks_of(other)]
        if config.window:
            others.append(Asked(f"window={config.window}", {"window": None}))
        # In every layer, so that layers without this `forward` do not cover for it.
        everywhere = replace(config, attn_layers=tuple(range(config.n_layer)))
        if not (idle := idle_among(others, everywhere, network, strength)):
            continue
        rest = replace(everywhere, **without_part(config, part).changes)
        idle_anyway = idle_among(idle, rest, network, strength)
        if ignored := [asked for asked in idle if asked not in idle_anyway]:
            raise Fault(
                f"ignores {ignored[0].name}, because {part} has a `{own[0]}` of its own. Write "
                f"it with the hooks, or have it call super().{own[0]} with all its arguments"
            )
    return []


def never_learn(config: GPTConfig, network: type[GPT], suspects: list[str]) -> Iterator[str]:
    """The parts whose own weights get no gradient from their real start, which noise hides. A
    product of two weights that both start at 0 is one."""
    model = miniature(config, network=network, slim=True, strength=None)
    weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
    still = set(weights)
    for _ in range(5):  # each step can wake the weights behind one more that starts at 0
        found = gradients(model)
        still = {name for name in still if not found[name].any()}
        if not still:
            return
        for name, p in weights.items():
            p.data.sub_(found[name].sign(), alpha=1e-3)
    for part in suspects:
        with suppress(ValueError):  # a setting may need this part
            rest = build_without(without_part(config, part), model)
            own = weights.keys() - rest.state_dict().keys()
            if own and own <= still:
                yield (
                    f"never trains the weights of {part}, such as {min(own)}: their gradient is "
                    "0 from the start, as in a product of two weights that both start at 0"
                )


def find_idle(config: GPTConfig, network: type[GPT], strength: float) -> list[str]:
    """A notice for each idle thing, unless a more exact one of the same part explains it."""
    # The slim copies choose their own layers, so the run's are read from its settings.
    nowhere = [part for part in parts(config) if not set(layers_of(ATTENTION[part], config))]
    notices = [f"has {part} in none of its layers, so that has no effect" for part in nowhere]
    by_default = replace(config, attn_layers=None)
    if config.attn_layers is not None and all(
        set(layers_of(idea, config)) == set(layers_of(idea, by_default))
        for idea in (ATTENTION[part] for part in parts(config))
    ):
        notices.append(f"is the same without attn_layers={config.attn_layers}")

    suspects = [asked for asked in all_asked(config) if asked.part not in nowhere]
    told: list[Asked] = []
    for asked in idle_among(suspects, config, network, strength):
        earlier = [other for other in told if other.part == asked.part and asked.part]
        if not any(asked.methods.keys() <= other.methods.keys() for other in earlier):
            told.append(asked)
            said = f"is the same without {asked.name}, so that has no effect"
            notices.append(f"{said}. {asked.hint}" if asked.hint else said)
    if working := [p for p in parts(config) if p not in [*nowhere, *(a.part for a in told)]]:
        notices += never_learn(config, network, working)
    return notices
