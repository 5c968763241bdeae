"""What a verdict leaves behind: its report, its last lines, and its --json."""

from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

from xsagpt.configurator import Settings
from xsagpt.study import page
from xsagpt.study.comparison import Comparison
from xsagpt.study.report import Report
from xsagpt.study.results import COPYING, NEW_TOKENS, WHOLE
from xsagpt.study.summary import DECIDING, summary
from xsagpt.system.console import waiting
from xsagpt.system.files import read_json, save_json
from xsagpt.verdict import glance, ledger, onward
from xsagpt.verdict.options import Options, Request
from xsagpt.verdict.protocol import AXIS, RECIPE, Plan
from xsagpt.verdict.stages import Lines

Status = Literal["finished", "interrupted", "failed"]
TRACK_RECORD = Path(__file__).with_name("track_record.json")  # scripts/known_answers.py writes it
# These keys are there whatever the status, and null if there is no verdict.
FIGURES = [
    "verdict",
    "lean",
    "recipes",
    *DECIDING,
    WHOLE,
    NEW_TOKENS,
    COPYING,
    "texts",
    "skills",
    "costs",
]
FIGURES += ["decoding_state_bytes", "settings", "report", "outcome", "confirming"]


def is_default_protocol(plan: Plan) -> bool:
    """The track record is of that, on the default texts."""
    _, files, flags, o, *_ = plan.request
    free = ("against", "confirm", "jobs", "out_dir", "json")
    usual = Options(**{name: getattr(o, name) for name in free})
    return not (files or flags.keys() - Settings.with_role("free") or o != usual or plan.remarks)


def track_record(plan: Plan) -> str:
    record = read_json(TRACK_RECORD)
    whose = "" if is_default_protocol(plan) else " of the default protocol"
    leans, unseen = record["leans"], record["unseen"]
    return (
        f"Track record{whose}: {record['right']} of {record['cases']} known answers right "
        f"({unseen['right']} of the {unseen['cases']} that it was not chosen on), and "
        f"{record['opposite']} opposite; {leans['right']} of {leans['cases']} leans right."
    )


def write_json(request: Request, status: Status, paragraph: str, **found: Any) -> None:
    o = request.options
    result: dict[str, Any] = {"format": 1, "status": status}
    result |= dict(zip(("arm", "baseline"), request.names, strict=True))
    result |= {"recipe": o.recipe, "seeds": 0, "notes": [], **dict.fromkeys(FIGURES), **found}
    save_json(o.json, result | {"track_record": read_json(TRACK_RECORD), "paragraph": paragraph})


def no_verdict(request: Request, status: Status, why: str) -> None:
    """--json may not have been checked yet, so nothing is replaced but an earlier verdict."""
    if request.options.json and not request.flags.get("dry_run"):
        path = Path(request.options.json).expanduser()
        with suppress(OSError):  # the error that brought us here is the one to show
            if not path.exists() or not path.stat().st_size or "verdict" in read_json(path):
                write_json(
                    request, status, f"No verdict on {request.names[0] or 'the edit'}: {why}"
                )


def figures(lines: list[Comparison]) -> dict[str, Any]:
    """Those of the deciding recipe, and all of each recipe's under `recipes`."""
    c = glance.deciding(lines)
    runs = dict(zip(("arm", "baseline"), c.pairs[0], strict=True))
    return summary(c) | {
        "verdict": glance.word(lines),
        "lean": glance.lean(lines) or None,
        "recipe": c.condition[RECIPE],
        "recipes": {each.condition[RECIPE]: summary(each) for each in lines},
        "decoding_state_bytes": {side: run.decoding_state_bytes for side, run in runs.items()},
        "settings": {
            side: {k: v for k, v in run.settings.items() if k not in ("seed", "out_dir")}
            for side, run in runs.items()
        },
    }


def conclude(plan: Plan, by_recipe: Lines, again: Comparison | None, diff: str) -> int:
    """`again` is a winner's comparison on fresh seeds. Returns the exit status."""
    lines, path = [sizes[-1] for sizes in by_recipe.values()], plan.report_folder / "report.md"
    c, word = glance.deciding(lines), glance.word(lines)
    outcome = ledger.add(plan, ledger.outcome(word, again), c, again)["outcome"]
    report = Report([each for sizes in by_recipe.values() for each in sizes], AXIS)
    report.opening, report.diff = partial(glance.opening, lines, again), diff
    found: dict[str, Any] = {"seeds": len(c.pairs), "notes": c.notes}
    if word:
        onward.write_arms(plan, c)
        refused = [f"On fresh seeds: {page.answer(again)}"] if again and again.withheld else []
        report.closing = "\n".join([*refused, track_record(plan), onward.next_steps(plan, outcome)])
        found = figures(lines) | {"default_protocol": is_default_protocol(plan), "outcome": outcome}
        found["confirming"] = again and summary(again)
    with waiting("writing the report"), redirect_stdout(None):  # its page names the plots
        report.write(path.parent, f"{c.arm} against {c.baseline}")
    status: Status = "finished" if word else "failed"
    write_json(plan.request, status, report.paragraph(), **found, report=str(path))
    print(*filter(None, [f"report: {path}", report.notes(), report.paragraph()]), sep="\n\n")
    return int(not word)
