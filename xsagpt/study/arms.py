"""A measurement of a whole sweep: its finished runs, and each arm's mean over the seeds."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from xsagpt.runs.checkpoint import list_checkpoints
from xsagpt.study import stats
from xsagpt.study.results import read_runs
from xsagpt.study.tuning import spelled
from xsagpt.system.console import UserError, notice

Arms = dict[str, list[str]]  # each arm's runs, by their folders' names


def open_sweep(names: list[str]) -> tuple[list[str], Arms]:
    """The models to measure. There are no arms unless `names` is the folder of a sweep."""
    sweeps = [name for name in names if (Path(name).expanduser() / "sweep.json").is_file()]
    if not sweeps:
        return names, {}
    if len(names) > 1:
        raise UserError(f"{sweeps[0]} is a sweep, which is measured on its own")
    folders, arms = [], defaultdict(list)
    for run in read_runs(Path(sweeps[0]).expanduser()):
        if reason := run.trouble or (
            "" if list_checkpoints(run.folder) else "it has no checkpoint"
        ):
            notice(f"{run.folder.name} is left out: {reason}")
            continue
        folders.append(str(run.folder))
        labels = {axis: label for axis, label in run.labels.items() if axis != "seed"}
        arms[spelled(labels) or "all seeds"].append(run.folder.name)
    if not folders:
        raise UserError(f"{sweeps[0]} holds no finished run with a checkpoint")
    return folders, dict(arms)


def mean_of(values: Sequence[float]) -> stats.Difference:
    """With its 95% t interval."""
    return stats.difference(values, [0.0] * len(values))


def with_interval(values: Sequence[float], digits: int) -> str:
    return f"{mean_of(values):.{digits}f}"


def footnote(arms: Arms) -> str:
    seeds = sorted({len(runs) for runs in arms.values()})
    return (
        f"± is a 95% interval over {' or '.join(map(str, seeds))} seed(s). eval/report.py writes "
        "the paired differences, which are usually sharper, in report.md."
    )
