"""A mixer is the part of a block in which tokens see one another. Attention is one.

Shapes as in model.py.
"""

from typing import ClassVar

from torch import Tensor

from .inputs import Inputs
from .part import Layer


class Mixer(Layer):
    """An idea that is not softmax attention overrides `mix_tokens`."""

    part_kind = "attention"
    honoured_masks: ClassVar[tuple[str, ...]] = ()  # of window and document_mask
    hooks: ClassVar[tuple[str, ...]] = ()  # those of Attention's that it calls

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        inputs = inputs.for_layer(inputs.cache, inputs.backend)  # a copy, to note x, q and k in
        inputs.x = x
        return self.mix_tokens(inputs)

    def mix_tokens(self, inputs: Inputs) -> Tensor:
        """What is added to the residual stream (B, T, C). No position may see a later one."""
        raise NotImplementedError

    def with_first_values(self, v: Tensor, inputs: Inputs) -> Tensor:
        """value_residual, for a mixer that has a `first_value_share` in all but the first layer."""
        if not self.config.value_residual:
            return v
        first = inputs.shared.setdefault("first_value", v)
        share = getattr(self, "first_value_share", None)
        return v if share is None else v + share * (first - v)

    def readings(self, inputs: Inputs) -> dict[str, Tensor]:
        """Learned quantities for eval/similarity.py to show: one number, or one a head, each."""
        return {}
