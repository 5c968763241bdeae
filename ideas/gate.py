"""Qiu et al. (arXiv 2505.06708): the token scales each head's output by a sigmoid."""

from torch import Tensor, nn

from xsagpt.model import Attention, GPTConfig, Inputs


class GatedAttention(Attention):
    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__(config, layer)
        heads = config.n_head // self.maps_per_head
        self.output_gate = nn.Linear(config.n_embd, heads, bias=False)

    def change_output(self, y: Tensor, own: Tensor, inputs: Inputs) -> Tensor:
        return y * self.output_gate(inputs.x).sigmoid().mT[..., None]

    def readings(self, inputs: Inputs) -> dict[str, Tensor]:
        return {"output_gate": self.output_gate(inputs.x).sigmoid().mean((0, 1))}
