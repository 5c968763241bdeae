"""Score models with lm-evaluation-harness; by default on the XSA paper's eight tasks.

python eval/tasks.py out/sa out/xsa
python eval/tasks.py out/laptop_modes  # a sweep: each arm, with its interval
python eval/tasks.py gpt2 --tasks=piqa,gsm8k --limit=200 --num_fewshot=5 --json=scores.json
"""

import json
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

if not __package__:  # run by path: use this clone, not an installed copy
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from xsagpt.measure.intervals import Z
from xsagpt.measure.runner import Options, Runner, keep_with_run, require
from xsagpt.model import GPT
from xsagpt.study.arms import Arms, footnote, with_interval
from xsagpt.system import cli
from xsagpt.system.console import table, waiting
from xsagpt.system.overwriting import check_outputs
from xsagpt.weights.load import SavedModel

PAPER = {
    "arc_easy": "acc_norm",
    "boolq": "acc",
    "hellaswag": "acc_norm",
    "lambada_openai": "acc",
    "openbookqa": "acc_norm",
    "piqa": "acc_norm",
    "social_iqa": "acc",
    "winogrande": "acc",
}
SHARES = ("acc", "acc_norm", "exact_match", "em", "f1")  # shown as percentages


@dataclass(kw_only=True)
class TaskOptions(Options):
    tasks: tuple[str, ...] = tuple(PAPER)  # lm-eval's tasks or groups, or YAML files
    limit: int | None = None  # examples of each task; None: all
    num_fewshot: int | None = None  # demonstrations; None: the task's own number
    task_data: str | None = None  # a folder of <task>/<split>.jsonl.gz, for use with no network


def scores(result: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The paper's metric for its tasks, and every metric for the others. `error` is lm-eval's
    standard error."""
    found = {}
    for task, values in result["results"].items():
        multiple = result["configs"].get(task, {}).get("output_type") == "multiple_choice"
        chance = fmean(1 / len(e["resps"]) for e in result["samples"][task]) if multiple else None
        for key, value in values.items():
            metric, comma, stage = key.partition(",")
            if not comma or metric.endswith("_stderr") or not isinstance(value, int | float):
                continue
            if metric == PAPER.get(task, metric) or metric == "perplexity":
                error = values.get(f"{metric}_stderr,{stage}")
                scale, name = 100 if metric in SHARES else 1, f"{task} {key.removesuffix(',none')}"
                found[name] = {
                    "score": scale * value,
                    "error": scale * error if isinstance(error, float) else None,
                    "chance": 100 * (chance or 0) if metric in ("acc", "acc_norm") else None,
                    "in_mean": metric == PAPER.get(task),
                }
    if len(chosen := [entry for entry in found.values() if entry["in_mean"]]) > 1:
        errors = [entry["error"] for entry in chosen]
        found[f"mean of {len(chosen)}"] = {
            "score": fmean(entry["score"] for entry in chosen),
            "error": None if None in errors else math.hypot(*errors) / len(chosen),
            "chance": fmean(entry["chance"] for entry in chosen),
        }
    return found


def show(summaries: dict[str, dict[str, Any]], arms: Arms) -> str:
    """A column for each arm of a sweep, or else for each model. It is empty where one has no such
    score."""

    def cell(name: str, runs: list[str]) -> str:
        entries = [summaries[run].get(name, {}) for run in runs]
        if not all(entries):
            return ""
        if arms:
            return with_interval([entry["score"] for entry in entries], 2)
        score, error = entries[0]["score"], entries[0]["error"]
        return f"{score:.2f}" + (f" ± {Z * error:.2f}" if error else "")

    columns = arms or {label: [label] for label in summaries}
    chances = {name: e["chance"] for summary in summaries.values() for name, e in summary.items()}
    rows = [
        [name, "" if chance is None else f"{chance:.1f}"]
        + [cell(name, runs) for runs in columns.values()]
        for name, chance in chances.items()
    ]
    return table(["task", "chance", *columns], rows)


def main(argv: Sequence[str]) -> None:
    run = Runner(TaskOptions, argv, __doc__, sweeps=True)
    s, arms = run.s, run.arms
    require("lm_eval", "eval")
    # Or lm-eval forks a pool for one small bootstrap, and a fork of this process can hang.
    os.environ["DISABLE_MULTIPROC"] = "1"
    with waiting("importing lm-eval"):
        from lm_eval.utils import handle_non_serializable

        from xsagpt.measure import harness

    manager, tasks = harness.load_tasks(list(dict.fromkeys(s.tasks)), s.task_data)
    check_outputs([], SimpleNamespace(json=s.json, dataset=harness.data_files(tasks)))

    def measure(model: GPT, source: SavedModel) -> dict[str, Any]:
        options = {"limit": s.limit, "num_fewshot": s.num_fewshot, "bootstrap_iters": 1000}
        result = harness.evaluate(model, source, manager, tasks, **options)
        result = json.loads(json.dumps(result, default=handle_non_serializable))
        if any(task["output_type"] == "generate_until" for task in result["configs"].values()):
            source.tell_sampling()
        keep_with_run(source, "tasks", {"scores": scores(result), "lm_eval": result})
        return result

    alone = len(run.sources) == 1 and not arms
    results = run.each(
        measure, as_json=lambda found: next(iter(found.values())) if alone else found
    )
    summaries = {label: scores(result) for label, result in results.items()}
    print(show(summaries, arms))
    print(footnote(arms) if arms else "± is a 95% interval over examples.")


if __name__ == "__main__":
    cli.run(main)
