"""As in gpt-oss: each head's softmax has one more logit, which belongs to no value."""

import torch
from torch import Tensor, nn

from xsagpt.model import Attention, GPTConfig, Inputs


class SinkLogitAttention(Attention):
    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.sink_logit = nn.Parameter(torch.zeros(config.n_head))

    def kept_share(self, log_sum: Tensor) -> Tensor:
        return (log_sum - self.sink_logit[:, None]).sigmoid()

    def readings(self, inputs: Inputs) -> dict[str, Tensor]:
        return {"sink_logit": self.sink_logit}
