"""NorMuon (Li et al., arXiv 2510.05491): each row of Muon's update is divided by a running
average of its own size, and the whole is scaled back to the size that it had."""

from typing import Any

from torch import Tensor

from xsagpt.optim import Muon, Option


class NorMuon(Muon):
    row_beta: Option[float] = 0.95  # how much of the average outlasts a step

    def change_update(self, update: Tensor, state: dict[str, Any]) -> Tensor:
        update = super().change_update(update, state)
        square = update.square().mean(-1, keepdim=True)
        state["rows"] = self.row_beta * state.get("rows", 0) + (1 - self.row_beta) * square
        evened = update / (state["rows"].sqrt() + 1e-10)
        before, after = (t.norm(dim=(-2, -1), keepdim=True) for t in (update, evened))
        return evened * before / after.clamp_min(1e-10)
