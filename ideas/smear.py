"""A smear, as in modded-nanogpt: each token's embedding gets a gated share of the one before."""

import torch
from torch import Tensor, nn

from xsagpt.model import GPT, GPTConfig, Inputs


class Smear(GPT):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__(config)
        self.smear_gate = nn.Linear(config.n_embd, 1, bias=False)
        self.smear_share = nn.Parameter(torch.zeros(1))

    def embed(self, idx: Tensor, inputs: Inputs) -> Tensor:
        x = super().embed(idx, inputs)
        _, previous = inputs.recent("smear", x, 2)
        return x + self.smear_share * self.smear_gate(x).sigmoid() * previous
