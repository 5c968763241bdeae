"""--hours: the seeds, the length and the size that fit. They are chosen before any result."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from xsagpt.system.console import SettingError
from xsagpt.system.files import digest, read_json, write_json
from xsagpt.verdict import pace, protocol
from xsagpt.verdict.options import Request
from xsagpt.verdict.protocol import Plan

WIDTHS = (64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)
LENGTHS = (1 / 8, 1 / 4, 1 / 2, 1, 2)  # times the steps that the size has anyway
SHAPE = {"n_embd", "n_layer", "n_head", "head_dim", "n_kv_head", "mlp_width", "tokens_per_step"}
SHAPE |= {"batch_size", "gradient_accumulation_steps", "max_iters"}
FEWEST_SEEDS, USUAL_SEEDS, MOST_SEEDS = 4, 8, 32
Sizes = dict[str, Any]


def levels(request: Request) -> list[Sizes]:
    """From the cheapest up. What the user has set stays, and no text is read too often."""
    o, s = request.options, protocol.plans(request)[0].cells[0].settings
    if "max_iters" in request.flags or o.ladder or o.widths:
        return [{}]
    found: list[Sizes] = []
    for factor in LENGTHS:
        steps = max(1, round(factor * s.max_iters))
        shorter = {"warmup_iters": min(s.warmup_iters or 0, steps // 10)} if factor < 1 else {}
        found.append({} if factor == 1 else {"max_iters": steps} | shorter)
    if not (request.files or SHAPE & request.flags.keys()):
        found += [protocol.rung(width, s.block_size) for width in WIDTHS]

    def has_text(sizes: Sizes) -> bool:
        tokens = sizes.get("max_iters", 0) * sizes.get("tokens_per_step", s.step_tokens)
        texts = [s.dataset] + [o.second_dataset] * (o.second_dataset not in (None, "off"))
        # With room to spare, since a file's size only estimates its tokens.
        return not any(protocol.is_too_short(str(text), 2 * tokens) for text in texts)

    usual = found.index({}) + 1
    return found[:usual] + list(filter(has_text, found[usual:]))


def with_seeds(request: Request, sizes: Sizes, seeds: int) -> list[Plan]:
    return protocol.plans(request._replace(options=replace(request.options, seeds=seeds)), sizes)


def choose(request: Request, budget: float) -> tuple[Sizes, int, dict[str, float]]:
    """The largest level that leaves time for enough seeds, and then as many seeds as fit. It goes
    by all the runs, trained or not, so that the next idea can come to the same plan."""
    every, o = levels(request), request.options
    usual = every.index({})

    def hours(level: int, seeds: int) -> float:
        plans = with_seeds(request, every[level], seeds)
        return sum(pace.hours(plan, pace.expected_cells(plan), paces) for plan in plans)

    def needed(level: int) -> int:
        """The usual length matters more than the usual seeds, and they more than a larger size."""
        return o.seeds or (USUAL_SEEDS if level > usual else FEWEST_SEEDS)

    # Larger sizes use a machine better, so each is timed before the next is ruled out.
    level, timed = 0, usual
    paces = pace.seconds_per_flop(protocol.plans(request)[-1])
    while True:
        while level + 1 < len(every) and hours(level + 1, needed(level + 1)) <= budget:
            level += 1
        if "n_embd" not in every[level] or level == timed:
            break
        paces, timed = pace.seconds_per_flop(protocol.plans(request, every[level])[-1]), level
    while level and hours(level, needed(level)) > budget:
        level -= 1
    if (least := hours(level, seeds := needed(level))) > budget:
        raise SettingError(f"hours={budget:g} is too little: the smallest plan takes {least:.2g}")
    while not o.seeds and seeds < MOST_SEEDS and hours(level, seeds + 2) <= budget:
        seeds += 2
    return every[level], seeds, paces


def fitted(request: Request, budget: float) -> tuple[list[Plan], dict[str, float]]:
    """The plans, and the paces behind them. The choice is kept, so the same command continues."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise SettingError("--hours plans for one run on each GPU. Start it without torchrun.")
    o, usual = request.options, protocol.plans(request)[0]
    asked = [usual.name, request.mode, o.against, budget, o.seeds, o.recipe, o.side_runs]
    path = Path(o.out_dir, "hours", f"{digest(asked)[:12]}.json")
    if not (kept := read_json(path)):
        print(f"Timing a step, to plan for {budget:g} hour(s).", flush=True)
        sizes, seeds, paces = choose(request, budget / (2 if request.commit else 1))  # for each arm
        kept = {"format": 1, "sizes": sizes, "seeds": seeds, "paces": paces}
        if not usual.cells[0].settings.dry_run:
            write_json(path, kept)
    return with_seeds(request, kept["sizes"], kept["seeds"]), kept["paces"]
