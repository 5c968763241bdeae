"""Times of a training step that were taken in turns, so that a busy machine slowed all alike."""

from pathlib import Path

from xsagpt.study.comparison import Comparison
from xsagpt.study.results import Run
from xsagpt.system.files import digest, read_json, write_json


def keep(root: Path, seconds: dict[Run, list[float]]) -> None:
    """By each run's id, so that the times are not used once it has been trained again."""
    by_run = {run.record["run_id"]: each for run, each in seconds.items()}
    path = root / "step_times" / f"{digest(sorted(by_run))[:12]}.json"
    write_json(path, {"format": 1, "by_run": by_run})


def attach(root: Path, comparisons: list[Comparison]) -> None:
    """Give each comparison the latest times at which a pair of its runs took turns."""
    for path in sorted(root.glob("step_times/*.json"), key=lambda path: path.stat().st_mtime):
        by_run = read_json(path).get("by_run", {})
        for c in comparisons:
            for pair in c.pairs:
                ours, theirs = (by_run.get(run.record["run_id"]) for run in pair)
                if ours and theirs:
                    c.step_times = ours, theirs
