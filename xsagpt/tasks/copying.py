"""The loss in two parts that add up to it: copying from the context, and predicting new tokens.

At each position, the candidates for a copy are the tokens that have followed the same token earlier
in the sequence. Copying is the loss of saying whether the next token is one of them, and if so,
which. The rest is the loss of choosing among the others, given that it is none of them.

The plain loss on tokens that are not repeats would not do. It is lowest for a model that never
copies, since such a model spends no probability on the candidates.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from xsagpt.model import GPT
from xsagpt.net.numerics import wide

ROWS = 256  # positions whose logits exist at once


def loss_on_new_tokens(model: GPT, inputs: Tensor, targets: Tensor) -> Tensor:
    """Summed over the targets that are no candidates, and divided by the number of all targets."""
    if unshard := getattr(model, "unshard", None):  # FSDP gathers the head only in `forward`
        unshard()
    total = torch.zeros((), device=inputs.device)
    positions = torch.arange(inputs.size(1), device=inputs.device)
    for hidden, tokens, following in zip(model.hidden(inputs), inputs, targets, strict=True):
        for rows in positions.split(ROWS):
            seen = (tokens[rows, None] == tokens) & (positions < rows[:, None])  # (rows, T)
            logits = wide(model.logits(hidden[None, rows])[0])  # (rows, V)
            bans = torch.where(seen, -math.inf, 0.0).to(logits)
            logits = logits.scatter_add(1, following.expand_as(seen), bans)
            is_new = ~(seen & (following[rows, None] == following)).any(1)
            losses = F.cross_entropy(logits, following[rows], reduction="none")
            total += losses.where(is_new, 0).sum()
    return total / targets.numel()
