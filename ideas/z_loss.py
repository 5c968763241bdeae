"""z-loss (PaLM, arXiv 2204.02311): training also keeps the softmax's normaliser near 1."""

from torch import Tensor

from xsagpt.model import GPT, Option


class ZLoss(GPT):
    z_weight: Option[float] = 1e-4  # of the square of the logits' log-sum-exp

    def summed_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        squares = logits.logsumexp(-1).square() * (targets >= 0)
        return super().summed_loss(logits, targets) + self.z_weight * squares.sum()
