"""A small mixture of experts, as in Mixtral (arXiv 2401.04088), with the balancing loss of the
Switch Transformer (arXiv 2101.03961). A token uses as many hidden channels as in the plain MLP.

Every expert runs on every token, and those that were not chosen get a weight of 0. So the shapes
are fixed and it compiles, but it costs experts / chosen times the plain MLP's FLOPs.
"""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xsagpt.model import MLP, GPTConfig, Inputs, Option, wide


class Experts(MLP):
    experts: Option[int] = 4  # in each layer
    chosen: Option[int] = 2  # by each token
    balance: Option[float] = 0.01  # the weight of the loss that keeps all the experts in use
    optimizers: ClassVar = {"router": "adamw"}

    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__(config, layer)
        if not 0 < self.chosen <= self.experts:
            raise ValueError(f"chosen={self.chosen} must lie in 1..experts={self.experts}")
        if config.mlp != "gelu" or config.bias:
            raise ValueError("moe's experts have GELU and no biases: mlp=gelu, bias=False")
        C, hidden = config.n_embd, self.c_fc.out_features // self.chosen
        del self.c_fc, self.c_proj
        self.router = nn.Linear(C, self.experts, bias=False)
        self.c_fc: Any = nn.Parameter(torch.empty(self.experts, hidden, C))  # stacks of matrices
        self.c_proj: Any = nn.Parameter(torch.empty(self.experts, C, hidden))

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        scores = wide(self.router(x)).softmax(-1)  # (B, T, experts)
        picked = torch.zeros_like(scores).scatter(-1, scores.topk(self.chosen).indices, 1.0)
        load = picked.mean((0, 1)) / self.chosen  # each expert's share of the choices
        imbalance = self.experts * (load * scores.mean((0, 1))).sum()  # 1 if even
        inputs.add_loss(self.balance * imbalance / self.config.n_layer)
        weights = F.normalize(scores * picked, p=1, dim=-1)
        hidden = F.gelu(torch.einsum("btc,ehc->bteh", x, self.c_fc))
        return torch.einsum("bteh,ech->btc", hidden * weights[..., None], self.c_proj)
