"""Leaky relu²: as relu², but negative inputs keep a share of their size before the square."""

import torch.nn.functional as F
from torch import Tensor

from xsagpt.model import MLP, GPTConfig, Inputs, Option


class Leaky(MLP):
    slope: Option[float] = 0.5  # for negative inputs, before the square

    @staticmethod
    def check(config: GPTConfig) -> None:
        if config.mlp == "swiglu":
            raise ValueError("leaky takes the place of the activation, so it has no gate: mlp=gelu")

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        return self.c_proj(F.leaky_relu(self.c_fc(x), self.slope).square())
