"""Train every cell of a grid under out_dir. Run it again to continue, or to add seeds.

    python sweep.py config/cpu_small.py --grid='{"attn_mode": ["sa", "xsa"], "seed": [1, 2, 3]}'
    python sweep.py config/study/laptop_modes.py --dry_run=True

Takes the arguments of train.py. Then compare the arms with eval/report.py.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, get_type_hints

from xsagpt import cli, train
from xsagpt.arguments import build, merge, read_layers
from xsagpt.configurator import Settings
from xsagpt.console import UserError, table
from xsagpt.corpus.sources import locate
from xsagpt.study import launch
from xsagpt.study.grid import KINDS, Cell, expand, read_failure, register
from xsagpt.training import costs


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
        left += 0 if cell.over() else flops
        rows.append(
            [number, cell.folder.name, f"{size.total:,}", f"{tokens:,}", f"{flops:.2e}", status]
        )
    header = ["cell", "folder", "parameters", "tokens", "FLOPs", "status"]
    array = f"As a Slurm array: --array=0-{len(cells) - 1}"
    return f"{table(header, rows)}\n{left:.2e} FLOPs to go. {array}"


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
    for cell in cells:
        cell.check_unchanged()
    number = os.environ.get("SLURM_ARRAY_TASK_ID") if options.cell is None else options.cell
    if number is not None and int(number) >= len(cells):
        raise UserError(f"cell={number}, but the cells are 0 to {len(cells) - 1}")
    register(cells)
    cells = cells if number is None else [cells[int(number)]]

    if processes > 1:
        stopped = launch.one_by_one(cells, train.train)
    else:
        to_do = [cell for cell in cells if not cell.over()]
        stopped = launch.side_by_side(to_do, options.jobs) if to_do else 0
    others = [cell for cell in cells if cell.status() != "finished"]
    if first:
        print(f"{len(cells) - len(others)} of {len(cells)} cell(s) are finished.")
        for cell in others:
            if failure := read_failure(cell.folder):
                print(f"  {cell.folder.name}: {failure['message']}")
        report = f"Compare them with: python eval/report.py {cells[0].folder.parent}"
        print("The same command continues the sweep." if stopped else report)
    return 128 + stopped if stopped else int(bool(others))


if __name__ == "__main__":
    cli.run(main)
