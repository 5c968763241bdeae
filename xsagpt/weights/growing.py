"""Adding a variant to trained weights, which is sound only if it starts by changing nothing."""

from dataclasses import replace
from typing import Any

import torch

from xsagpt.checks.miniature import NoMiniature, miniature, random_tokens, seeded
from xsagpt.model import GPT, GPTConfig

SHRUNK = {"n_layer", "n_embd", "head_dim", "mlp_width"}  # so a miniature cannot tell


@torch.no_grad()
def starts_as_identity(config: GPTConfig, changes: dict[str, Any]) -> bool:
    """Whether `changes` leave every logit as it was, and only add weights or change the idea."""
    other_idea = changes.keys() - {"options"} == {"idea"}  # such as an optimiser's, with no weights
    if changes.keys() & SHRUNK:
        return False
    try:
        old = miniature(config).double().eval()
        new = GPT(replace(old.config, **changes), seed=0).double().eval()
        added, lost = new.load_state_dict(old.state_dict(), strict=False)
    except (NoMiniature, ValueError, RuntimeError):  # the last, if a weight has another shape
        return False
    idx = random_tokens(old.config, 2)[:, :-1]
    if lost or not (added or other_idea):
        return False
    with seeded(0):
        return torch.allclose(new(idx)[0], old(idx)[0], 0, 1e-9)
