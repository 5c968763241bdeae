"""U-net skips, as in modded-nanogpt: the first block's output is added to the last one's input,
the second's to that of the last but one, and so on, each with a learned share."""

import torch
from torch import Tensor, nn

from xsagpt.model import Block, GPTConfig, Inputs


class UNet(Block):
    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.sends = layer < config.n_layer // 2
        receives = layer >= config.n_layer - config.n_layer // 2
        self.skip_share = nn.Parameter(torch.ones(1)) if receives else None

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        skips = inputs.shared.get("skips", ())
        if self.skip_share is not None:
            x, skips = x + self.skip_share * skips[-1], skips[:-1]
        x = super().forward(x, inputs)
        inputs.shared["skips"] = (*skips, x) if self.sends else skips
        return x
