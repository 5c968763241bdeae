"""Whether working in pieces changes the result: the loss in chunks of tokens, attention in tiles
of queries, and decoding from the cache."""

import math
from contextlib import suppress
from functools import partial
from itertools import pairwise
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from xsagpt.checks.leaks import Fault, Inconclusive, comparable
from xsagpt.checks.miniature import forgetting, random_tokens, seeded
from xsagpt.model import GPT, Attention, Backend
from xsagpt.net.rules import Rules


def loss_and_gradients(model: GPT, plain: bool) -> tuple[float, dict[str, Tensor]]:
    tokens = random_tokens(model.config, 2)
    idx, targets = tokens[:, :-1], tokens[:, 1:].clone()
    targets[0, 0] = -1  # skipped
    with seeded(0), forgetting(model):
        if plain:
            logits = model.logits(model.hidden(idx))
            loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)
        else:
            loss = model(idx, targets)[1]
        if not torch.is_grad_enabled():
            return loss.item(), {}
        weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
        gradients = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
    return loss.item(), dict(zip(weights, gradients, strict=True))


def loss_fault(model: GPT) -> str | None:
    """How the loss that GPT.forward makes in chunks differs from the plain formula."""
    loss, gradients = loss_and_gradients(model, plain=False)
    plain_loss, plain_gradients = loss_and_gradients(model, plain=True)
    if not math.isfinite(plain_loss):
        raise Inconclusive("its loss is not finite")
    if not abs(loss - plain_loss) <= 5e-6 * max(1, plain_loss):
        return f"a loss of {loss:.6f} where the cross-entropy of GPT.logits is {plain_loss:.6f}"
    total = torch.nn.utils.get_total_norm(list(plain_gradients.values()))
    if not total.isfinite():
        raise Inconclusive("its gradients are not finite")
    for name, plain in plain_gradients.items():
        error = (gradients[name] - plain).norm()
        if error > 1e-3 * plain.norm() + 1e-5 * total:  # some gradients are nothing but rounding
            return (
                f"a gradient for {name} that is off by {error:.1e}, where that of the "
                f"cross-entropy of GPT.logits has norm {plain.norm():.1e}"
            )
    return None


def check_loss(model: GPT) -> None:
    """The validation loss is the plain one. In training an idea may add to it, but must run."""
    model.eval()
    for with_gradients in (False, True):
        with torch.set_grad_enabled(with_gradients):
            if fault := loss_fault(model):
                if fault != loss_fault(model):
                    raise Inconclusive("the same tokens and seed give another loss each time")
                raise Fault(f"gets {fault}")
    loss_and_gradients(model.train(), plain=False)


@torch.no_grad()
def check_reloaded(model: GPT) -> None:
    """A saved and reloaded copy gives the same logits, twice, in evaluation."""
    with seeded(1):
        reloaded = type(model)(model.config, 1)
    reloaded.load_state_dict(model.state_dict())
    idx, logits = random_tokens(model.config, 2)[:, :-1], []
    for seed, network in enumerate((model, model, reloaded)):
        with seeded(seed), forgetting(network.eval()):
            logits.append(comparable(network(idx)[0]))
    if not logits[0].equal(logits[1]):
        raise Inconclusive("its logits are random in evaluation, as if dropout were left on")
    if not logits[0].equal(logits[2]):
        raise Fault(
            "is another network once it is saved and loaded: keep what it draws at random in a "
            "tensor of the layer's own"
        )


@torch.no_grad()
def check_output_changed_once(model: GPT) -> None:
    for layer in model.modules():
        if isinstance(layer, Attention) and type(layer).attend is not Attention.attend:
            counting = patch.object(layer, "change_output", wraps=layer.change_output)
            with counting as hook, seeded(0), forgetting(model):
                model.hidden(random_tokens(model.config, 2)[:, :-1])
            if hook.call_count > 1 and type(layer).change_output is not Attention.change_output:
                raise Fault("calls change_output in `attend`, and so has it twice: leave that out")


@torch.no_grad()
def cache_fault(model: GPT) -> str | None:
    """How decoding a miniature from the cache differs from reading the whole sequence."""
    idx = random_tokens(model.config, 2)[:, :-1]
    length = idx.size(1)
    # A prompt, single tokens, and then several at once.
    edges = sorted({0, length // 2, length // 2 + 1, min(length // 2 + 2, length), length})
    with seeded(0), forgetting(model.eval()):
        whole = comparable(model(idx)[0])
    try:
        with seeded(0), forgetting(model):
            cache = model.new_cache()
            pieces = [model(idx[:, a:b], cache=cache)[0] for a, b in pairwise(edges)]
        decoded = torch.cat(pieces, dim=1)
        error = (decoded - whole).where(decoded != whole, 0).abs().max()  # both may be -inf
    except Exception as failure:  # the user's code, which may raise anything
        return f"{type(failure).__name__}: {failure}"
    return None if error <= 1e-3 else f"its logits are off by {error:.1e}"


def tile_error(backend: Backend, q: Tensor, k: Tensor, v: Tensor, rules: Rules) -> float:
    """How far one layer's output moves, relative to its size, when its queries are cut in two."""
    rules = Rules(rules.mask, rules.score, rules.weigh)  # kept_share sees all the queries at once
    whole = comparable(backend(q, k, v, rules, 0.0))
    if not whole.equal(backend(q, k, v, rules, 0.0)):
        return 0.0  # its hooks draw random numbers, and other shapes would get other draws
    error, T = 0.0, q.size(2)
    for a, b in pairwise((0, 2 * T // 3, T)):
        with suppress(RuntimeError, IndexError):  # a top-k may need more keys than the piece has
            piece = backend(q[:, :, a:b], k[:, :, :b], v[:, :, :b], rules, 0.0)
            error = max(error, float((piece - whole[:, :, a:b]).abs().max() / whole.abs().max()))
    return error


@torch.no_grad()
def check_tiles(model: GPT) -> None:
    """A hook sees a tile of queries, and the tile's size depends on the device and the back end."""

    def watching(
        backend: Backend, q: Tensor, k: Tensor, v: Tensor, rules: Rules, p: float
    ) -> Tensor:
        if q.isnan().any() or k.isnan().any():  # over a few keys, a fused kernel makes 0 of that
            raise Inconclusive("its queries or keys are not finite")
        if rules.score or rules.weigh or rules.mask.rules:
            error = tile_error(backend, q, k, v, rules)
            if error > (1e-9 if q.dtype == torch.float64 else 1e-3):
                raise Fault(
                    "depends on the size of a tile: cutting the queries in two moved a layer's "
                    f"output by {error:.1e} of its size. change_mask, change_logits and "
                    "weigh_logits get a tile of queries and keys, so they must treat each query "
                    "alone and not count the keys. `attend` gets all the queries"
                )
        return backend(q, k, v, rules, p)

    model.backends = [partial(watching, backend) for backend in model.backends]
    with seeded(0):
        comparable(model.eval()(random_tokens(model.config, 2)[:, :-1])[0])
