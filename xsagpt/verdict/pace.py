"""How long a step of each arm takes on this machine, and so how long a verdict will."""

import os
from functools import partial

import torch

from xsagpt.benchmark import subjects
from xsagpt.benchmark.race import Setup, Work, race, timed
from xsagpt.configurator import Settings
from xsagpt.study import launch
from xsagpt.study.cell import Cell
from xsagpt.system import device as devices
from xsagpt.system.console import UserError
from xsagpt.training import costs, memory
from xsagpt.verdict import side_runs
from xsagpt.verdict.protocol import AXIS, Plan, largest_pair

LARGEST_ON_A_CPU = 1e11  # FLOPs in a step that is quick enough to time
# What a run costs beside its steps, on two cores of a 2.6 GHz Xeon.
RUN_SECONDS, COMPILE_SECONDS, START_SECONDS, TIMING_SECONDS = 5, 35, 12, 45
SCORING = 0.4  # the time to score a token, over the time to train on one
CROWDING = 1.1  # a step is timed alone, but trained with every core busy


def step_on(threads: int, s: Settings) -> Work:
    torch.set_num_threads(threads)
    return subjects.step(s)


def step_flops(s: Settings) -> float:
    """Of the weights' matmuls alone, which every idea has."""
    config = s.model_config()
    in_head = config.vocab_size * config.n_embd
    return 6 * (costs.size_of(costs.skeleton(s)).non_embedding + in_head) * s.step_tokens


def can_be_timed(pair: list[Cell]) -> bool:
    """Both at once, on one device, and soon."""
    try:
        device = devices.choose_device(pair[0].settings.device)
    except UserError:  # a dry run for another machine
        return False
    both = [cell.settings for cell in pair]
    needs = [
        memory.estimate(s, device.type, devices.choose_dtype(s.dtype, device), 1) for s in both
    ]
    fits = sum(sum(each.values()) for each in needs) < 0.8 * devices.capacity(device)
    quick = device.type == "cuda" or max(map(step_flops, both)) <= LARGEST_ON_A_CPU
    return fits and quick and int(os.environ.get("WORLD_SIZE", 1)) == 1


def slots(plan: Plan) -> list[dict[str, str]]:
    return launch.slots(plan.cells, plan.request.options.jobs)


def time_steps(plan: Plan, pair: list[Cell], rounds: int) -> list[list[float]]:
    """The seconds of each. They take turns, so a busy machine slows both alike."""
    threads = int(slots(plan)[0]["OMP_NUM_THREADS"])
    setups: dict[str, Setup] = {
        cell.labels[AXIS]: partial(step_on, threads, cell.settings) for cell in pair
    }
    results = race(setups, rounds, pair[0].settings.device, resident=True)
    return [results[cell.labels[AXIS]].seconds for cell in pair]


def seconds_per_flop(plan: Plan) -> dict[str, float]:
    """By arm. A step that is too large to time is taken to reach half of the matmul rate."""
    pair = largest_pair(plan.texts[0].cells)
    if can_be_timed(pair):
        seconds = [sorted(each)[1] for each in time_steps(plan, pair, rounds=3)]
        paces = [each / step_flops(c.settings) for c, each in zip(pair, seconds, strict=True)]
    else:
        s = pair[0].settings
        device = subjects.alone(s).device
        rate = 2 * subjects.matmul_size(s) ** 3 / timed(subjects.matmul(s), device)
        paces = [(len(slots(plan)) if device.type == "cpu" else 1) / (0.5 * rate)] * 2
    return {cell.labels[AXIS]: each for cell, each in zip(pair, paces, strict=True)}


def yardsticks(plan: Plan, pair: list[Cell]) -> list[Cell]:
    if plan.request.commit or plan.request.confirming or not plan.request.options.side_runs:
        return []
    return side_runs.yardsticks(pair, plan.root, can_be_timed(pair))


def expected_cells(plan: Plan) -> list[Cell]:
    """All but further tries at a skill, and extensions of tuning's range."""
    cells = plan.cells
    for sweep in plan.texts:
        cells += sweep.tuning.first_trials(sweep.cells) if sweep.tuning else []
        pair = largest_pair(sweep.cells)
        cells += yardsticks(plan, pair)
    pair = largest_pair(plan.texts[0].cells)
    skills = side_runs.skills_for([cell.settings.block_size for cell in pair])
    for skill in skills if plan.request.skills else ():
        cells += [side_runs.attempt(skill, 0, cell, pair[0], plan.root) for cell in pair]
    return list({cell.folder: cell for cell in cells}.values())


def hours(plan: Plan, cells: list[Cell], paces: dict[str, float]) -> float:
    """To train these cells of the plan."""
    if not cells:
        return 0.0
    flops: dict[str, float] = {}  # by network
    seconds = []
    for cell in cells:
        s = cell.settings
        if (network := repr((s.model_config(), s.step_tokens))) not in flops:
            flops[network] = step_flops(s)
        scored = (s.eval_tokens or 0) * (s.max_iters / s.eval_interval + 1)
        scored += (s.final_eval_tokens or 0) * (1 + s.split_repeats)
        steps = s.max_iters + SCORING * scored / s.step_tokens
        seconds.append(RUN_SECONDS + CROWDING * steps * flops[network] * paces[cell.labels[AXIS]])
    start = START_SECONDS + COMPILE_SECONDS * cells[0].settings.compile
    training = max(max(seconds), sum(seconds) / len(slots(plan)))
    timing = TIMING_SECONDS * plan.request.options.side_runs
    return (training + start * len(flops) + timing) / 3600
