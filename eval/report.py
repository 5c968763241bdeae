"""Is this attention better? Each arm of a sweep against the baseline, with error bars.

python eval/report.py out/laptop_modes
python eval/report.py out/laptop_muon --compare=optimizer --baseline=adamw

Writes report.md, report.json and the plots in the sweep's folder.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any

if not __package__:  # run by path: use this clone, not an installed copy
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from xsagpt import cli
from xsagpt.arguments import convert, read_model_arguments
from xsagpt.console import SettingError, UserError, literal, table
from xsagpt.files import check_writable, save_json, write_atomic
from xsagpt.study import figures
from xsagpt.study.comparison import Comparison, compare, same_batches
from xsagpt.study.grid import KINDS, label_of
from xsagpt.study.results import Run, read_runs


@dataclass(kw_only=True)
class ReportOptions:
    compare: str | None = None  # the axis whose values are the arms; None: attn_mode, or the first
    baseline: str | None = None  # one of those values; None: sa, or the first
    out: str | None = None  # where the files go; None: the sweep's folder
    json: str | None = None  # None: report.json there


def choose(runs: list[Run], s: ReportOptions) -> tuple[str, str]:
    """(the axis compared, the baseline's value on it)"""
    values = {axis: list(dict.fromkeys(r.labels[axis] for r in runs)) for axis in runs[0].labels}
    axes = [axis for axis in values if axis != "seed" and len(values[axis]) > 1]
    if not axes:
        raise UserError("these runs differ only in their seed, so there is nothing to compare")
    axis = s.compare or ("attn_mode" if "attn_mode" in axes else axes[0])
    if axis not in axes:
        raise UserError(f"compare={axis} is not one of the swept axes: {', '.join(axes)}")
    baseline = s.baseline or ("sa" if "sa" in values[axis] else values[axis][0])
    if baseline not in values[axis] and axis in KINDS:  # 1e-3 for 0.001, true for True
        with suppress(SettingError):
            baseline = label_of(convert(axis, baseline, KINDS[axis]))
    if baseline not in values[axis]:
        raise UserError(f"baseline={baseline} is not one of {', '.join(values[axis])}")
    return axis, baseline


def interval(d: dict[str, Any], digits: int) -> str:
    width = "" if d["half_width"] is None else f" ± {d['half_width']:.{digits}f}"
    return f"{d['mean']:+.{digits}f}{width}"


def tables(
    comparisons: list[Comparison], summaries: list[dict[str, Any]], baseline: str
) -> list[list[list[Any]]]:
    """Each as its header, then its rows."""
    losses, costs, measured = [], [], []
    for c, r in zip(comparisons, summaries, strict=True):
        if not c.pairs:
            losses.append([c.name, 0, "", "", "", "", c.verdict])
            continue
        d, (ours, theirs), tokens = r["difference"], r["parameters"], r["tokens_to_baseline"]
        spreads = "" if d["p"] is None else f"{d['paired_sd']:.3f} / {d['unpaired_sd']:.3f}"
        means = [f"{r['baseline_loss']:.4f}", f"{r['loss']:.4f}"]
        losses.append([c.name, d["seeds"], *means, interval(d, 4), spreads, c.verdict])
        reach = ["not reached"] * 2
        if tokens:
            seconds = r["seconds_to_baseline"]
            reach[0] = f"{tokens / 1e6:,.2f}M ({tokens / r['baseline_tokens']:.0%})"
            reach[1] = f"{seconds / 60:,.1f} min ({seconds / r['baseline_seconds']:.0%})"
        size = f"{ours:,} ({ours / theirs - 1:+.1%})" if ours and theirs else ""
        costs.append([c.name, size, f"{r['time_ratio']:.3f}x", *reach])
        for name, m in r["measured"].items():
            measured.append([c.name, name, m["seeds"], f"{m['baseline']:.3f}", interval(m, 3)])
    difference = "difference, 95% interval"
    parts: list[tuple[list[str], Any]] = [
        (
            [
                "arm",
                "seeds",
                f"{baseline}'s loss",
                "loss",
                difference,
                "sd paired / unpaired",
                "verdict",
            ],
            losses,
        ),
        (
            ["arm", "parameters", "step time", f"tokens to {baseline}'s final loss", "time to it"],
            costs,
        ),
        (["arm", "measurement", "seeds", baseline, difference], measured),
    ]
    return [[header, *rows] for header, rows in parts if rows]


def main(argv: Sequence[str]) -> None:
    names, s = read_model_arguments(ReportOptions, argv or ["--help"], __doc__)
    if len(names) > 1:
        raise UserError("report takes one folder: the out_dir of a sweep")
    runs, folder = read_runs(Path(names[0]).expanduser()), Path(s.out or names[0]).expanduser()
    check_writable(folder / "report.md", s.json)
    axis, baseline = choose(runs, s)
    comparisons = compare(runs, axis, baseline)
    summaries = [c.summary() for c in comparisons]
    notes = [f"{c.name}: {note}" for c in comparisons for note in c.notes]
    pairs = [pair for c in comparisons for pair in c.pairs]
    paired = sum(same_batches(a, b) and a.hashes.keys() == b.hashes.keys() for a, b in pairs)
    method = (
        f"Final validation loss against {axis}={baseline}; lower is better. "
        f"An interval stands alone; the verdicts allow for {len(comparisons)} comparison(s) "
        "(Holm, 5%).\n"
        f"{paired} of {len(pairs)} pairs saw the same batch at every step."
    )

    def text(spell: Callable[[str], str]) -> str:
        parts = [spell(method)]
        for rows in tables(comparisons, summaries, baseline):
            header, *body = [[spell(str(cell)) for cell in row] for row in rows]
            parts.append(table(header, body))
        parts.append("\n".join(f"- {spell(note)}" for note in notes))
        return "\n\n".join(filter(None, parts))

    with redirect_stdout(StringIO()) as drawn:  # printed last: a closed pipe must cost no file
        images = "".join(
            f"\n![{name}]({name})\n" for name in figures.draw(comparisons, baseline, folder)
        )
    title = literal(Path(names[0]).resolve().name)
    write_atomic(folder / "report.md", f"# {title}\n\n{text(literal)}\n{images}".encode())
    result = {"format": 1, "compare": axis, "baseline": baseline, "comparisons": summaries}
    save_json(s.json or folder / "report.json", result)
    print(f"{text(str)}\n\n{drawn.getvalue()}report: {folder / 'report.md'}")


if __name__ == "__main__":
    cli.run(main)
