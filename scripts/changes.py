"""Two changes with known answers that no setting or shipped idea makes."""

import torch.nn.functional as F
from torch import Tensor

from xsagpt.model import MLP, Inputs
from xsagpt.optim import Schedule


class ConstantRate(Schedule):
    """The warm-up stays, unlike with decay_lr=False."""

    def remaining(self, progress: float) -> float:
        return 1.0


class GeGLU(MLP):
    """Needs mlp=swiglu, for the gate's weights."""

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        return self.c_proj(F.gelu(self.c_gate(x)) * self.c_fc(x))
