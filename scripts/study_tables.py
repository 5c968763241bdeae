"""The tables of the language-model studies, each from its report.json, for draw_results.py."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from statistics import quantiles
from typing import Any

from xsagpt.console import table
from xsagpt.study import stats
from xsagpt.study.laws import Bounded
from xsagpt.study.scaling import RESOURCES
from xsagpt.study.sentences import count, speed_up, with_bounds
from xsagpt.study.tables import DIFFERENCE, against, interval, loss_cells

Report = dict[str, Any]  # a report.json, with what draw_results.py adds: step_seconds and stacks
Comparison = dict[str, Any]  # one of its comparisons
Columns = dict[str, Callable[[Comparison], str]]  # by heading, what gives a comparison's cell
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


def loss_table(heading: str, rows: dict[str, Comparison], more: Columns | None = None) -> str:
    """A labelled row for each comparison, and under the table their notes. A baseline's loss that
    all rows share is given once."""
    more = more or {}
    header = [heading, "baseline's loss", "loss", DIFFERENCE, "verdict", *more]
    body = [
        [label, *loss_cells(c, 3), short_verdict(c), *(cell(c) for cell in more.values())]
        for label, c in rows.items()
    ]
    under = [f"- {label}: {note}" for label, c in rows.items() for note in c["notes"]]
    if len(rows) > 1 and len({c["baseline_loss"] for c in rows.values()}) == 1:
        under.insert(0, f"The baseline's loss is {body[0][1]}.")
        header, *body = [[label, *rest] for label, _, *rest in [header, *body]]
    return "\n\n".join(filter(None, [table(header, body), "\n".join(under)]))


def parameters(c: Comparison) -> str:
    return against(*c["parameters"])


def leaderboard(report: Report) -> str:
    def rates(c: Comparison) -> str:
        return " / ".join(f"{best['learning_rate']:g}" for best in c["tuned"].values())

    more: Columns = {"best learning rate, arm / baseline": rates, "all parameters": parameters}
    return loss_table("arm", {c["arm"]: c for c in ranked(report)}, more)


def headline(reports: dict[str, Report]) -> str:
    """XSA on each recipe, for the README."""
    rows = {
        RECIPES[name]: c
        for name, report in reports.items()
        for c in report["comparisons"]
        if c["arm"] == "xsa"
    }
    return loss_table("xsa against sa, both tuned", rows)


def stacks(report: Report) -> str:
    """Each stack against the same without XSA. The verdicts allow for these rows alone."""
    rows, arms = {}, report["stacks"]
    for c, p in zip(arms, stats.holm([c["overall"]["p"] for c in arms]), strict=True):
        corrected = c if p < stats.ALPHA else c | {"verdict": "can't tell"}
        rows[f"{c['arm']} against {c['baseline']}"] = corrected
    return loss_table("arms", rows)


def ablation(report: Report) -> str:
    """The worst first. Each arm is meant to differ in a setting, so the note on that is dropped."""
    rows = {
        c["arm"]: c
        | {"notes": [note for note in c["notes"] if not note.startswith("differs from")]}
        for c in reversed(ranked(report))
    }
    more: Columns = {"all parameters": parameters}
    if "step_seconds" in report:
        more["time of a step"] = partial(step_time, report)
    return loss_table("change", rows, more)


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
    rows = {c["condition"][axis]: c for c in report["comparisons"]}
    rows.pop(shown_elsewhere, None)
    return loss_table(axis, rows)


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
    """Each arm at each size."""
    rows = {
        f"{series['arm']}, {series['axis']} {size['label']}": c | {"size": size}
        for series in report["scaling"]
        for size, c in zip(series["sizes"], along(report, series), strict=True)
    }
    more: Columns = {
        "non-embedding parameters": lambda c: count(c["size"]["parameters"]),
        "tokens": lambda c: count(c["size"]["tokens"]),
    }
    return loss_table("arm and size", rows, more)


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
