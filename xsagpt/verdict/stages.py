"""Seeds go where they decide: a recipe gets more for as long as its answer is close."""

from collections.abc import Callable
from functools import partial
from typing import Any

from xsagpt.study import rule
from xsagpt.study.comparison import Comparison
from xsagpt.verdict import judging, protocol
from xsagpt.verdict.edit import Edit
from xsagpt.verdict.options import STAGES, TESTS, Request
from xsagpt.verdict.protocol import Plan

Lines = dict[str, list[Comparison]]  # by recipe: a comparison at each size, the largest last


def next_change(request: Request, c: Comparison) -> dict[str, Any]:
    """To the request, if this comparison is not the last word."""
    if c.skills is not None and not request.skills:
        return {"skills": True}
    may_go_on = not request.options.seeds and request.seeds < STAGES[-1]
    if may_go_on and rule.is_close(c, STAGES[-1], TESTS):
        print(f"{request.recipe}: it is close after {request.seeds} seeds.", flush=True)
        return {"stage": request.stage + 1}
    return {}


def look(
    plans: list[Plan], compared: Callable[[Plan], list[Comparison]], lines: Lines
) -> list[dict[str, Any]]:
    """Puts each plan's comparisons in `lines`, and returns what each needs next."""
    for plan in plans:
        lines[plan.request.recipe] = compared(plan)
        for remark in plan.remarks:
            lines[plan.request.recipe][-1].note(remark)
    return [next_change(plan.request, lines[plan.request.recipe][-1]) for plan in plans]


def going_on(plans: list[Plan], changes: list[dict[str, Any]]) -> list[Plan]:
    both = zip(plans, changes, strict=True)
    return [protocol.changed(plan, **change) for plan, change in both if change]


def compare(plans: list[Plan], edit: Edit | None) -> Lines:
    """Trains what is missing. Under torchrun, only the first process gets the comparisons."""
    lines = Lines()
    if edit:  # each of its arms takes its own turn
        while plans:
            plans = going_on(plans, look(plans, edit.compared, lines))
        return lines
    with judging.turn(plans[0]) as job:
        plans = list(map(protocol.changed, plans))  # another verdict may have trained some since
        while plans:
            judging.train(plans, job)
            changes = job.world.on_first(partial(look, plans, judging.compared, lines))
            plans = going_on(plans, changes)
    return lines
