"""Is this idea better? Each arm of a sweep against the baseline, with error bars.

python eval/report.py out/laptop_modes
python eval/report.py out/laptop_sinks --compare=n_sink --baseline=0

Writes report.md, .json, .csv and .tex, and the plots as PNG and PDF, in the sweep's folder.
A verdict's folder is reported in the same way.
"""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from io import StringIO
from pathlib import Path

if not __package__:  # run by path: use this clone, not an installed copy
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from xsagpt.settings.arguments import convert, read_model_arguments
from xsagpt.study import rule, step_times
from xsagpt.study.grid import ARM_AXES, KINDS, label_of
from xsagpt.study.pairing import pair_up
from xsagpt.study.report import Report
from xsagpt.study.results import Run, read_runs
from xsagpt.system import cli
from xsagpt.system.console import SettingError, UserError, waiting
from xsagpt.system.files import check_writable
from xsagpt.system.overwriting import check_outputs
from xsagpt.verdict import folder as verdicts
from xsagpt.verdict.protocol import AXIS


@dataclass(kw_only=True)
class ReportOptions:
    compare: str | None = None  # the axis of the arms; None: attn_mode, idea or the first
    baseline: str | None = None  # one of those values; None: sa, or the first
    out: str | None = None  # where the files go; None: the sweep's folder
    json: str | None = None  # None: report.json there


def choose(runs: list[Run], s: ReportOptions) -> tuple[str, str]:
    """(the axis compared, the baseline's value on it)"""
    values = {axis: list(dict.fromkeys(r.labels[axis] for r in runs)) for axis in runs[0].labels}
    axes = [axis for axis in values if axis != "seed" and len(values[axis]) > 1]
    if not axes:
        raise UserError("these runs differ only in their seed, so there is nothing to compare")
    axis = s.compare or next(axis for axis in (*ARM_AXES, *axes) if axis in axes)
    if axis not in axes:
        raise UserError(f"compare={axis} is not one of the swept axes: {', '.join(axes)}")
    usual = "None" if axis == "idea" else "sa"
    baseline = s.baseline or (usual if usual in values[axis] else values[axis][0])
    if baseline not in values[axis] and axis in KINDS:  # 1e-3 for 0.001, true for True
        with suppress(SettingError):
            baseline = label_of(convert(axis, baseline, KINDS[axis]))
    if baseline not in values[axis]:
        raise UserError(f"baseline={baseline} is not one of {', '.join(values[axis])}")
    return axis, baseline


def read(root: Path, s: ReportOptions) -> Report:
    is_verdict = verdicts.is_one(root)
    runs = (
        verdicts.without_fresh_seeds(verdicts.runs_on_text(root)) if is_verdict else read_runs(root)
    )
    axis, baseline = choose(runs, s)
    if is_verdict and axis == AXIS:
        return Report(verdicts.judge(root, runs, baseline), axis)
    comparisons = pair_up(runs, axis, baseline)
    step_times.attach(root, comparisons)
    rule.decide(comparisons)
    return Report(comparisons, axis)


def main(argv: Sequence[str]) -> None:
    names, s = read_model_arguments(ReportOptions, argv or ["--help"], __doc__)
    if len(names) > 1:
        raise UserError("report takes one folder: the out_dir of a sweep")
    root, folder = Path(names[0]).expanduser(), Path(s.out or names[0]).expanduser()
    check_writable(folder / "report.md")
    check_outputs(names, s)
    with waiting("reading the runs"):
        report = read(root, s)
    # What it says is printed last: a closed pipe must cost no file.
    with waiting("writing the report"), redirect_stdout(StringIO()) as drawn:
        report.write(folder, root.resolve().name, s.json)
    files = f"{drawn.getvalue()}report: {folder / 'report.md'}"
    print(*filter(None, [files, report.notes(), report.paragraph()]), sep="\n\n")


if __name__ == "__main__":
    cli.run(main)
