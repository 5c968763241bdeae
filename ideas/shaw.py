"""Shaw et al. (arXiv 1803.02155): a learned key for each distance, added to the real keys."""

import math

from torch import nn

from xsagpt.model import Attention, GPTConfig, Inputs, Option, Score, wide


class ShawAttention(Attention):
    farthest: Option[int] = 16  # longer distances share this one's key

    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__(config, layer)
        if self.farthest < 1:
            raise ValueError(f"farthest={self.farthest} must be positive")
        self.distance_keys = nn.Embedding(2 * self.farthest + 1, config.head_size)

    def change_logits(self, inputs: Inputs) -> Score:
        keys = self.distance_keys.weight / math.sqrt(self.config.head_size)
        table = wide(inputs.q @ keys.T)  # (B, T, H, distances)
        start, far = inputs.start, self.farthest
        return lambda logit, b, h, i, j: (
            logit + table[b, i - start, h, (j - i).clamp(-far, far) + far]
        )
