"""Settings that tell two arms apart in name only. checks/effects.py tries the network's."""

from collections import defaultdict
from collections.abc import Iterator
from copy import copy
from typing import Any

from xsagpt.configurator import Settings, with_role
from xsagpt.study.cell import Cell
from xsagpt.training.optim import learning_rate

SCHEDULE = ("decay_lr", "warmup_iters", "schedule", "decay_fraction", "lr_decay_iters", "min_lr")
FREE = with_role("free")


def outcome_of(name: str, s: Settings) -> Any:
    """What training makes of this setting, given the others."""
    if name in SCHEDULE:
        steps = [*range(0, s.max_iters, 1 + s.max_iters // 1000), s.max_iters - 1]
        return [learning_rate(step, s) for step in steps]
    outcomes = {
        "muon_momentum": s.optimizer == "muon" and s.muon_momentum,
        "lr_width": s.lr_width or s.n_embd,
        "n_kv_head": s.kv_heads,
        "mlp_width": s.mlp_width or 4 * s.n_embd,
    }
    return None if name in FREE else outcomes.get(name, getattr(s, name))


def is_idle(name: str, s: Settings, other_value: Any) -> bool:
    other = copy(s)
    setattr(other, name, other_value)
    return outcome_of(name, s) == outcome_of(name, other)


def differences_in_name(arm: Cell, first: Cell) -> Iterator[str]:
    """Only of settings that were given, and not of those that follow from them."""
    for name in sorted((arm.given.keys() | first.given.keys()) & vars(arm.settings).keys()):
        ours, theirs = getattr(arm.settings, name), getattr(first.settings, name)
        if name == "out_dir" or ours == theirs or arm.given.get(name) == first.given.get(name):
            continue
        holder, other = (arm, theirs) if name in arm.given else (first, ours)
        if is_idle(name, holder.settings, other):
            yield f"{name}={ours} in place of {name}={theirs}"


def notices(cells: list[Cell]) -> list[str]:
    """Along each axis of the grid, every value is held against the first."""
    found = []
    for axis in cells[0].labels:
        lines = defaultdict(list)  # the cells that differ on this axis alone
        for cell in cells:
            lines[str(cell.labels | {axis: None})].append(cell)
        for first, *arms in lines.values():
            for arm in arms:
                found += [
                    f"{axis}={arm.labels[axis]} has {difference}, which has no effect on its losses"
                    for difference in differences_in_name(arm, first)
                ]
    return list(dict.fromkeys(found))
