"""Whether an idea uses the recipe's shifted keys. If it does not, neither arm gets them."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from xsagpt.checks.miniature import miniature, random_tokens, seeded
from xsagpt.model import GPTConfig
from xsagpt.system.device import one_thread


@one_thread()
def ignores_key_shift(config: GPTConfig) -> bool:
    """As a mixer with keys of its own may. If that cannot be told, the model check says why."""

    @torch.no_grad()
    def logits(key_shift: bool) -> Tensor:
        model = miniature(replace(config, key_shift=key_shift), strength=0.1).eval()
        with seeded(0), torch.compiler.set_stance("force_eager"):
            return model(random_tokens(model.config, 2)[:, :-1])[0]

    with suppress(Exception):  # the user's code, which may raise anything
        return logits(True).equal(logits(False))
    return False
