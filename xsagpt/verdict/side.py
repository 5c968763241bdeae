"""One arm of an edit's verdict, planned, checked, trained and scored under that arm's own code.

It is the baseline of an ordinary verdict on that code, in the same folder. For the commit's arm
this module is run from a copy of the commit, and reads its order from a file.
"""

import pickle
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from xsagpt.parallel.world import join_world
from xsagpt.study.results import Run
from xsagpt.system import cli
from xsagpt.system.console import UserError, waiting
from xsagpt.system.files import read_json, write_json
from xsagpt.training.resolve import settle
from xsagpt.training.run import open_run
from xsagpt.training.scoring import evaluate
from xsagpt.verdict import folder, judging, protocol, side_runs
from xsagpt.verdict.options import Request

ROUNDING = 1e-3  # more than a compiled and an eager network differ by
SCORES = ("val_loss", "new_tokens_loss", "val_accuracy")


class Order(NamedTuple):
    request: Request
    sizes: dict[str, Any]
    # How the other arm has done at each skill. None: only plan and check.
    others: dict[str, side_runs.Tries] | None = None


class Answer(NamedTuple):
    root: Path
    settings: list[dict[str, Any]]  # of each run on text
    runs: list[Run]
    tries: dict[str, list[Run]]  # at each skill


@waiting("scoring the saved weights")
def scored_again(run: Run, given: dict[str, Any]) -> dict[str, Any]:
    """Its saved weights, by code that train.py has no part in."""
    path = run.folder / "rescored.json"
    if (kept := read_json(path)).get("launch_id") != run.record["launch_id"]:
        s = replace(settle(given), eval_only=True, compile=False)
        with join_world(s) as world, open_run(s, world, "") as opened:
            score = partial(evaluate, opened.parts.model, s=s, world=world)
            row = opened.task.evaluate(score, finished=True)
        write_json(path, kept := {"launch_id": run.record["launch_id"], "row": row})
    return kept["row"]


def settled(run: Run, given: dict[str, Any]) -> Run:
    """With all that depends on its code worked out, so that other code can read it."""
    row = scored_again(run, given)
    for key in (key for key in SCORES if key in row):
        if not abs(row[key] - run.last.get(key, float("nan"))) <= ROUNDING:
            raise UserError(
                f"{run.folder} logged {key}={run.last.get(key)}, but its saved weights score "
                f"{row[key]:.4f}. The loop must log the plain score of the weights that it saves."
            )
    run.last, run.scored = run.last | row, row.get("val_hash")
    _ = run.code, run.doubt, run.trouble, run.used
    run.size = SimpleNamespace(decoding_state_bytes=run.decoding_state_bytes)  # type: ignore[assignment]
    vars(run).pop("config", None)
    run.is_edit = True
    return run


def carry_out(order: Order) -> Answer:
    plan = protocol.with_texts(order.request, order.sizes)
    settings = [vars(cell.settings) for cell in plan.cells]
    if order.others is None:
        judging.check_networks(plan)
        return Answer(plan.root, settings, [], {})
    with judging.turn(plan) as job:
        plan = protocol.changed(plan)  # as another verdict may have left it
        cells = judging.train([plan], job, order.others)
        found = {run.folder: run for run in folder.runs_on_text(plan.root)}
        runs = [settled(found[cell.folder], cell.given) for cell in cells]
        start, tries = protocol.largest_pair(cells[: len(plan.texts[0].cells)])[0], {}
        skills = side_runs.skills_for([start.settings.block_size])
        for skill in skills if plan.request.skills else ():
            made = side_runs.finished_tries(skill, start, start, plan.root)
            tries[skill] = [settled(Run(cell.folder, cell.labels), cell.given) for cell in made]
    return Answer(plan.root, settings, runs, tries)


def main(argv: Sequence[str]) -> None:
    """Replaces the order in that file by the answer, or by the error."""
    path = Path(argv[0])
    try:
        answer: Answer | Exception = carry_out(pickle.loads(path.read_bytes()))
    except (UserError, ValueError, judging.Stopped) as error:
        answer = error
    path.write_bytes(pickle.dumps(answer))


if __name__ == "__main__":
    from xsagpt.verdict import side  # so that pickle names its classes as the other process does

    cli.run(side.main)
