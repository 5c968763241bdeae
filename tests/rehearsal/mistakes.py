"""Ideas that work on a CPU and go wrong on a GPU. The rehearsal must catch each."""

import torch
from torch import nn

from xsagpt.model import Attention


class LeftOnTheCpu(Attention):
    def change_output(self, y, own, inputs):
        return y * torch.linspace(1, 2, y.size(3), device="cpu")


class HiddenMemory(Attention):
    def change_output(self, y, own, inputs):
        if y.is_cuda:  # as a kernel's workspace would be
            y.new_empty(2**29)
        return y


class TwoLookUps(Attention):
    """FlexAttention can differentiate only one look-up in a tensor."""

    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.to_height = nn.Linear(config.n_embd, config.n_head)

    def change_logits(self, inputs):
        height = inputs.history("height", self.to_height(inputs.x))
        return lambda logit, b, h, i, j: logit + height[b, i, h] * height[b, j, h]
