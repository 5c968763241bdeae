"""A sweep's workers stay alive. No cell may feel that."""

import json
import subprocess
import sys

import pytest

from tests.runs import flags

pytestmark = pytest.mark.slow

CRASHES = """
import os, sys
from xsagpt.model import Attention

class Crashes(Attention):
    def change_output(self, y, own, inputs):
        if sys.argv[0].endswith("worker.py"):
            print("in process", os.getpid())
            if "seed=2" in os.readlink("/proc/self/fd/1"):
                os._exit(0)
        return y - 0.5 * own
"""


def rows(folder):
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    return [row.get("loss") or row["val_loss"] for row in map(json.loads, lines)]


@pytest.mark.skipif(sys.platform != "linux", reason="the idea finds its log through /proc")
def test_a_cell_is_the_same_after_another_and_a_crash_costs_no_other(tmp_path):
    (tmp_path / "crashes.py").write_text(CRASHES)
    command = [sys.executable, "-m", "xsagpt", "sweep", "--jobs=1"]
    own = {"attn_mode": "crashes.py", "dropout": 0.1, "model_check": False}
    command += [flag for flag in flags(**own) if not flag.startswith(("--seed", "--out_dir"))]
    for folder, seeds, status in (("many", [1, 3, 2, 4], 1), ("alone", [3], 0)):
        grid = f"--grid={json.dumps({'seed': seeds})}"
        done = subprocess.run([*command, grid, f"--out_dir={folder}"], cwd=tmp_path)
        assert done.returncode == status

    cells = {seed: tmp_path / "many" / f"seed={seed}" for seed in (1, 3, 2, 4)}
    process = {
        seed: (cell / "log.txt").read_text().split("in process ")[1].split()[0]
        for seed, cell in cells.items()
    }
    assert process[1] == process[3] == process[2] != process[4]
    assert [seed for seed in cells if (cells[seed] / "finished.json").exists()] == [1, 3, 4]
    assert rows(cells[3]) == rows(tmp_path / "alone/seed=3") != rows(cells[1])
