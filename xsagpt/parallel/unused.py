"""Weights that a step did not use, such as an expert that got no token, must have no gradient.

FSDP gives them zeros, with which momentum and weight decay would still move them.
"""

from functools import partial
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from xsagpt.model import GPT
from xsagpt.parallel.shards import own
from xsagpt.parallel.world import World

USED: WeakKeyDictionary[nn.Module, set[str]] = WeakKeyDictionary()  # by this rank, in this step


def watch_use(model: GPT) -> None:
    """For a sharded model. Its whole weights are in place only once a forward pass has begun."""
    used = USED[model] = set()
    watched = set[Tensor]()

    def watch(prefix: str, module: nn.Module, _: object) -> None:
        for name, p in module.named_parameters(prefix):
            if p.requires_grad and own(p) is p and p not in watched:
                watched.add(p)
                p.register_post_accumulate_grad_hook(lambda _, name=name: used.add(name))

    model.register_forward_pre_hook(partial(watch, ""))
    for number, block in enumerate(model.transformer.h):
        block.register_forward_pre_hook(partial(watch, f"transformer.h.{number}"))


def drop_unused_gradients(model: nn.Module, world: World) -> None:
    """Collective, after the last backward pass of a step."""
    if model in USED:
        by_any_rank = set().union(*world.gather(USED[model]))
        for name, p in model.named_parameters():
            if name not in by_any_rank:
                p.grad = None
        USED[model].clear()
