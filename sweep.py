"""Train every cell of a grid under out_dir. Run it again to continue, or to add seeds.

    python sweep.py config/cpu_small.py --grid='{"attn_mode": ["sa", "xsa"], "seed": [1, 2, 3]}'
    python sweep.py config/study/laptop_modes.py --tune='{"learning_rate": [2e-3, 4e-3, 8e-3]}'
    python sweep.py config/study/laptop_modes.py --dry_run=True

Takes the arguments of train.py. Then compare the arms with eval/report.py.
"""

import os
import shlex
from collections.abc import Sequence

from xsagpt.settings.arguments import read_layers
from xsagpt.study import snapshot
from xsagpt.study.sweeps import Sweep, SweepSettings
from xsagpt.system import cli


def main(argv: Sequence[str]) -> int:
    sweep = Sweep(read_layers(SweepSettings, argv, __doc__))
    if sweep.settings.dry_run:
        if sweep.first:
            print(sweep.costs())
            print(f"As a Slurm array: --array=0-{len(sweep.cells) - 1}")
        return 0
    snapshot.share_with_job(sweep.root, ["xsagpt.sweep", *argv])
    number = sweep.options.cell
    if number is None and "SLURM_ARRAY_TASK_ID" in os.environ:
        number = int(os.environ["SLURM_ARRAY_TASK_ID"])
    status = sweep.run(number)
    if sweep.first and status < 128:
        print(f"Compare them with: python eval/report.py {shlex.quote(str(sweep.root))}")
    return status


if __name__ == "__main__":
    cli.run(main)
