"""Value embeddings, as in modded-nanogpt and nanochat: every other layer, the last among them, has
a table of its own, whose vector for the token is added to the values with a learned share."""

import torch
from torch import Tensor, nn

from xsagpt.model import Attention, GPTConfig, Inputs


class ValueEmbeddings(Attention):
    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.value_table = nn.Embedding(config.vocab_size, config.kv_heads * config.head_size)
        self.table_share = nn.Parameter(torch.full((config.kv_heads,), 0.5))

    @staticmethod
    def default_layers(n_layer: int) -> range:
        return range((n_layer - 1) % 2, n_layer, 2)

    def change_qkv(self, q: Tensor, k: Tensor, v: Tensor, inputs: Inputs) -> tuple[Tensor, ...]:
        vectors = self.value_table(inputs.tokens).view(v.shape)
        return q, k, v + self.table_share[:, None] * vectors
