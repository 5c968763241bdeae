"""A control for the verdict: standard attention, but for rounding."""

from torch import Tensor

from xsagpt.model import Attention, Inputs


class Placebo(Attention):
    def change_output(self, y: Tensor, own: Tensor, inputs: Inputs) -> Tensor:
        return y * 3 / 3
