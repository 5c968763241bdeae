"""What a verdict leaves behind: its report, its last lines, and its --json."""

from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from xsagpt.configurator import Settings
from xsagpt.files import read_json, save_json
from xsagpt.study.report import Report
from xsagpt.study.results import COPYING, NEW_TOKENS, WHOLE
from xsagpt.study.summary import DECIDING, summary
from xsagpt.verdict.options import Options, Request
from xsagpt.verdict.protocol import Plan

Status = Literal["finished", "interrupted", "failed"]
TRACK_RECORD = Path(__file__).with_name("track_record.json")  # scripts/known_answers.py writes it
# These keys are there whatever the status, and null if there is no verdict.
FIGURES = ["verdict", *DECIDING, WHOLE, NEW_TOKENS, COPYING, "texts", "skills", "costs"]
FIGURES += ["decoding_state_bytes", "settings", "report"]


def is_default_protocol(plan: Plan) -> bool:
    """The track record is of that, on the default texts. It names its seeds."""
    _, files, flags, o, _ = plan.request
    usual = Options(against=o.against, seeds=o.seeds, jobs=o.jobs, out_dir=o.out_dir, json=o.json)
    return not (files or flags.keys() - Settings.with_role("free") or o != usual or plan.remarks)


def track_record(plan: Plan) -> str:
    record = read_json(TRACK_RECORD)
    whose = "" if is_default_protocol(plan) else " of the default protocol, from which this differs"
    return (
        f"Track record{whose}: {record['right']} right and {record['opposite']} the wrong way "
        f"round, of {record['cases']} known answers that were in view when it was chosen."
    )


def write_json(request: Request, status: Status, paragraph: str, **found: Any) -> None:
    o = request.options
    result: dict[str, Any] = {"format": 1, "status": status}
    result |= {"arm": request.mode, "baseline": o.against}
    result |= {"recipe": o.recipe, "seeds": 0, "notes": [], **dict.fromkeys(FIGURES), **found}
    save_json(o.json, result | {"track_record": read_json(TRACK_RECORD), "paragraph": paragraph})


def no_verdict(request: Request, status: Status, why: str) -> None:
    """--json may not have been checked yet, so nothing is replaced but an earlier verdict."""
    if request.options.json and not request.flags.get("dry_run"):
        path = Path(request.options.json).expanduser()
        with suppress(OSError):  # the error that brought us here is the one to show
            if not path.exists() or not path.stat().st_size or "verdict" in read_json(path):
                write_json(request, status, f"No verdict on {request.mode}: {why}")


def conclude(plan: Plan, report: Report) -> int:
    """Returns the exit status."""
    (c,), path = report.leading, plan.report_folder / "report.md"
    report.closing = "" if c.withheld else track_record(plan)
    report.write(path.parent, f"{c.arm} against {c.baseline}")
    found: dict[str, Any] = {"seeds": len(c.pairs), "notes": c.notes}
    if not c.withheld:
        found = summary(c) | {"default_protocol": is_default_protocol(plan)}
        runs = dict(zip(("arm", "baseline"), c.pairs[0], strict=True))
        found["decoding_state_bytes"] = {side: r.decoding_state_bytes for side, r in runs.items()}
        found["settings"] = {
            side: {k: v for k, v in run.settings.items() if k not in ("seed", "out_dir")}
            for side, run in runs.items()
        }
    status: Status = "failed" if c.withheld else "finished"
    write_json(plan.request, status, report.paragraph(), **found, report=str(path))
    print(*filter(None, [f"report: {path}", report.notes(), report.paragraph()]), sep="\n\n")
    return int(bool(c.withheld))
