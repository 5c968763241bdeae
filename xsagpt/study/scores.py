"""The measurements that are kept with a run, each with how it was taken."""

from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from xsagpt.system.files import digest, read_json, write_json

Key = tuple[str, str]  # (what the report calls it, a digest of how it was taken)


def files(run: Path, name: str, step: int | None) -> list[Path]:
    """Oldest first. The latest has the plain name, and earlier ones are numbered."""
    latest = run / "eval" / f"{name}-step-{step}.json"
    earlier = sorted(latest.parent.glob(f"{latest.stem}.[0-9]*.json"))
    return [*earlier, latest]


def keep(run: Path, name: str, step: int | None, result: Any, conditions: dict[str, Any]) -> None:
    with FileLock(run / "eval" / ".lock"):
        *earlier, latest = files(run, name, step)
        if latest.exists():
            number = int(earlier[-1].suffixes[-2][1:]) + 1 if earlier else 1
            latest.rename(latest.with_suffix(f".{number:04d}.json"))
        write_json(latest, {"format": 1, "result": result, "conditions": conditions}, indent=None)


def task_scores(result: dict[str, Any], conditions: dict[str, Any]) -> dict[Key, float]:
    run, found = result["lm_eval"], {}
    asked = {  # lm-eval's hashes of each prompt, with its demonstrations, and of its answer
        task: digest(sorted([e.get("prompt_hash"), e.get("target_hash")] for e in samples))
        for task, samples in run["samples"].items()
    }
    in_mean = [name.split()[0] for name, entry in result["scores"].items() if entry.get("in_mean")]
    for name, entry in result["scores"].items():
        tasks = in_mean if name.startswith("mean of ") else [name.split()[0]]
        while groups := [task for task in tasks if run.get("group_subtasks", {}).get(task)]:
            members = [member for group in groups for member in run["group_subtasks"][group]]
            tasks = [task for task in tasks if task not in groups] + members
        shots = sorted({run["n-shot"].get(task) or 0 for task in tasks})
        how = [f"first {run['config']['limit']}"] if run["config"]["limit"] else []
        how += [f"{'/'.join(map(str, shots))}-shot"] if any(shots) else []
        how += [conditions["dtype"]] if conditions.get("dtype", "float32") != "float32" else []
        how += [f"block_size {conditions['block_size']}"] if "block_size" in conditions else []
        label = f"{name} ({', '.join(how)})" if how else name
        found[label, digest({task: asked.get(task) for task in tasks})] = entry["score"]
    return found


def of_corpora(row: dict[str, Any]) -> dict[Key, float]:
    """Bits per byte and val_datasets, from a run's last row of metrics.jsonl."""
    found = {}
    for key, value in row.items():
        kind, slash, corpus = key.partition("/")
        if kind == "val_bpb" or (kind == "val_loss" and corpus):
            label = "bits per byte" if kind == "val_bpb" else "loss"
            label += f" on {corpus}" if corpus else ""
            found[label, row[f"val_hash{slash}{corpus}"]] = value
    return found


def read(run: Path, step: int) -> dict[Key, float]:
    """What the commands in eval/ have found for the weights of one step."""
    found: dict[Key, float] = {}
    for stored in filter(None, map(read_json, files(run, "tasks", step))):
        found |= task_scores(stored["result"], stored.get("conditions", {}))
    for stored in filter(None, map(read_json, files(run, "similarity", step))):
        for name in ("cos_y_v", "cos_out_v"):
            values = [v for layer in stored["result"].get(name, {}).values() for v in layer or ()]
            if values and None not in values:
                found[name, digest(stored.get("conditions"))] = float(np.mean(values))
    for name in ("hallucination", "quantise", "needles", "manyshot", "bleu"):
        for stored in filter(None, map(read_json, files(run, name, step))):
            for label, value in stored["result"]["scores"].items():
                found[label, digest(stored["conditions"])] = value
    return found
