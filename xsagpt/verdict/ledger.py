"""The ledger: a line for each verdict in an out_dir, and from those, the winners that are kept."""

import json
import time
from pathlib import Path
from typing import Any

from filelock import FileLock

from xsagpt.configurator import Settings
from xsagpt.runs.record import locate_weights
from xsagpt.source import code, syntax
from xsagpt.study.comparison import Comparison
from xsagpt.study.grid import KINDS
from xsagpt.system.console import UserError
from xsagpt.system.files import digest, write_atomic
from xsagpt.verdict.options import Request, read_arm
from xsagpt.verdict.protocol import RECIPE, Plan

Line = dict[str, Any]
KEPT, UNCONFIRMED, REFUTED, FAILED = "kept", "better, to be confirmed", "not confirmed", "failed"


def outcome(verdict: str, again: Comparison | None) -> str:
    """`again` is on seeds that had no part in the verdict. Each gives a false win once in forty."""
    if verdict != "better":
        return verdict or FAILED
    return UNCONFIRMED if again is None else KEPT if again.verdict == "better" else REFUTED


def path_in(out_dir: str) -> Path:
    return Path(out_dir, "ledger.jsonl").expanduser()


def read(out_dir: str) -> list[Line]:
    path = path_in(out_dir)
    try:
        rows = path.read_bytes().splitlines() if path.exists() else []
        return [dict(json.loads(row)) for row in rows if row.strip()]
    except (ValueError, TypeError):
        raise UserError(f"{path} is damaged: each line must be a JSON object") from None


def setup_of(request: Request) -> str:
    """Winners stack only under one size, text and recipe: a quick trial changes no baseline."""
    ignored = {*Settings.with_role("free"), "learning_rate"}
    flags = {k: v for k, v in request.flags.items() if k in KINDS and k not in ignored}
    flags["dataset"] = flags.get("dataset") and locate_weights(flags["dataset"])
    files = list(map(locate_weights, request.files))
    return digest([files, flags, request.options.second_dataset, request.options.recipe])[:12]


def ideas_digest(arm: str) -> str:
    own = read_arm(arm)
    config = Settings(attn_mode=own["attn_mode"], idea=own.get("idea")).model_config(1)
    return digest(sorted(map(syntax.meaning, code.idea_files(config).values())))[:12]


def add(
    plan: Plan, result: str, c: Comparison | None = None, again: Comparison | None = None
) -> Line:
    """A command that is repeated on the same code keeps its one line."""

    def figures(c: Comparison | None) -> Line | None:
        if not (c and c.verdict):
            return None
        loss = c.losses[c.deciding]
        found = {"margin": loss.mean, "half_width": loss.half_width, "seeds": loss.seeds}
        return found | {"recipe": c.condition[RECIPE], "loss": c.deciding}

    request, o = plan.request, plan.request.options
    arm, baseline = request.names
    line: Line = {"tried": request.tried or arm, "arm": arm, "baseline": baseline}
    line |= {
        "commit": request.commit,
        "setup": setup_of(request),
        "ideas": ideas_digest(request.mode),
    }
    asked = [request.mode, o.against, request.commit, o.seeds, o.widths, o.tune_seeds, o.recipe]
    line["id"] = digest([*asked, plan.root.name, line["ideas"], ideas_digest(o.against)])[:12]
    line |= {"outcome": result, "first": figures(c), "confirming": figures(again)}
    line |= {"date": time.strftime("%Y-%m-%d %H:%M"), "report": str(plan.report_folder)}
    path = path_in(o.out_dir)
    with FileLock(path.with_name(".ledger.lock")):
        lines = {each["id"]: each for each in read(o.out_dir)}
        known = lines.get(line["id"], {})
        if known.get("outcome") in (KEPT, REFUTED) and result in (UNCONFIRMED, FAILED):
            return known  # which says more
        alike = [e for e in lines.values() if all(e[k] == line[k] for k in ("arm", "baseline"))]
        if known and known != alike[-1]:  # back to an earlier version, which is now the last word
            del lines[line["id"]]
        lines[line["id"]] = line | {"date": known.get("date", line["date"])}
        write_atomic(path, "".join(json.dumps(each) + "\n" for each in lines.values()).encode())
    return line


def winners(request: Request) -> list[Line]:
    """The kept ideas, each of which beat the one before it. One that is judged again, as after an
    edit, and does not win is dropped, with those that were stacked on it."""
    chain, setup = list[Line](), setup_of(request)
    for line in read(request.options.out_dir):
        if line["setup"] != setup or line["commit"] or line["outcome"] in (UNCONFIRMED, FAILED):
            continue
        baselines = ["sa", *(winner["arm"] for winner in chain)]
        if line["baseline"] in baselines:
            at, won = baselines.index(line["baseline"]), line["outcome"] == KEPT
            if baselines[at + 1 : at + 2] == [line["arm"]]:
                chain[at:] = [line, *chain[at + 1 :]] if won else []
            elif won and at == len(chain):
                chain.append(line)
    return chain
