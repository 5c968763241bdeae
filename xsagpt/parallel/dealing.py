"""Work on matrices that every rank has, dealt out so that each rank does a part of it."""

import math
from collections.abc import Callable, Iterable, Iterator

import torch.distributed as dist
from torch import Tensor

Shape = tuple[int, ...]  # of a stack of matrices: (..., rows, columns)


def cost(shape: Shape) -> int:
    """The multiplications in one round of Newton-Schulz, on one of the matrices."""
    short, long = sorted(shape[-2:])
    return short**2 * (2 * long + short)


def deal(shapes: list[Shape], rank: int, ranks: int) -> list[slice]:
    """Which matrices of each stack are this rank's. The dearest are dealt first, each to the rank
    with the least work so far, so that no rank has more than one matrix's work over another."""
    work, parts = [0] * ranks, {}
    for number, shape in sorted(enumerate(shapes), key=lambda item: -cost(item[1])):
        counts = [0] * ranks
        for _ in range(math.prod(shape[:-2])):
            idlest = work.index(min(work))
            work[idlest] += cost(shape)
            counts[idlest] += 1
        parts[number] = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
    return [parts[number] for number in range(len(shapes))]


def shared_map(
    function: Callable[[Tensor], Tensor],
    stacks: Iterable[Tensor],
    shapes: list[Shape],
    group: dist.ProcessGroup | None,
) -> Iterator[Tensor]:
    """map(function, stacks), for stacks of these shapes that are the same on all ranks.
    `function` takes some of a stack's matrices, (N, rows, columns), and treats each alone."""
    if group is None:
        yield from (function(stack.flatten(0, -3)).reshape(stack.shape) for stack in stacks)
        return
    # Three passes, since a collective in the midst of the work would make the ranks take turns.
    parts = deal(shapes, group.rank(), group.size())
    own = [stack.flatten(0, -3)[part].clone() for stack, part in zip(stacks, parts, strict=True)]
    for matrices in own:
        if len(matrices):
            matrices.copy_(function(matrices))
    for shape, part, results in zip(shapes, parts, own, strict=True):
        stack = results.new_zeros(shape)
        stack.flatten(0, -3)[part] = results
        dist.all_reduce(stack, group=group)  # exact: all ranks but one add zeros
        yield stack
