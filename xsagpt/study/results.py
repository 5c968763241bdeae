"""Reading the runs of a study, and pairing each arm with its baseline."""

import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np

from xsagpt.console import UserError
from xsagpt.files import read_json
from xsagpt.runs import record as folders
from xsagpt.runs.checkpoint import Damaged, list_checkpoints, read_manifest
from xsagpt.study import stats
from xsagpt.study.grid import read_failure, read_sweep

COMPARED = [*folders.EXPERIMENT, *folders.RECIPE, "max_iters", "init_from"]
COMPARED += ["data", "model.py", "device", "torch", "changes in mid-run"]
SAME_TEST = ("data", "tokenizer", "val_fraction", "shuffle_mb")  # or the losses are not comparable


class Run:
    def __init__(self, folder: Path, labels: dict[str, str]) -> None:
        self.folder, self.labels, self.record = folder, labels, folders.read_record(folder) or {}
        self.hashes: list[str] = []
        self.curve: dict[int, float] = {}  # step -> validation loss
        self.speeds: list[float] = []
        with suppress(FileNotFoundError), (folder / "metrics.jsonl").open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    self.take(json.loads(line))
                except (ValueError, KeyError, TypeError):
                    if line.endswith(b"\n") and line.strip():  # a last line may be half written
                        raise UserError(f"{file.name} is damaged at line {number}") from None
        self.settings: dict[str, Any] = self.record.get("settings", {})
        failure = read_failure(folder)
        self.diverged = bool(failure.get("diverged"))
        self.finished = max(self.curve, default=-1) >= self.settings.get("max_iters", 0) > 0
        self.trouble = failure.get("message") or f"not finished ({len(self.hashes)} steps done)"

    def take(self, row: dict[str, Any]) -> None:
        if "val_loss" in row:
            self.curve[row["iter"]] = float(row["val_loss"])
        else:
            self.hashes.append(row["batch_hash"])
            self.speeds.append(row["tokens_per_s"])

    @property
    def final(self) -> float:
        return self.curve[max(self.curve)]

    @cached_property
    def token_seconds(self) -> float:
        """The median, so that a pause or a brief slowdown costs an arm nothing."""
        return 1 / median(self.speeds)

    @property
    def facts(self) -> dict[str, Any]:
        return self.settings | {
            "data": self.record["data"]["fingerprint"][:8],
            "model.py": self.record["model_digest"][:8],
            "device": f"{self.record['processes']} x {self.record['device']}",
            "torch": self.record["versions"]["torch"],
            "changes in mid-run": [
                f"{c['setting']} at {c['iter']}" for c in self.record["changes"]
            ],
        }

    def parameters(self) -> int | None:
        """From the checkpoint, since the model.py at hand may not know this variant."""
        with suppress(IndexError, Damaged):
            tensors = read_manifest(list_checkpoints(self.folder)[-1])["tensors"]
            return sum(
                int(np.prod(t["shape"])) for k, t in tensors.items() if k.startswith("model/")
            )
        return None

    def measured(self) -> dict[str, float]:
        """What eval/tasks.py and eval/similarity.py have found for the final weights."""
        tasks, heads = (
            read_json(self.folder / "eval" / f"{name}-step-{max(self.curve)}.json").get(
                "result", {}
            )
            for name in ("tasks", "similarity")
        )
        found = {}
        for name, entry in (tasks["scores"] if tasks else {}).items():
            count = tasks["lm_eval"]["config"]["limit"]
            found[name + (f" (first {count})" if count else "")] = entry["score"]
        for name in ("cos_y_v", "cos_out_v") if heads else ():
            found[name] = float(np.mean(list(heads[name].values())))
        return found


def read_runs(root: Path) -> list[Run]:
    """The cells of a sweep; or any folder of runs, told apart by attn_mode and seed."""
    if cells := read_sweep(root):
        return [Run(root / name, labels) for name, labels in cells.items()]
    runs = [Run(path.parent, {}) for path in sorted(root.glob("*/metrics.jsonl"))]
    if not (runs := [run for run in runs if run.record]):
        raise UserError(f"{root} holds no sweep and no runs. Give the out_dir of sweep.py.")
    for run in runs:
        run.labels = {name: str(run.settings[name]) for name in ("seed", "attn_mode")}
    if len({str(run.labels) for run in runs}) < len(runs):
        raise UserError(f"two runs in {root} have the same attn_mode and seed. Use sweep.py.")
    return sorted(runs, key=lambda run: run.labels["attn_mode"] != "sa")


def mean_curve(runs: list[Run]) -> tuple[np.ndarray, np.ndarray]:
    """(tokens, losses (runs, evaluations)) at the steps where all were evaluated."""
    steps = sorted(set.intersection(*(set(run.curve) for run in runs)))
    losses = np.array([[run.curve[step] for step in steps] for run in runs])
    return np.array(steps) * runs[0].settings["tokens_per_step"], losses


def tokens_to_reach(runs: list[Run], target: float) -> float | None:
    """Where the mean curve first comes down to `target`, interpolating between evaluations."""
    tokens, losses = mean_curve(runs)
    for i, loss in enumerate(curve := losses.mean(0)):
        if loss <= target + 1e-12:
            return float(
                np.interp(target, [loss, curve[i - 1]], tokens[[i, i - 1]]) if i else tokens[0]
            )
    return None


@dataclass
class Comparison:
    arm: str
    condition: dict[str, str]  # its value on each other axis
    pairs: list[tuple[Run, Run]]  # (arm, baseline) of each seed in which both finished
    notes: list[str] = field(default_factory=list)
    withheld: str = ""  # why no verdict can be given
    verdict: str = ""

    @property
    def name(self) -> str:
        return ", ".join([self.arm, *(f"{axis}={value}" for axis, value in self.condition.items())])

    @cached_property
    def difference(self) -> stats.Difference:
        return stats.difference([a.final for a, _ in self.pairs], [b.final for _, b in self.pairs])

    def check_pairing(self, axis: str) -> None:
        differing: dict[str, None] = {}
        for a, b in self.pairs:
            steps = min(len(a.hashes), len(b.hashes))
            if not steps or a.hashes[:steps] != b.hashes[:steps]:
                self.notes.append(f"seed {a.labels['seed']} is not paired: its batches differ")
            for name in COMPARED:
                if name != axis and a.facts[name] != b.facts[name]:
                    differing[f"{name} ({a.facts[name]} against {b.facts[name]})"] = None
                if name in SAME_TEST and a.facts[name] != b.facts[name]:
                    self.withheld = f"{name} differs, so the losses measure different things"
            if a.record.get("unchecked") or b.record.get("unchecked"):
                self.withheld = "trained with model_check=False"
        if differing:
            self.notes.append(f"differs from the baseline in {', '.join(differing)}")
        runs = [a for a, _ in self.pairs]
        if mixed := [
            n for n in COMPARED if n != "seed" and len({str(r.facts[n]) for r in runs}) > 1
        ]:
            self.notes.append(f"its seeds differ from one another in {', '.join(mixed)}")

    def summary(self) -> dict[str, Any]:
        out = {
            "arm": self.arm,
            "condition": self.condition,
            "verdict": self.verdict,
            "notes": self.notes,
        }
        if not self.pairs:
            return out
        arms, bases = ([pair[i] for pair in self.pairs] for i in (0, 1))
        target, total = fmean(b.final for b in bases), mean_curve(bases)[0][-1]
        cost = median(a.token_seconds / b.token_seconds for a, b in self.pairs)
        tokens, pace = tokens_to_reach(arms, target), fmean(b.token_seconds for b in bases)
        measured = [(a.measured(), b.measured()) for a, b in self.pairs]
        both = defaultdict(list)
        for ours, theirs in measured:
            for name in (name for name in ours if name in theirs):
                both[name].append((ours[name], theirs[name]))
        return out | {
            "difference": asdict(self.difference),
            "loss": fmean(a.final for a in arms),
            "baseline_loss": target,
            "by_seed": {a.labels["seed"]: [a.final, b.final] for a, b in self.pairs},
            "parameters": [arms[0].parameters(), bases[0].parameters()],
            "time_ratio": cost,
            "tokens_to_baseline": tokens,
            "seconds_to_baseline": tokens and tokens * pace * cost,
            "baseline_tokens": int(total),
            "baseline_seconds": total * pace,
            "measured": {
                name: {"baseline": fmean(b for _, b in values)}
                | asdict(stats.difference(*zip(*values, strict=True)))
                for name, values in both.items()
            },
        }


def compare(runs: list[Run], axis: str, baseline: str) -> list[Comparison]:
    cells: dict[tuple[Any, str], dict[str, Run]] = defaultdict(dict)
    for run in runs:
        condition = tuple(sorted((k, v) for k, v in run.labels.items() if k not in (axis, "seed")))
        cells[condition, run.labels[axis]][run.labels["seed"]] = run
    comparisons = []
    for (condition, arm), seeds in [item for item in cells.items() if item[0][1] != baseline]:
        bases, c = cells.get((condition, baseline), {}), Comparison(arm, dict(condition), [])
        for seed in seeds | bases:
            pair = [side[seed] for side in (seeds, bases) if seed in side]
            if len(pair) == 2 and all(run.finished for run in pair):
                c.pairs.append((pair[0], pair[1]))
            elif len(pair) == 1:
                c.notes.append(f"seed {seed} is left out: only {pair[0].labels[axis]} has it")
            for run in (run for run in pair if not run.finished):
                c.notes.append(f"seed {seed} is left out; {run.labels[axis]}: {run.trouble}")
                if run.diverged:  # the seeds that survive are not a fair sample
                    c.withheld = f"{run.labels[axis]} diverged in seed {seed}"
        c.check_pairing(axis)
        c.withheld = c.withheld or ("" if c.pairs else "no finished pair")
        comparisons.append(c)
    ps = [1.0 if c.withheld or c.difference.p is None else c.difference.p for c in comparisons]
    for c, p in zip(comparisons, stats.holm(ps), strict=True):
        c.verdict = (
            f"can't tell: {c.withheld}" if c.withheld else stats.verdict(c.difference, p, len(ps))
        )
    return comparisons
