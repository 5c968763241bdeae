"""Allen-Zhu's Canon-B: queries, keys and values each add a short convolution of themselves."""

import torch
from torch import Tensor, nn

from xsagpt.model import Attention, GPTConfig, Inputs, Option


class ConvolvedAttention(Attention):
    conv_width: Option[int] = 4  # positions that the convolution spans, the token's own included

    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__(config, layer)
        if self.conv_width < 1:
            raise ValueError(f"conv_width={self.conv_width} must be positive")
        # From zero, so that training starts from standard attention.
        self.q_taps = nn.Parameter(torch.zeros(self.conv_width, config.n_head, config.head_size))
        self.k_taps = nn.Parameter(torch.zeros(self.conv_width, config.kv_heads, config.head_size))
        self.v_taps = nn.Parameter(torch.zeros(self.conv_width, config.kv_heads, config.head_size))

    def change_qkv(self, q: Tensor, k: Tensor, v: Tensor, inputs: Inputs) -> tuple[Tensor, ...]:
        q = q + inputs.convolve("conv q", q, self.q_taps)
        k = k + inputs.convolve("conv k", k, self.k_taps)
        v = v + inputs.convolve("conv v", v, self.v_taps)
        return q, k, v
