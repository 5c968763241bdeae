"""As in modded-nanogpt: Muon's momentum starts low, since early gradients are soon out of date."""

from xsagpt.optim import Option, Schedule


class MomentumWarmup(Schedule):
    first_momentum: Option[float] = 0.85  # at the first step
    momentum_steps: Option[int] = 300  # until it has risen to muon_momentum

    def momentum(self, step: int) -> float:
        last = super().momentum(step)
        if step >= self.momentum_steps:
            return last
        return self.first_momentum + (last - self.first_momentum) * step / self.momentum_steps
