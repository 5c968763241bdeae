"""What each block keeps for its backward pass. It is traced, so a new variant needs no formula."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from xsagpt.configurator import Settings
from xsagpt.kernels.choose import flex_refusal, one_logit
from xsagpt.model import GPT, GPTConfig
from xsagpt.net import ops
from xsagpt.net.inputs import Backend
from xsagpt.net.portable import tile_rows
from xsagpt.net.rules import Rules
from xsagpt.settings.plugins import plugin_of, stand_in_for
from xsagpt.system import device as devices

# Operators that torch.compile neither fuses with their neighbours nor runs a second time.
KERNELS = re.compile(r"mm$|conv|scaled_dot|linalg|solve|softmax|sort|cumsum|dropout|bernoulli")
Storages = set[UntypedStorage]


class Untraceable(Exception):
    """The network reads its tensors' values, as a mixture of experts does to route tokens."""


def storages(values: Any) -> list[UntypedStorage]:
    return [x.untyped_storage() for x in tree_leaves(values) if isinstance(x, Tensor)]


def size(tensors: Storages) -> int:
    return sum(tensor.nbytes() for tensor in tensors)


class Bytes(NamedTuple):
    kept: list[int]  # by each block, for its backward pass
    tiles: int  # that the portable path holds while it runs


class Ledger(TorchDispatchMode):
    """Notes what autograd saves, and what each tensor was computed from."""

    def __init__(self) -> None:
        super().__init__()
        self.weights: Storages = set()
        self.tiles = 0  # bytes
        self.read: list[UntypedStorage] = []  # by any operator
        self.saved: list[UntypedStorage] = []
        self.sources: dict[UntypedStorage, list[UntypedStorage]] = {}  # of cheap operators' results
        self.combined: Storages = set()  # made from several tensors of their own size
        self.counted: Storages = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.namespace == "prim":  # only asks for the device
            return result
        inputs = storages((args, kwargs))
        self.read += inputs
        outputs = [output for output in storages(result) if output not in inputs]
        if func is torch.ops.aten.native_layer_norm.default:  # the residual stream is recomputed
            self.combined.difference_update(inputs)
        if func.namespace != "aten" or KERNELS.search(func.overloadpacket.__name__):
            self.must_exist(inputs)
        elif inputs and self.weights.issuperset(inputs):  # a weight, cast by autocast
            self.weights.update(outputs)
        else:
            self.sources |= dict.fromkeys(outputs, inputs)
            shapes = [x.shape for x in args if isinstance(x, Tensor)]
            if isinstance(result, Tensor) and shapes.count(result.shape) > 1:
                self.combined.update(outputs)
        return result

    def save(self, tensor: Tensor) -> Tensor:
        self.saved.append(tensor.untyped_storage())
        return tensor

    def must_exist(self, tensors: list[UntypedStorage]) -> None:
        for tensor in tensors:
            self.sources.pop(tensor, None)

    def needed_to_recompute(self, tensor: UntypedStorage, kept: Storages) -> Storages:
        reached, waiting = set(), [tensor]
        while waiting:
            if (next_one := waiting.pop()) not in reached and next_one not in kept:
                reached.add(next_one)
                waiting += self.sources.get(next_one, [])
        return reached - self.sources.keys() - self.weights

    def kept_when_compiled(self, always_recompute: bool) -> Storages:
        """The inputs and outputs of kernels. The rest is recomputed from those, unless it is
        smaller than they are, or combines several tensors."""
        kept = set(self.counted)
        for tensor in sorted(self.saved, key=lambda tensor: tensor in self.sources):
            itself = {tensor} - self.weights - kept
            sources = itself if tensor in self.combined else self.needed_to_recompute(tensor, kept)
            kept |= sources if always_recompute else min(sources, itself, key=size)
        return kept

    def close_block(self, compiled: bool) -> int:
        """Bytes kept since the last call."""
        before = size(self.counted)
        if compiled:  # a source that is too large for one tensor may pay if several share it
            self.counted = min(map(self.kept_when_compiled, (False, True)), key=size)
        else:
            self.counted |= set(self.saved) - self.weights
        self.saved, self.sources = [], {}
        return size(self.counted) - before


def keeping(ledger: Ledger, s: Settings, device: str) -> Backend:
    """A back end that computes nothing, and keeps what the one that a run would choose keeps."""

    def attention(q: Tensor, k: Tensor, v: Tensor, rules: Rules, p: float) -> Tensor:
        if device != "cuda" and rules.are_plain():
            return ops.attention(q, k, v, rules, p)
        in_flex = device == "cuda" and s.compile and not flex_refusal(rules, q, p, s.deterministic)
        if not (rules.are_plain() or in_flex):  # the portable path
            q, k, v = q.float(), k.float(), v.float()
            logits = q.shape[:2].numel() * min(q.size(2), tile_rows(device)) * k.size(2)
            ledger.tiles = 4 * 4 * logits  # a tile's logits, its weights, and the gradient of each
        B, H, T, _ = q.shape  # the kernels lay y out as q is, so joining its heads copies nothing
        y = v.new_empty(B, T, H, v.size(3)).requires_grad_().transpose(1, 2)
        ledger.read = storages([q, k, v, y])
        one_logit(rules, q)  # what the score function reads is kept too
        ledger.saved += ledger.read
        ledger.must_exist(ledger.read)
        return y if rules.kept_share is None else y * rules.kept_share(q[..., 0].float())[..., None]

    return attention


def skeleton(config: GPTConfig, backend: Backend | None = None) -> GPT:
    with torch.device("meta"):
        return stand_in_for(config)(config, None, [backend] * config.n_layer if backend else None)


@contextmanager
def hollow(config: GPTConfig, backend: Backend | None) -> Iterator[GPT]:
    """The network, to be run on tensors that have only shapes."""
    model = skeleton(config, backend)
    with FakeTensorMode(allow_non_fake_inputs=True):  # on "cpu", since autocast refuses "meta"
        model._apply(lambda t: torch.empty(t.shape, dtype=t.dtype))
        yield model


def block_bytes(config: GPTConfig, s: Settings, device: str, dtype: torch.dtype) -> Bytes:
    """On one micro-batch. Weights that autocast has copied are left out."""
    ledger, sizes = Ledger(), []
    ours = not plugin_of(config)  # a plug-in's network has its own back end, and is not compiled
    compiled = ours and device == "cuda" and s.compile
    with hollow(config, keeping(ledger, s, device) if ours else None) as model:
        ledger.weights.update(storages(list(model.parameters())))
        for block in model.transformer.h:
            block.register_forward_pre_hook(
                lambda _, given: ledger.must_exist(
                    storages([given[0], given[1].rope, given[1].shared])
                )
            )
            block.register_forward_hook(lambda *_: sizes.append(ledger.close_block(compiled)))
        model.transformer.h[0].register_forward_pre_hook(lambda *_: ledger.saved.clear())
        try:
            with (
                torch.autograd.graph.saved_tensors_hooks(ledger.save, lambda tensor: tensor),
                devices.autocast(torch.device("cpu"), dtype),
                ledger,
            ):
                model.hidden(torch.zeros(s.batch_size, config.block_size, dtype=torch.long))
        except (RuntimeError, TypeError) as error:
            raise Untraceable(f"{type(error).__name__}: {error}".splitlines()[0][:150]) from None
    return Bytes(sizes, ledger.tiles)


def depends_on_values(config: GPTConfig) -> bool:
    """Can the shapes in a block, or which of its weights are used, change from batch to batch?"""
    try:
        block_bytes(replace(config, dropout=0.0), Settings(batch_size=2), "cpu", torch.float32)
    except Untraceable:
        return True
    return False
