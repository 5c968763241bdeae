"""Lin et al. (arXiv 2503.02130): each token lets the keys before it fade, by a learned gate."""

import torch.nn.functional as F
from torch import Tensor, nn

from xsagpt.model import Attention, GPTConfig, Inputs, Score, wide


class ForgettingAttention(Attention):
    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.forget_gate = nn.Linear(config.n_embd, config.n_head)

    def change_logits(self, inputs: Inputs) -> Score:
        log_kept = F.logsigmoid(wide(self.forget_gate(inputs.x)))
        at_query = inputs.running_sum("log_kept", log_kept)  # (B, S, H)
        at_key = at_query.clone()  # FlexAttention differentiates only one look-up in a tensor
        return lambda logit, b, h, i, j: logit + (at_query[b, i, h] - at_key[b, j, h])

    def readings(self, inputs: Inputs) -> dict[str, Tensor]:
        return {"forget_gate": self.forget_gate(inputs.x).sigmoid().mean((0, 1))}
