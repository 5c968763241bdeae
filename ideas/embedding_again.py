"""As in modded-nanogpt and nanochat: each block gets a learned share of the first one's input."""

import torch
from torch import Tensor, nn

from xsagpt.model import Block, GPTConfig, Inputs


class EmbeddingAgain(Block):
    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.embedding_share = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        first = inputs.shared.setdefault("embedding", x)
        return super().forward(x + self.embedding_share * first, inputs)
