"""Diff V2: a second query per head reads the same keys and values, and is gated out."""

from torch import Tensor, nn

from xsagpt.model import Attention, GPTConfig, Inputs, rotate, wide


class DifferentialAttention2(Attention):
    # The second query is turned by RoPE here, so a stack can put nothing in RoPE's place.
    hooks = tuple(hook for hook in Attention.hooks if hook != "encode_positions")

    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.second_query = nn.Linear(config.n_embd, self.width, bias=config.bias)
        self.second_gate = nn.Linear(config.n_embd, config.n_head, bias=False)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, inputs: Inputs) -> Tensor:
        second = self.second_query(inputs.x).view_as(inputs.q)
        if self.config.qk_norm:
            second = self.q_norm(wide(second))
        second = rotate(second, inputs.rope).to(q.dtype).transpose(1, 2)
        lam = wide(self.second_gate(inputs.x)).sigmoid().mT[..., None]  # (B, H, T, 1)
        return self.softmax(q, k, v) - lam * self.softmax(second, k, v)

    def readings(self, inputs: Inputs) -> dict[str, Tensor]:
        return {"lambda": self.second_gate(inputs.x).sigmoid().mean((0, 1))}
