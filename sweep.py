"""Train every cell of a grid under out_dir. Run it again to continue, or to add seeds.

    python sweep.py config/cpu_small.py --grid='{"attn_mode": ["sa", "xsa"], "seed": [1, 2, 3]}'
    python sweep.py config/study/laptop_modes.py --dry_run=True

Takes the arguments of train.py. Then compare the arms with eval/report.py.
"""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, get_type_hints

from xsagpt import cli, train
from xsagpt.arguments import build, merge, read_layers
from xsagpt.configurator import Settings
from xsagpt.console import UserError, notice, table
from xsagpt.corpus.sources import locate
from xsagpt.runs.outcome import note_failure
from xsagpt.study import launch, snapshot
from xsagpt.study.cell import Cell, check_unchanged
from xsagpt.study.grid import KINDS, expand, register
from xsagpt.training import costs
from xsagpt.training.check import Unsound, check_model
from xsagpt.training.miniature import VOCABULARY


@dataclass(kw_only=True)
class Options:
    grid: dict[str, Any] = field(default_factory=dict)  # setting: values, or axis: {label: group}
    jobs: int | None = None  # cells at a time; None: one for each GPU, or each core
    cell: int | None = None  # train only this cell, from 0; None: $SLURM_ARRAY_TASK_ID, or all


@dataclass(kw_only=True)
class SweepSettings(Options, Settings):
    pass


def cost_table(cells: list[Cell]) -> str:
    rows, left = [], 0.0
    for number, cell in enumerate(cells):
        s, status = cell.settings, cell.status()
        size, tokens = costs.size_of(costs.skeleton(s)), s.step_tokens * s.max_iters
        flops = size.flops_per_token * tokens
        left += flops if status in ("new", "started", "stale") else 0
        rows.append(
            [number, cell.folder.name, f"{size.total:,}", f"{tokens:,}", f"{flops:.2e}", status]
        )
    header = ["cell", "folder", "parameters", "tokens", "FLOPs", "status"]
    array = f"As a Slurm array: --array=0-{len(cells) - 1}"
    return f"{table(header, rows)}\n{left:.2e} FLOPs to go. {array}"


def warn_of_unlike_tests(cells: list[Cell]) -> None:
    """The report decides this from the tokens scored, but by then the time is spent."""
    sizes = {(cell.settings.eval_tokens or 0, cell.settings.block_size) for cell in cells}
    if len(counts := sorted({max(1, tokens // length) * length for tokens, length in sizes})) > 1:
        notice(
            f"cells validate on {counts[0]:,} to {counts[-1]:,} tokens, and arms that differ in "
            "this get no verdict. Set eval_tokens to a multiple of every block_size."
        )


def make_way(cells: list[Cell]) -> None:
    """Stale cells are trained again, and their old results are kept."""
    for cell in cells:
        status, reason = cell.state()
        if status == "stale" and (place := cell.set_aside()):
            print(
                f"{cell.folder.name} is stale: {reason}. It is kept in {place.parent}", flush=True
            )
        elif status == "started" and "cut short" in reason:
            notice(f"{cell.folder.name}: {reason}")


def sound(cells: list[Cell]) -> list[Cell]:
    """Each cell checks its network too, but only when its turn comes, and into its own log."""
    refusals: dict[str, str] = {}  # by network; empty if it passed
    passed = []
    for cell in cells:
        config = cell.settings.model_config(VOCABULARY)
        network = repr(config) if cell.settings.model_check else None
        if network and network not in refusals:
            refusals[network] = ""
            try:
                for finding in check_model(config):
                    notice(f"{cell.folder.name}: {finding}")
            except Unsound as error:
                refusals[network] = str(error)
                notice(f"{cell.folder.name} and its other seeds are not trained: {error}")
        if network and refusals[network]:
            note_failure(cell.folder, refusals[network], diverged=False)
        else:
            passed.append(cell)
    return passed


def main(argv: Sequence[str]) -> int:
    layers = read_layers(SweepSettings, argv, __doc__)
    given = merge(layers, get_type_hints(SweepSettings))
    options = build(Options, {name: value for name, value in given.items() if name not in KINDS})
    *files, flags = [(at, {k: v for k, v in layer.items() if k in KINDS}) for at, layer in layers]
    cells = expand(options.grid, files, flags[1])
    s, first = cells[0].settings, os.environ.get("RANK", "0") == "0"
    processes = s.dry_run_devices if s.dry_run else None
    processes = processes or int(os.environ.get("WORLD_SIZE", 1))
    for cell in cells:
        cell.settings.accumulation(processes)
    if s.dry_run:
        print(cost_table(cells) if first else "", end="\n" * first)
        return 0
    for dataset in {cell.settings.dataset for cell in cells}:
        locate(dataset, quiet=True)
    root = cells[0].folder.parent
    snapshot.share_with_job(root, argv)
    check_unchanged(cells)
    warn_of_unlike_tests(cells)
    number = os.environ.get("SLURM_ARRAY_TASK_ID") if options.cell is None else options.cell
    if number is not None and int(number) >= len(cells):
        raise UserError(f"cell={number}, but the cells are 0 to {len(cells) - 1}")
    register(cells)
    cells = cells if number is None else [cells[int(number)]]

    if first:
        make_way(cells)
    if processes > 1:
        stopped = launch.one_by_one(cells, train.train)
    else:
        to_do = sound([cell for cell in cells if not cell.over()])
        stopped = launch.side_by_side(to_do, options.jobs) if to_do else 0
    states = [(cell, *cell.state()) for cell in cells]
    others = [state for state in states if state[1] != "finished"]
    if first:
        print(f"{len(cells) - len(others)} of {len(cells)} cell(s) are finished.")
        for cell, _, reason in others:
            if reason:
                print(f"  {cell.folder.name}: {reason}")
        report = f"Compare them with: python eval/report.py {shlex.quote(str(root))}"
        print("The same command continues the sweep." if stopped else report)
    return 128 + stopped if stopped else int(bool(others))


if __name__ == "__main__":
    cli.run(main)
