"""The 1 - sqrt decay (Hägele et al., arXiv 2405.18392): the rate falls fast at first."""

import math

from xsagpt.optim import Schedule


class SquareRootDecay(Schedule):
    def remaining(self, progress: float) -> float:
        return 1 - math.sqrt(progress)
