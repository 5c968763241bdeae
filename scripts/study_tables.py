"""The tables of the language-model studies, each from its report.json, for draw_results.py."""

from dataclasses import asdict
from statistics import quantiles
from typing import Any

from xsagpt.console import table
from xsagpt.study import stats
from xsagpt.study.laws import Bounded
from xsagpt.study.scaling import RESOURCES
from xsagpt.study.sentences import count, speed_up, with_bounds
from xsagpt.study.tables import interval

Report = dict[str, Any]  # a report.json, with what draw_results.py adds: step_seconds and stacks
Comparison = dict[str, Any]  # one of its comparisons
RECIPES = {"leaderboard": "the modern recipe", "leaderboard_paper": "the XSA paper's recipe"}


def ranked(report: Report) -> list[Comparison]:
    return sorted(report["comparisons"], key=lambda c: c["overall"]["mean"])


def short_verdict(c: Comparison) -> str:
    return c["verdict"].partition(":")[0]


def step_time(report: Report, c: Comparison) -> str:
    """The median ratio within a round, and the quartiles."""
    ours, theirs = (
        report["step_seconds"][f"{report['compare']}={arm}"]
        for arm in (c["arm"], report["baseline"])
    )
    low, median, high = quantiles([a / b for a, b in zip(ours, theirs, strict=True)])
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def with_notes(
    header: list[str], rows: list[list[str]], arms: list[Comparison], skip: tuple[str, ...] = ()
) -> str:
    """The table, and under it the report's notes, but for those that start as one in `skip`."""
    notes = [
        f"- {', '.join([c['arm'], *c['condition'].values()])}: {note}"
        for c in arms
        for note in c["notes"]
        if not note.startswith(skip)
    ]
    return "\n\n".join(filter(None, [table(header, rows), "\n".join(notes)]))


def leaderboard(report: Report) -> str:
    base, first = report["baseline"], report["comparisons"][0]
    rate = first["tuned"]["baseline"]["learning_rate"]
    rows = [[base, f"{rate:g}", f"{first['baseline_loss']:.3f}", "", "", ""]]
    for c in ranked(report):
        ours, theirs = c["parameters"]
        rate = c["tuned"]["arm"]["learning_rate"]
        found = [f"{c['loss']:.3f}", interval(c["overall"], 3), c["verdict"]]
        rows.append([c["arm"], f"{rate:g}", *found, f"{ours / theirs - 1:+.1%}"])
    header = ["arm", "best rate", "loss", f"minus {base}'s", "verdict", "parameters"]
    return with_notes(header, rows, ranked(report))


def headline(reports: dict[str, Report]) -> str:
    """XSA on each recipe, for the README."""
    rows = []
    for name, report in reports.items():
        (c,) = (c for c in report["comparisons"] if c["arm"] == "xsa")
        found = [f"{c['baseline_loss']:.3f}", interval(c["overall"], 3), short_verdict(c)]
        rows.append([RECIPES[name], *found])
    return table(["with both arms tuned, on", "sa's loss", "xsa minus sa", "verdict"], rows)


def stacks(report: Report) -> str:
    """Each stack against the same without XSA. The verdicts allow for these rows alone."""
    rows, arms = [], report["stacks"]
    for c, p in zip(arms, stats.holm([c["overall"]["p"] for c in arms]), strict=True):
        verdict = short_verdict(c) if p < stats.ALPHA else "can't tell"
        rows.append([f"{c['arm']} minus {c['baseline']}", interval(c["overall"], 3), verdict])
    return with_notes(["arms", "difference in loss", "verdict"], rows, arms)


def ablation(report: Report) -> str:
    first, arms = report["comparisons"][0], ranked(report)[::-1]  # the worst first
    loss, parameters = f"{first['baseline_loss']:.3f}", f"{first['parameters'][1]:,}"
    rows = [[report["baseline"], loss, "", "", parameters]]
    for c in arms:
        ours, theirs = c["parameters"]
        found = [f"{c['loss']:.3f}", interval(c["overall"], 3), short_verdict(c)]
        rows.append([c["arm"], *found, f"{ours - theirs:+,}"])
    header = ["change", "loss", f"minus {report['baseline']}'s", "verdict", "parameters"]
    if "step_seconds" in report:
        header.append("time of a step")
        times = ["1", *(step_time(report, c) for c in arms)]
        rows = [[*row, time] for row, time in zip(rows, times, strict=True)]
    return with_notes(header, rows, arms, skip=("differs from the baseline in",))  # as is meant


def widths(report: Report) -> str:
    """The report compares the rates, at each width. The best of a column is in bold."""
    losses: dict[str, dict[str, float]] = {}  # width -> rate -> loss
    for c in report["comparisons"]:
        column = losses.setdefault(c["condition"]["width"], {})
        column |= {report["baseline"]: c["baseline_loss"], c["arm"]: c["loss"]}

    def cell(width: str, rate: str) -> str:
        loss = losses[width][rate]
        return f"**{loss:.3f}**" if loss == min(losses[width].values()) else f"{loss:.3f}"

    columns = sorted(losses, key=int)
    rates = sorted(losses[columns[0]], key=float)
    rows = [[rate, *(cell(width, rate) for width in columns)] for rate in rates]
    return table(["`learning_rate`", *(f"width {width}" for width in columns)], rows)


def axis_of(report: Report) -> str:
    """The one thing that a study varies, besides the arm and the seed."""
    (axis,) = report["comparisons"][0]["condition"]
    return str(axis)


def margins(report: Report, shown_elsewhere: str = "") -> str:
    """One arm against the baseline, under each condition in the order of the grid."""
    axis = axis_of(report)
    shown = [c for c in report["comparisons"] if c["condition"][axis] != shown_elsewhere]
    rows = [
        [
            c["condition"][axis],
            f"{c['baseline_loss']:.3f}",
            f"{c['loss']:.3f}",
            interval(c["overall"], 3),
            f"{c['difference']['paired_sd']:.3f}",
            short_verdict(c),
        ]
        for c in shown
    ]
    arm, base = shown[0]["arm"], report["baseline"]
    header = [axis, base, arm, f"{arm} minus {base}", "paired sd", "verdict"]
    return with_notes(header, rows, shown)


def margins_and_change(report: Report, shown_elsewhere: str) -> str:
    """Under the table, how far the difference moves from the first condition to the last."""
    first, *_, last = report["comparisons"]
    axis, seeds = axis_of(report), list(first["by_seed"])

    def gaps(c: Comparison) -> list[float]:
        return [c["by_seed"][seed][0] - c["by_seed"][seed][1] for seed in seeds]

    change = interval(asdict(stats.difference(gaps(last), gaps(first))), 3)
    return (
        f"{margins(report, shown_elsewhere)}\n\n"
        f"From `{axis}` {first['condition'][axis]} to {last['condition'][axis]}, the difference "
        f"changes by {change} (an interval over the seeds alone)."
    )


def along(report: Report, series: dict[str, Any]) -> list[Comparison]:
    """The comparisons behind one entry of `scaling`, smallest first."""
    of_arm = [c for c in report["comparisons"] if c["arm"] == series["arm"]]
    by_size = {c["condition"][series["axis"]]: c for c in of_arm}
    return [by_size[size["label"]] for size in series["sizes"]]


def ladder(report: Report) -> str:
    """A row for each size, and a column for each arm."""
    base, first = report["baseline"], report["scaling"][0]
    lines = [along(report, series) for series in report["scaling"]]
    rows = []
    for size, *arms in zip(first["sizes"], *lines, strict=True):
        used = [count(size["parameters"]), count(size["tokens"])]
        found = [f"{interval(c['overall'], 3)}, {short_verdict(c)}" for c in arms]
        rows.append([size["label"], *used, f"{arms[0]['baseline_loss']:.3f}", *found])
    header = [first["axis"], "non-embedding parameters", "tokens", f"{base}'s loss"]
    header += [f"{series['arm']} minus {base}" for series in report["scaling"]]
    return with_notes(header, rows, report["comparisons"])


def ladder_laws(report: Report) -> str:
    """A column for each arm: what the fits say that it is worth."""

    def column(series: dict[str, Any]) -> list[str]:
        shown = dict.fromkeys(RESOURCES, "not given")
        for name, share in series["shares"].items():
            if name in ("parameters", "tokens"):
                shown[name] = with_bounds(Bounded(**share), ".0%")
            else:
                shown[name] = with_bounds(speed_up(Bounded(**share)), ".2f")
        return [interval(series["trend"], 3), *shown.values()]

    base = report["baseline"]
    names = [
        "change in the difference, for each doubling of the parameters",
        f"share of {base}'s parameters, for the same loss",
        f"share of {base}'s tokens, for the same loss",
        "speed-up in FLOPs",
        "speed-up by the clock",
    ]
    rows = [list(row) for row in zip(names, *map(column, report["scaling"]), strict=True)]
    header = ["", *(series["arm"] for series in report["scaling"])]
    reasons = [series["sentence"] for series in report["scaling"] if not series["shares"]]
    return "\n\n".join([table(header, rows), *reasons])
