"""Log-likelihoods of continuations. A context is run once for all its answers, sequences of like
length go together, and the head sees only the positions that are scored."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from os.path import commonprefix
from typing import TypeVar

import torch
from torch import Tensor

from xsagpt.measure.generate import cache_for
from xsagpt.model import GPT, LayerCache
from xsagpt.system.console import UserError, progress

T = TypeVar("T")
Tokens = tuple[int, ...]
BATCH = 2048  # new tokens in a forward pass
CACHED = 16384  # tokens in its cache


def batched(items: list[T], length: Callable[[T], int], cached: int = 0) -> Iterator[list[T]]:
    """Longest first. A batch ends when it is full, or when it is large and padding would grow."""
    batch: list[T] = []
    for item in sorted(items, key=length, reverse=True):
        longest = length(batch[0]) if batch else 0
        size = len(batch) * longest
        full = size + longest > BATCH or (len(batch) + 1) * (cached + longest) > CACHED
        if batch and (full or (size >= BATCH / 8 and length(item) < 0.85 * longest)):
            yield batch
            batch = []
        batch.append(item)
    if batch:
        yield batch


def fork(cache: list[LayerCache], rows: list[int]) -> list[LayerCache]:
    """A copy of the chosen rows, with whatever a variant keeps for them."""
    copies = [copy(layer) for layer in cache]
    for layer in copies:
        layer.buffers = {name: buffer[rows] for name, buffer in layer.buffers.items()}
    return copies


def families(rows: dict[Tokens, int]) -> list[tuple[int, list[Tokens]]]:
    """Neighbouring rows that share much of their context, and how many tokens of it. `rows` gives
    each row's first scored position."""
    found: list[tuple[int, list[Tokens]]] = []
    for row, first in rows.items():
        shared = min(found[-1][0], first, len(commonprefix([found[-1][1][0], row]))) if found else 0
        if shared and shared >= 0.5 * first and (len(found[-1][1]) == 1 or shared == found[-1][0]):
            found[-1] = (shared, [*found[-1][1], row])
        else:
            found.append((first, [row]))
    return found


def hidden_states(
    model: GPT, rows: dict[Tokens, int]
) -> Iterator[tuple[list[Tokens], int, Tensor]]:
    """Batches of (rows, a position, their hidden states from that position on)."""
    device = model.lm_head.weight.device

    def padded(batch: Sequence[Tokens]) -> Tensor:  # on the right, where causality hides it
        return torch.tensor(
            [row + (0,) * (len(batch[0]) - len(row)) for row in batch], device=device
        )

    found = families(rows)
    for alone in batched([members[0] for _, members in found if len(members) == 1], len):
        yield alone, 0, model.hidden(padded(alone))
    shared = [family for family in found if len(family[1]) > 1]
    longest_tail = max((len(row) - n for n, members in shared for row in members), default=0)
    for batch in batched(shared, lambda family: family[0], longest_tail):
        cut = batch[-1][0]
        parent = {row: i for i, (_, members) in enumerate(batch) for row in members}
        cache = cache_for(model, room := max(map(len, parent)))
        model.hidden(padded([members[0][:cut] for _, members in batch]), cache)
        for part in batched(list(parent), lambda row: len(row) - cut, room):  # noqa: B023
            tails = padded([row[cut:] for row in part])
            yield part, cut, model.hidden(tails, fork(cache, [parent[row] for row in part]))


@torch.no_grad()
def loglikelihoods(
    model: GPT, pairs: Sequence[tuple[Sequence[int], Sequence[int]]]
) -> tuple[list[tuple[float, bool]], int]:
    """For each (context, continuation): its log-likelihood, and whether greedy decoding gives it.
    Also how many contexts were cut on the left to fit."""
    block_size, truncated = model.config.block_size, 0
    asked: dict[Tokens, list[int]] = defaultdict(list)  # answers of one token share their row
    for i, (context, answer) in enumerate(pairs):
        if len(answer) > block_size:
            raise UserError(f"an answer of {len(answer)} tokens is beyond block_size={block_size}")
        if answer:
            truncated += len(context) + len(answer) > block_size + 1
            asked[(*context, *answer)[-block_size - 1 : -1]].append(i)
    rows = {row: len(row) - max(len(pairs[i][1]) for i in found) for row, found in asked.items()}
    results, bar = [(0.0, True)] * len(pairs), progress(rows, "scoring tokens", sum(map(len, rows)))
    for batch, start, hidden in hidden_states(model, rows):
        wanted = [(b, i, len(row) - start) for b, row in enumerate(batch) for i in asked[row]]
        states = torch.cat([hidden[b, end - len(pairs[i][1]) : end] for b, i, end in wanted])
        targets = torch.tensor([t for _, i, _ in wanted for t in pairs[i][1]], device=states.device)
        parts = []
        for x, target in zip(states.split(512), targets[:, None].split(512), strict=True):
            logits = model.logits(x).float()
            log_p = logits.gather(1, target) - logits.logsumexp(1, keepdim=True)
            parts.append(torch.cat([log_p, logits.argmax(1, keepdim=True) != target], 1))
        scores = torch.cat(parts).cpu().split([len(pairs[i][1]) for _, i, _ in wanted])
        for (_, i, _), score in zip(wanted, scores, strict=True):
            total, misses = score.sum(0).tolist()
            results[i] = total, not misses
        bar.update(sum(map(len, batch)))
    bar.close()
    return results, truncated


@torch.no_grad()
def next_logits(model: GPT, tokens: Sequence[int], cache: list[LayerCache]) -> Tensor:
    """Feed one sequence's next tokens. -> (V,)"""
    idx = torch.tensor([tokens], device=model.lm_head.weight.device)
    return model.logits(model.hidden(idx, cache)[0, -1])
