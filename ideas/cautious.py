"""Cautious weight decay (Chen et al., arXiv 2510.12402): a number decays only where the update
moves it towards 0 as well."""

from torch import Tensor

from xsagpt.optim import Muon


class Cautious(Muon):
    def decay(self, weight: Tensor, update: Tensor, rate: float) -> None:
        weight.sub_(rate * weight * (update * weight >= 0))
