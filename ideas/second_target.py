"""Multi-token prediction (Gloeckle et al., arXiv 2404.19737), with one matrix for the second head:
in training, each position also predicts the token two ahead, through the same unembedding."""

from torch import Tensor, nn

from xsagpt.model import GPT, GPTConfig, Option


class SecondTarget(GPT):
    second_weight: Option[float] = 0.3  # of the loss on the token two ahead

    def __init__(self, config: GPTConfig) -> None:
        super().__init__(config)
        self.two_ahead = nn.Linear(config.n_embd, config.n_embd, bias=False)

    def training_loss(self, hidden: Tensor, targets: Tensor) -> Tensor:
        second = super().training_loss(self.two_ahead(hidden[:, :-1]), targets[:, 1:])
        return super().training_loss(hidden, targets) + self.second_weight * second
