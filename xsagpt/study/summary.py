"""A comparison for a program to read: its entry in report.json, and most of a verdict's --json."""

import math
from dataclasses import asdict
from statistics import fmean, geometric_mean
from typing import Any

from xsagpt.study import page, stats
from xsagpt.study.comparison import Comparison
from xsagpt.study.results import COPYING, NEW_TOKENS, WHOLE, tokens_to_reach

Summary = dict[str, Any]
DECIDING = ("margin", "interval", "p", "decided_by")  # null if there is no verdict


def of_loss(c: Comparison, key: str) -> Summary:
    found = c.losses[key].summary()
    by_seed = {a.labels["seed"]: [a.last[key], b.last[key]] for a, b in c.pairs}
    figures = {"margin": found["mean"], "half_width": found["half_width"], "p": found["p"]}
    return figures | {"by_seed": by_seed}


def of_texts(c: Comparison, key: str) -> list[Summary]:
    return [{"dataset": text.dataset} | of_loss(text, key) for text in c.texts]


def of_losses(c: Comparison) -> Summary:
    ours, theirs = c.values()
    found = {
        "loss": fmean(ours),
        "baseline_loss": fmean(theirs),
        "by_seed": of_loss(c, WHOLE)["by_seed"],
        "overall": c.losses[WHOLE].summary(),
        "difference": stats.difference(ours, theirs).summary(),
        "texts": of_texts(c, WHOLE),
    }
    for key in (WHOLE, NEW_TOKENS, COPYING):
        found[key] = of_loss(c, key) | {"texts": of_texts(c, key)} if key in c.losses else None
    return found


def of_costs(c: Comparison) -> Summary:
    pair, tokens, ratio = c.pairs[0], tokens_to_reach(c.pairs), c.log_time_ratio
    found: Summary = {
        "parameters": [run.parameters() for run in pair],
        "non_embedding_parameters": [run.used.get("parameters") for run in pair],
        "decoding_state_bytes": [run.decoding_state_bytes for run in pair],
        "tokens_to_baseline": tokens,
        "baseline_tokens": pair[1].tokens,
        "costs": {
            name: {"ratio": times, "margin": loss.mean, "half_width": loss.half_width}
            for name, (times, loss) in c.costs.items()
        },
    }
    found |= dict.fromkeys(
        ["time_ratio", "time_interval", "seconds_to_baseline", "baseline_seconds"]
    )
    if c.step_times and ratio:
        ours, theirs = map(geometric_mean, c.step_times)
        found["time_ratio"] = math.exp(ratio.mean)
        found["time_interval"] = [math.exp(ratio.mean + s * ratio.half_width) for s in (-1, 1)]
        found["seconds_to_baseline"] = tokens and ours * pair[0].steps * tokens / pair[0].tokens
        found["baseline_seconds"] = theirs * pair[1].steps
    return found


def summary(c: Comparison) -> Summary:
    found: Summary = {
        "arm": c.arm,
        "baseline": c.baseline,
        "condition": c.condition,
        "verdict": c.verdict or f"no verdict: {c.withheld}",
        "lean": c.lean or None,
        **dict.fromkeys(DECIDING),
        "seeds": len(c.pairs),
        "sentence": page.answer(c),
        "notes": c.notes,
        "tuned": c.tuned,
    }
    if c.verdict:
        loss, lost = c.losses[c.deciding], any(skill.lost_by for skill in c.skills or ())
        found["margin"], found["p"] = loss.mean, c.p
        found["interval"] = [loss.mean - loss.half_width, loss.mean + loss.half_width]
        found["decided_by"] = "skills" if lost else c.deciding
    if c.pairs:
        found |= of_losses(c) | of_costs(c)
        found["skills"] = c.skills and [asdict(skill) for skill in c.skills]
        found["measured"] = {
            name: {"baseline": mean} | each.summary() for name, (mean, each) in c.measured.items()
        }
    return found
