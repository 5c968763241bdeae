"""What a report's runs were: their data, network, recipe and length."""

from xsagpt.runs.record import OWN_INIT
from xsagpt.study.comparison import Comparison, by_place
from xsagpt.study.results import Run
from xsagpt.study.tuning import spelled
from xsagpt.translation.settings import TranslationSettings

# These have a place of their own in `describe`, or in the report's tables.
SHAPE = ("n_layer", "n_embd", "n_head", "head_dim", "block_size")
OPTIMISER = ("optimizer", "learning_rate", "schedule", "warmup_iters", "tokens_per_step")
SHOWN = (*SHAPE, *OPTIMISER, "tokenizer", "seed", "eval_tokens", "final_eval_tokens", "dtype")


def other_settings(run: Run) -> str:
    """Those that matter, and that train.py would not have chosen itself."""
    s = run.settings
    defaults = vars(TranslationSettings()) | {
        "lr_decay_iters": s["max_iters"],
        "min_lr": s["learning_rate"] / 10,
    }
    names = [
        n for n in TranslationSettings.with_role("experiment", "recipe") if n in s.keys() - SHOWN
    ]
    return spelled({name: s[name] for name in names if s[name] != defaults[name]}) or "none"


def describe(run: Run) -> dict[str, str]:
    s, record, steps, tokens = run.settings, run.record, run.steps, run.tokens
    passes = f", read {run.passes} times" if run.passes > 1 else ""
    rate = "tuned" if "learning_rate" in (run.tuning or {}).get("best", ()) else s["learning_rate"]
    schedule = f"{s['schedule']} schedule" if s["decay_lr"] else "constant"
    warm_up = f", {s['warmup_iters']:,} steps of warm-up" if s["decay_lr"] else ""
    return {
        "Data": f"{s['dataset']}{passes}; tokenizer: {s['tokenizer']}",
        "Network": f"{s['n_layer']} layer(s) of width {s['n_embd']}, {s['n_head']} head(s) of "
        f"{s['head_dim']}, a context of {s['block_size']:,} tokens",
        "Initial weights": "random" if s["init_from"] in OWN_INIT else s["init_from"],
        "Training": f"{steps:,} steps of {s['tokens_per_step']:,} tokens, {tokens:,} in all",
        "Optimiser": f"{s['optimizer']}; learning rate: {rate}, {schedule}{warm_up}",
        "Other settings that are not the defaults": other_settings(run),
        "Final loss": f"on {run.final_tokens:,} held-out tokens",
        "Machine": f"{record['processes']} x {record['device']}, {s['dtype']}, "
        f"torch {record['versions']['torch']}",
    }


def of_baselines(comparisons: list[Comparison]) -> list[list[str]]:
    """A table. What differs between the conditions has a row for each."""
    each = {where: describe(group[0].pairs[0][1]) for where, group in by_place(comparisons).items()}
    rows = [["", comparisons[0].baseline]]
    for name, first in next(iter(each.values())).items():
        if all(facts[name] == first for facts in each.values()):
            rows.append([name, first])
        else:
            rows += [[f"{name}, at {where}", facts[name]] for where, facts in each.items()]
    return rows
