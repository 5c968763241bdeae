"""HellaSwag and loss with the attention logits rounded to few bits (Differential Transformer).

python eval/quantise.py out/sa out/diff
python eval/quantise.py gpt2 --dataset=fineweb10b --bits=8,4 --limit=200
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

if not __package__:  # run by path: use this clone, not an installed copy
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from torch import Tensor

from xsagpt.measure import intervals
from xsagpt.measure.probes import watching
from xsagpt.measure.runner import Runner, TextOptions, keep_with_run, print_rows, require
from xsagpt.measure.text import held_out
from xsagpt.model import GPT
from xsagpt.net import ops
from xsagpt.net.portable import portable
from xsagpt.net.rules import Rules
from xsagpt.system import cli
from xsagpt.system.console import UserError, progress
from xsagpt.system.files import digest
from xsagpt.weights.load import SavedModel

FULL = "all"  # bits
Result = dict[str, dict[str, list[float]]]  # bits -> "loss" and "task" -> a value for each example


@dataclass(kw_only=True)
class QuantiseOptions(TextOptions):
    bits: tuple[int, ...] = (8, 6, 4)  # of each logit, its sign included
    task: str | None = "hellaswag"  # one of lm-eval's with an accuracy; None: the loss alone
    limit: int | None = 1000  # examples of the task; None: all
    task_data: str | None = None  # a folder of <task>/<split>.jsonl.gz, for use with no network

    def check(self) -> None:
        super().check()
        if not all(2 <= bits <= 24 for bits in self.bits):
            raise ValueError(f"bits={self.bits} must lie in 2..24")


def rounded(logits: Tensor, seen: Tensor, bits: int) -> Tensor:
    """(..., keys). The scale comes from the keys that one query sees: one for a whole map would
    let later tokens, or another sequence, change an earlier prediction."""
    largest = logits.where(seen, 0).abs().amax(-1, keepdim=True)
    step = largest.where(largest > 0, 1) / (2 ** (bits - 1) - 1)
    return step * (logits / step).round()


def attention(bits: int, q: Tensor, k: Tensor, v: Tensor, rules: Rules, p: float) -> Tensor:
    """A back end that rounds q.k / sqrt(D). What a variant adds to that is added afterwards."""

    def score(logits: Tensor, *indices: Tensor) -> Tensor:
        logits = rounded(logits, rules.mask.sees(*indices), bits)
        return logits if rules.score is None else rules.score(logits, *indices)

    # The portable path hands `score` whole rows.
    changed = Rules(rules.mask, score, rules.weigh, rules.kept_share)
    return ops.keep_share(*portable(q, k, v, changed, p), changed)


@contextmanager
def quantised(model: GPT, bits: int) -> Iterator[None]:
    backends = model.backends
    model.backends = [partial(attention, bits)] * len(backends)
    try:
        yield
    finally:
        model.backends = backends


def measurable(model: GPT, row: Tensor) -> bool:
    """False if a layer computes its weights itself, so that nothing there would be rounded."""
    layers: list[bool] = []
    with watching(model, lambda seen: layers.append(bool(seen.maps))):
        model.hidden(row)
    return len(layers) == model.config.n_layer and all(layers)


def task_scorer(s: QuantiseOptions) -> Callable[[GPT, SavedModel], list[float]]:
    """Loads the task. The function gives 1 or 0 for each example."""
    require("lm_eval", "eval", "--task=None measures the loss alone.")
    from xsagpt.measure.harness import evaluate, load_tasks

    manager, tasks = load_tasks([str(s.task)], s.task_data)
    metrics = tasks[0].aggregation() if hasattr(tasks[0], "aggregation") else {}
    if len(tasks) > 1 or not (usable := [m for m in ("acc_norm", "acc") if m in metrics]):
        raise UserError(f"task={s.task} is not a single task with an accuracy")

    def score(model: GPT, source: SavedModel) -> list[float]:
        found = evaluate(model, source, manager, tasks, limit=s.limit, bootstrap_iters=0)
        (examples,) = found["samples"].values()
        examples = sorted(examples, key=lambda example: example["doc_id"])
        source.conditions["examples"] = digest([example["doc_hash"] for example in examples])
        return [float(example[usable[0]]) for example in examples]

    return score


def scores_of(result: Result, task: str | None) -> dict[str, float]:
    """For the report."""
    found = {}
    for bits, own in result.items():
        found[f"loss, logits in {bits} bits"] = fmean(own["loss"])
        if task:
            name = f"{task} (first {len(own['task'])}), logits in {bits} bits"
            found[name] = 100 * fmean(own["task"])
    return found


def show(results: dict[str, Result], s: QuantiseOptions, length: int) -> None:
    measured = {label: result for label, result in results.items() if result}
    first, rows = next(iter(measured), ""), []
    for label, result in results.items():
        if not result:
            rows.append({"model": label, "bits": "", "loss": "not measurable"})
        for bits, own in result.items():
            row = {"model": label, "bits": bits, "loss": f"{fmean(own['loss']):.4f}"}
            row["loss against all bits"] = intervals.mean_gain(own["loss"], result[FULL]["loss"])
            if s.task:
                hits = own["task"]
                row[s.task] = intervals.share(hits)
                row["against all bits"] = intervals.share_gain(hits, result[FULL]["task"])
                row[f"against {first}"] = intervals.share_gain(hits, measured[first][bits]["task"])
            rows.append(row)
    print_rows(rows)
    if measured:
        own = measured[first][FULL]
        task = f"; {s.task} in % on {len(own['task'])} examples" if s.task else ""
        print(f"Loss on {len(own['loss'])} sequences of {length} tokens{task}. 95% intervals.")
        print("A loss is per token, so it compares only between models of one tokenizer.")


def main(argv: Sequence[str]) -> None:
    run = Runner(QuantiseOptions, argv, __doc__)
    s, length = run.s, run.length(run.s.length)
    text = held_out(run.sources.values(), s.dataset, length, s.samples)
    score_task = task_scorer(s) if s.task else None

    def measure(model: GPT, source: SavedModel) -> Result:
        rows = text[source].to(run.device)
        result: Result = {}
        if not measurable(model, rows[:1, :32]):
            return result
        for bits in progress([0, *sorted({*s.bits}, reverse=True)], "widths"):
            with quantised(model, bits) if bits else nullcontext():
                each = progress(rows.split(1), "scoring")
                losses = [model(row[:, :-1], row[:, 1:])[1].item() for row in each]
                own = result[str(bits or FULL)] = {"loss": losses}
                if score_task:
                    own["task"] = score_task(model, source)
        keep_with_run(source, "quantise", {"scores": scores_of(result, s.task), "bits": result})
        return result

    show(run.each(measure), s, length)


if __name__ == "__main__":
    cli.run(main)
