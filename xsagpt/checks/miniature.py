"""A small copy of a run's network, with disturbed weights, to try things on before training.

It has the run's mode, options, depth and heads, so the same lines of model.py run in the same
layers. Only widths, the context and the vocabulary shrink.
"""

import math
import random
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xsagpt.model import GPT, GPTConfig

HEAD_DIM, WIDTH = 8, 32
LONGEST = 4096  # positions; a variant may well build a T x T matrix
VOCABULARY = 100  # not a multiple of 64, so that the embedding has padding
BOOKKEEPING = vars(nn.Module()).keys() - {"_buffers"}  # what torch keeps in every module
NARROW = (torch.float32, torch.bfloat16, torch.float16)


class NoMiniature(Exception):
    """No smaller form of the network runs on the CPU. The message says what went wrong."""


class Widened(TorchFunctionMode):
    """Turns a variant's `.float()` and `dtype=torch.float32` into float64."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: Any) -> Any:
            return torch.float64 if type(value) is torch.dtype and value in NARROW else value

        if func in (Tensor.float, Tensor.bfloat16, Tensor.half):
            func = Tensor.double
        return func(*map(widen, args), **{k: widen(v) for k, v in (kwargs or {}).items()})


@contextmanager
def in_float64() -> Iterator[None]:
    """Build and run a network so that even a tiny leak stands far above rounding."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with Widened():
            yield
    finally:
        torch.set_default_dtype(default)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the CPU's generators, and put them back afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)  # torch.manual_seed would seed GPUs too
            random.seed(seed)
            np.random.seed(seed % 2**32)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def forgetting(model: GPT) -> Iterator[None]:
    """Afterwards, undo what forward passes left in the modules: counters, statistics, memories."""
    values: list[Any] = []
    for module in model.modules():
        own = [value for name, value in vars(module).items() if name not in BOOKKEEPING]
        values += [vars(module), *own, *module.buffers(recurse=False)]
    containers = [(value, copy(value)) for value in values if type(value) in (dict, list, deque)]
    tensors = [(value, value.clone()) for value in values if isinstance(value, Tensor)]
    try:
        yield
    finally:  # in place, since layers may share them
        for container, before in containers:
            container.clear()
            refill = container.update if isinstance(container, dict) else container.extend
            refill(before)
        for tensor, before in tensors:
            if not tensor.equal(before):
                tensor.detach().copy_(before)


def narrow(config: GPTConfig) -> dict[str, Any]:
    head_dim = min(config.head_size, HEAD_DIM)
    heads_fill_the_width = config.n_head * config.head_size == config.n_embd
    n_embd = config.n_head * head_dim if heads_fill_the_width else min(config.n_embd, WIDTH)
    changes = {"head_dim": head_dim, "n_embd": n_embd}
    if config.mlp_width:
        changes["mlp_width"] = max(HEAD_DIM, config.mlp_width * n_embd // config.n_embd)
    return changes


def short(config: GPTConfig, length: int) -> dict[str, Any]:
    changes = {"block_size": min(config.block_size, length)}
    window = config.window
    if window and length < config.block_size and window < config.block_size:
        changes["window"] = min(window, length // 3)  # so that it still hides some keys
    return changes


def shallow(config: GPTConfig) -> dict[str, Any]:
    """Two layers, both with the variant if any layer has it."""
    if config.n_layer <= 2:
        return {}
    return {"n_layer": 2, "attn_layers": () if config.attn_layers == () else (0, 1)}


def few_heads(config: GPTConfig) -> dict[str, Any]:
    """Two heads, or two groups of two."""
    grouped = config.kv_heads < config.n_head
    n_head = min(config.n_head, 4 if grouped else 2)
    changes = {"n_head": n_head, "n_embd": n_head * min(config.head_size, HEAD_DIM)}
    if config.n_kv_head:
        changes["n_kv_head"] = n_head // 2 if grouped else n_head
    return changes


def noise(name: str, like: Tensor) -> Tensor:
    """From numpy's frozen generator, which gives the same on every machine and version."""
    draws = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(like.numel())
    return torch.from_numpy(draws).view(like.shape)


@torch.no_grad()
def disturb(model: GPT, strength: Callable[[str], float]) -> None:
    """Add noise to every weight: a gate or a projection that starts at 0 hides what it multiplies.

    A weight's noise and its `strength` follow from its name, so a new weight moves no other.
    Stored fingerprints depend on these very numbers.
    """
    for name, p in model.named_parameters():
        std = max(1, math.prod(p.shape[1:])) ** -0.5 if p.dim() >= 2 else 0.3
        p.add_(noise(name, p).to(p.dtype), alpha=std * strength(name))


def random_tokens(config: GPTConfig, rows: int, length: int | None = None) -> Tensor:
    """(rows, length + 1), like a batch; by default the length is block_size. Each row has two
    end-of-text tokens, in places of its own, so that a document mask has something to hide."""
    generator = torch.Generator().manual_seed(0)
    length, end_of_text = (length or config.block_size) + 1, config.vocab_size - 1
    tokens = torch.randint(max(1, end_of_text), (rows, length), generator=generator)
    for row in range(rows):
        tokens[row, (length // 3 + row) % length] = end_of_text
        tokens[row, (3 * length // 4 - row) % length] = end_of_text
    return tokens


def disturbed(model: GPT, strength: float) -> GPT:
    """The output projections always get their full noise: under init=fan_in they start at 0, and
    gentle noise there would shrink all that a layer does below rounding."""
    disturb(model, lambda name: 1.0 if {"c_proj", "lm_head"} & {*name.split(".")} else strength)
    return model


def miniature(
    config: GPTConfig,
    length: int = 32,
    *,
    network: type[GPT] = GPT,
    slim: bool = False,
    strength: float | None = 1.0,
) -> GPT:
    """In training mode, on the CPU. Its `config` gives the sizes that it got. A `slim` one has
    few layers and heads too, which makes a long context cheap. With no `strength` it keeps its
    initial weights.

    A variant's own setting can rule out a size, as `top_keys=64` rules out 32 positions. The copy
    then keeps the run's widths or its context, and has two layers to stay small.
    """
    attempts = [
        narrow(config) | short(config, length),
        narrow(config) | shallow(config),
        short(config, length) | shallow(config),
        shallow(config),
    ]
    if slim:
        attempts[0] |= shallow(config)
        attempts.insert(0, attempts[0] | few_heads(config))
    for changes in attempts:
        try:
            with seeded(0):
                small = replace(config, **changes, vocab_size=min(config.vocab_size, VOCABULARY))
                small.end_of_text = -1  # as in random_tokens
                model = network(small, 0)
                with torch.no_grad(), forgetting(model):
                    model.hidden(random_tokens(small, 2)[:, :-1])
            return model if strength is None else disturbed(model, strength)
        except Exception as error:  # the user's code, which may raise anything
            last = error
    raise NoMiniature(f"{type(last).__name__}: {last}") from last
