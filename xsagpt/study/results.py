"""The runs of a study: what happened in each, read from its folder."""

import json
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from xsagpt.checks.check import Unsound, check_model, first_doubt
from xsagpt.model import GPTConfig
from xsagpt.runs import identity, outcome
from xsagpt.runs.checkpoint import Damaged, list_checkpoints, read_manifest, step_of
from xsagpt.runs.record import OWN_INIT, Unreadable, read_config
from xsagpt.settings.plugins import stand_in_for
from xsagpt.study import scores
from xsagpt.study.grid import label_of, read_sweep
from xsagpt.study.tuning import Choice, arm_name, read_choices
from xsagpt.system.console import UserError, notice
from xsagpt.tokens.tokenizer import vocab_size
from xsagpt.training import costs
from xsagpt.translation.settings import TranslationSettings

ROLES = TranslationSettings.roles()
# The losses in a run's last row of metrics. The second and third add up to the first.
WHOLE, NEW_TOKENS, COPYING = "val_loss", "new_tokens_loss", "copying_loss"
PARTS = {WHOLE: "val_parts", NEW_TOKENS: "new_tokens_parts", COPYING: "copying_parts"}


def doubt_about(config: GPTConfig) -> str:
    try:
        return first_doubt(check_model(config, idle_parts=False))
    except Unsound as error:
        return str(error)


def size_of(config: GPTConfig) -> costs.Size:
    with torch.device("meta"):
        return costs.size_of(stand_in_for(config)(config))


class Run:
    def __init__(
        self, folder: Path, labels: dict[str, str], plan: dict[str, Any] | None = None
    ) -> None:
        """`labels` and `plan` are what a sweep recorded for this cell."""
        self.folder, self.labels, self.in_sweep = folder, labels, bool(labels)
        self.plan = plan or {}
        self.record: dict[str, Any] = {}
        self.hashes: dict[int, str] = {}  # step -> its batch
        self.curve: dict[int, float] = {}  # step -> validation loss
        self.scored: str | None = None  # a hash of the tokens behind the last of those
        self.last: dict[str, Any] = {}  # the row of that evaluation
        self.tuning: Choice | None = None  # what chose its settings
        self.passes = 1  # over its data, counting the one that it ended in
        self.damage = ""
        self.is_edit = False  # an arm of an edit's verdict, whose code is meant to differ
        try:
            self.record = read_config(folder) or {}
        except Unreadable:
            self.damage = f"{folder.name}/config.json cannot be read"
        self.settings: dict[str, Any] = self.record.get("settings", {})
        self.failure = outcome.read_failure(folder)
        self.read_metrics()

    def read_metrics(self) -> None:
        with suppress(FileNotFoundError), (self.folder / "metrics.jsonl").open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    row = json.loads(line)
                    if "val_loss" in row:
                        self.curve[row["iter"]] = float(row.get("curve_loss", row["val_loss"]))
                        self.scored, self.last = row.get("val_hash"), row
                    else:
                        self.hashes[row["iter"]] = row["batch_hash"]
                        self.passes = row.get("epoch", 0) + 1
                except (ValueError, KeyError, TypeError):
                    if line.endswith(b"\n") and line.strip():  # a last line may be half written
                        self.damage = (
                            f"{self.folder.name}/metrics.jsonl is damaged at line {number}"
                        )

    @property
    def steps(self) -> int:
        return max([0, *self.hashes, *self.curve])

    @property
    def tokens(self) -> int:
        """That it has trained on."""
        return int(self.steps * self.settings["tokens_per_step"])

    def asked(self, axis: str) -> set[str]:
        """The settings that this axis of the grid, or tuning, has given it."""
        if self.is_edit:
            return set(self.facts)
        names = self.plan.get("asked", {}).get(axis)
        if names is None:  # up to release 0.3.0, a sweep did not record what a group sets
            is_a_value = label_of(self.settings.get(axis)) == self.labels[axis]
            names = [axis] if is_a_value else self.facts
        return {*names, *(self.tuning["best"] if self.tuning else ())}

    @property
    def final(self) -> float:
        return float(self.last[WHOLE])

    @property
    def final_tokens(self) -> int:
        """How many the final loss is on. Older runs kept only how many were asked for."""
        return self.last.get("val_tokens") or self.chose_tokens["eval_tokens"]

    def parts(self, key: str) -> list[float]:
        """That loss on each stretch of the text, if they were kept."""
        return self.last.get(PARTS[key], [])

    @cached_property
    def code(self) -> identity.Finding:
        if self.record and (self.hashes or self.diverged):
            return identity.examine_result(self.record, self.folder)
        return identity.Finding("current")

    @cached_property
    def doubt(self) -> str | None:
        """Why the model check allows it no verdict: empty if it passes, and None if its weights or
        its code are gone. A run that recorded no check, as older ones did not, is checked now."""
        recorded = outcome.read_check(self.folder, self.steps)
        if recorded is not None or not self.code.usable:
            return recorded
        config = self.config
        found = identity.remembered(["check", repr(config)], lambda: doubt_about(config))
        return found or outcome.check_weights(self.folder, self.steps, config)

    @cached_property
    def config(self) -> GPTConfig:
        """Only if its code is usable."""
        tokens = {"vocab_size": vocab_size(self.settings["tokenizer"])}
        return identity.stored_config(self.settings | tokens, self.folder)

    @property
    def text(self) -> str:
        """A digest of the files that it was last trained with."""
        return self.record["model_digest"]

    @property
    def diverged(self) -> bool:
        return bool(self.failure.get("diverged"))

    @property
    def may_have_diverged(self) -> bool:
        """Outside a sweep, version 0.1.0 left no word of a divergence."""
        first = self.record.get("code", {}).get("release") == 1
        return not self.in_sweep and first and self.steps not in self.curve

    @cached_property
    def trouble(self) -> str:
        """Why it has no result to compare; empty if it has."""
        if self.damage:
            return self.damage
        if self.code.state == "stale":
            return f"stale: {self.code.reason}"
        for name, best in self.tuning["best"].items() if self.tuning and self.settings else ():
            if self.settings[name] != best:
                return f"it has {name}={self.settings[name]}, and tuning now prefers {best}"
        reached = [step_of(folder) for folder in list_checkpoints(self.folder)]
        reached += [outcome.finished_at(self.folder, self.record) or 0] if self.record else []
        if (last := max(reached, default=0)) > self.steps or (
            self.curve and not self.hashes and last
        ):
            return f"its metrics.jsonl is cut short: it lacks steps up to {last}"
        if self.steps in self.curve and self.steps >= self.settings.get("max_iters", 0) > 0:
            return ""
        if last and last >= self.settings.get("max_iters", 0) and not self.failure:
            return f"its metrics.jsonl lacks the validation loss of step {last}"
        return self.failure.get("message") or f"not finished ({self.steps} steps done)"

    @property
    def chose_tokens(self) -> dict[str, Any]:
        """What decides which validation tokens are scored. A hash of them overrules this."""
        s = self.settings
        chosen = {name: s[name] for name in ("val_fraction", "shuffle_mb")}
        count = (
            max(1, (s["final_eval_tokens"] or s["eval_tokens"]) // s["block_size"])
            * s["block_size"]
        )
        return {"data": self.record["data"]["fingerprint"], "eval_tokens": count, **chosen}

    @property
    def mixed_code(self) -> bool:
        return any("code" in change for change in self.record["changes"])

    @property
    def recipe_changes(self) -> list[tuple[int, str]]:
        """Those that shaped its weights. The same change at the same step is fair to both arms."""
        # model.py is here because version 0.1.0 noted any edit.
        harmless = ("dtype", "eval_tokens", "final_eval_tokens", "model.py")
        changes = [(c["iter"], c["setting"]) for c in self.record["changes"]]
        return [
            (step, name) for step, name in changes if name not in harmless and step < self.steps
        ]

    @cached_property
    def facts(self) -> dict[str, Any]:
        """The settings that matter, those that have since been removed included, and what ran."""
        s, record = self.settings, self.record
        return {n: v for n, v in s.items() if ROLES.get(n) not in ("free", "indirect")} | {
            "max_iters": self.steps,
            "init_from": "scratch" if s["init_from"] in OWN_INIT else s["init_from"],
            "data": record["data"]["fingerprint"][:8],
            "device": f"{record['processes']} x {record['device']}",
            "torch": record["versions"]["torch"],
        }

    def parameters(self) -> int | None:
        """From the checkpoint, since the model.py at hand may not know this variant."""
        with suppress(IndexError, Damaged):
            tensors = read_manifest(list_checkpoints(self.folder)[-1])["tensors"]
            return sum(
                int(np.prod(t["shape"])) for k, t in tensors.items() if k.startswith("model/")
            )
        return None

    @cached_property
    def scores(self) -> dict[scores.Key, float]:
        return scores.of_corpora(self.last) | scores.read(self.folder, self.steps)

    @cached_property
    def used(self) -> dict[str, float]:
        """Non-embedding parameters, tokens, and FLOPs unless the variant claims none.
        Empty if model.py has lost it."""
        if not (size := self.size):
            return {}
        used: dict[str, float] = {"parameters": size.non_embedding, "tokens": self.tokens}
        if size.flops_per_token is not None:
            used["flops"] = float(size.flops_per_token * self.tokens)
        return used

    @cached_property
    def size(self) -> costs.Size | None:
        if not self.code.usable:
            return None
        return identity.remembered(["size", repr(self.config)], lambda: size_of(self.config))

    @property
    def decoding_state_bytes(self) -> int | None:
        """What it keeps of one sequence while generating."""
        return self.size.decoding_state_bytes if self.size else None


def read_runs(root: Path) -> list[Run]:
    """The cells of a sweep; or any folder of runs, told apart by attn_mode, idea and seed."""
    if cells := (sweep := read_sweep(root))["cells"]:
        runs = [Run(root / name, cells[name], sweep["plans"].get(name)) for name in cells]
        choices = read_choices(root)
        for run in runs:
            run.tuning = choices.get(arm_name(run.labels))
            if run.hashes and not run.tuning and run.plan.get("tuned"):
                raise UserError(f"{root}/tuned.json lacks {run.folder.name}. Run the sweep again.")
        return runs
    found = [Run(path.parent, {}) for path in sorted(root.glob("*/metrics.jsonl"))]
    for run in (run for run in found if not run.record):
        notice(f"{run.damage}, so that run is left out")
    if not (runs := [run for run in found if run.record and (run.hashes or run.failure)]):
        raise UserError(f"{root} holds no sweep and no runs. Give the out_dir of sweep.py.")
    axes = ["attn_mode", "idea"] if any(run.settings["idea"] for run in runs) else ["attn_mode"]
    for run in runs:
        run.labels = {name: str(run.settings[name]) for name in ("seed", *axes)}
    if len({str(run.labels) for run in runs}) < len(runs):
        raise UserError(f"two runs in {root} have the same attn_mode and seed. Use sweep.py.")
    return sorted(runs, key=lambda run: run.labels["attn_mode"] != "sa")


def mean_curve(runs: list[Run]) -> tuple[np.ndarray, np.ndarray]:
    """(tokens, losses (runs, evaluations)) at the steps where all were evaluated."""
    steps = sorted(set.intersection(*(set(run.curve) for run in runs)))
    losses = np.array([[run.curve[step] for step in steps] for run in runs])
    return np.array(steps) * runs[0].settings["tokens_per_step"], losses


def tokens_to_reach(pairs: list[tuple[Run, Run]]) -> float | None:
    """Where the mean curve of the first runs comes down to the end of the second runs' curve."""
    tokens, losses = mean_curve([a for a, _ in pairs])
    target = np.mean([b.curve[b.steps] for _, b in pairs])
    for i, loss in enumerate(curve := losses.mean(0)):
        if loss <= target + 1e-12:
            return float(
                np.interp(target, [loss, curve[i - 1]], tokens[[i, i - 1]]) if i else tokens[0]
            )
    return None
