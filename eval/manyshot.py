"""Classification from more and more demonstrations, and how much their order matters.

python eval/manyshot.py out/sa out/diff --data=banking77 --classes=10

--data is a folder with train.jsonl and test.jsonl (or .gz), each with `text` and `label_text`.
"""

import itertools
import random
import sys
from collections import Counter
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

if not __package__:  # run by path: use this clone, not an installed copy
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from xsagpt.corpus.formats import clean
from xsagpt.measure import intervals
from xsagpt.measure.examples import read_split
from xsagpt.measure.generate import cache_for
from xsagpt.measure.runner import Options, Runner, keep_with_run, print_rows
from xsagpt.measure.scoring import next_logits
from xsagpt.model import GPT, LayerCache
from xsagpt.study import plots
from xsagpt.system import cli
from xsagpt.system.console import UserError, progress
from xsagpt.system.files import digest
from xsagpt.tokens.tokenizer import Tokenizer
from xsagpt.weights.load import SavedModel

Row = dict[str, Any]
Example = tuple[str, str]  # text, label


@dataclass(kw_only=True)
class ShotOptions(Options):
    data: str | None = None  # the folder of examples
    classes: int = 8  # a seeded choice of so many labels, or all if there are fewer
    shots: tuple[int, ...] | None = None  # demonstrations in all; None: doubling while they fit
    samples: int = 200  # test examples
    orders: int = 8  # permutations of the most demonstrations
    seed: int = 0  # of the classes, the examples and the orders
    plot: str = "out/eval/manyshot.png"  # where the plot goes


def read_examples(folder: str, split: str) -> list[Example]:
    examples = []
    for where, row in read_split(folder, split):
        for key in ("text", "label_text"):
            if not isinstance(row.get(key), str):
                raise UserError(f"{where} has no string named {key}")
        text, label = (clean(row[key])[0] for key in ("text", "label_text"))
        examples.append((" ".join(text.split()), label.replace("_", " ").strip()))
    return examples


def draw(s: ShotOptions) -> tuple[list[str], list[Example], list[Example]]:
    """(labels, demonstrations that go round the classes, test examples)"""
    if not (s.data and Path(s.data).expanduser().is_dir()):
        raise UserError("name a folder of examples with --data=FOLDER. See --help.")
    train, test = read_examples(s.data, "train"), read_examples(s.data, "test")
    labels, rng = sorted({e[1] for e in train} & {e[1] for e in test}), random.Random(s.seed)
    if min(len(labels), s.classes) < 2:
        raise UserError(f"{s.data} and classes={s.classes} leave fewer than two labels")
    labels = rng.sample(labels, min(s.classes, len(labels)))
    rng.shuffle(train), rng.shuffle(test)  # type: ignore[func-returns-value]
    by_class = [[example for example in train if example[1] == label] for label in labels]
    rounds = [e for turn in itertools.zip_longest(*by_class) for e in turn if e]
    return labels, rounds, [example for example in test if example[1] in labels][: s.samples]


def question(text: str) -> str:
    return f"Text: {text}\nLabel:"


def prompt(demonstrations: list[Example]) -> str:
    return "".join(f"{question(text)} {label}\n" for text, label in demonstrations)


def choose(
    model: GPT, new: list[int], options: dict[str, list[int]], cache: list[LayerCache]
) -> str:
    """Greedy decoding in which only tokens that continue some label are allowed."""
    place = 0
    while len(options) > 1:
        allowed = sorted({tokens[place] for tokens in options.values()})
        token = allowed[0]
        if len(allowed) > 1:
            token, new = allowed[int(next_logits(model, new, cache)[allowed].argmax())], []
        options = {label: tokens for label, tokens in options.items() if tokens[place] == token}
        new, place = [*new, token], place + 1
    return next(iter(options))


def answers(
    model: GPT, tokenizer: Tokenizer, labels: list[str], shown: list[Example], test: list[Example]
) -> list[bool]:
    """Whether each test example gets its label."""
    options = {label: tokenizer.encode(f" {label}\n", continued=True).tolist() for label in labels}
    context = [tokenizer.eot, *tokenizer.encode(prompt(shown)).tolist()]
    questions = [tokenizer.encode(question(text), continued=True).tolist() for text, _ in test]
    longest = max(map(len, questions)) + max(map(len, options.values()))
    cache = cache_for(model, len(context) + longest)
    next_logits(model, context, cache)
    return [
        choose(model, asked, options, deepcopy(cache)) == label  # so no question sees another
        for asked, (_, label) in zip(questions, test, strict=True)
    ]


def show(results: dict[str, Row], labels: list[str], test: list[Example]) -> None:
    (first, baseline), rows = next(iter(results.items())), []
    for i, shots in enumerate(baseline["shots"]):
        for label, r in results.items():
            row = {"model": label, "shots": shots, "accuracy": intervals.share(r["right"][i])}
            row[f"against {first}"] = intervals.share_gain(r["right"][i], baseline["right"][i])
            if shots == r["shots"][-1]:
                row["best - worst order"] = f"{100 * (max(r['orders']) - min(r['orders'])):.1f}"
            rows.append(row)
    print_rows(rows)
    commonest = max(Counter(label for _, label in test).values())
    print(
        f"In % on {len(test)} examples of {len(labels)} classes, with 95% intervals; "
        f"{len(baseline['orders'])} orders of the most shots.\nChance: {100 / len(labels):.1f} by "
        f"guessing, {100 * commonest / len(test):.1f} by always giving the commonest label."
    )


def main(argv: Sequence[str]) -> None:
    run = Runner(ShotOptions, argv, __doc__)
    s, (labels, pool, test), limit = run.s, draw(run.s), run.length(None)
    encoders = {source.tokenizer: source.codec.encode for source in run.sources.values()}

    def length(count: int) -> int:
        return max(
            1
            + len(encode(prompt(pool[:count])))
            + max(len(encode(question(text))) for text, _ in test)
            + max(len(encode(f" {label}\n")) for label in labels)
            for encode in encoders.values()
        )

    doubling = (2**i for i in range(len(pool).bit_length()))
    fitting = itertools.takewhile(lambda n: length(n) <= limit, doubling)
    shots = sorted({*(s.shots or fitting)}) or [1]
    if shots[-1] > len(pool):
        raise UserError(f"shots={shots[-1]}, but these classes have {len(pool)} demonstrations")
    run.length(length(shots[-1]))

    def measure(model: GPT, source: SavedModel) -> Row:
        tokenizer, rng = source.codec, random.Random(s.seed)
        lists = [rng.sample(pool[:n], n) for n in [*shots, *[shots[-1]] * (s.orders - 1)]]
        right = [
            answers(model, tokenizer, labels, shown, test) for shown in progress(lists, "shots")
        ]
        found, last = list(map(fmean, right)), len(shots) - 1
        result: Row = {"shots": shots, "accuracy": found[: last + 1], "orders": found[last:]}
        result["right"] = right[: last + 1]
        source.conditions["examples"] = digest([labels, lists, test])
        name = f"{Path(str(s.data)).absolute().name}, {shots[-1]} shot(s)"
        scores = {name: 100 * fmean(found[last:])}
        scores[f"{name}, best - worst order"] = 100 * (max(found[last:]) - min(found[last:]))
        keep_with_run(source, "manyshot", result | {"scores": scores})
        return result

    about = {"labels": labels, "examples": len(test)}
    results = run.each(measure, as_json=lambda results: about | {"models": results})
    show(results, labels, test)
    with plots.panels(s.plot, 2) as (left, right):
        for label, r in results.items():
            left.plot(shots, r["accuracy"], "o-", label=label)
            right.plot(range(1, s.orders + 1), r["orders"], "o")
        for ax, name in ((left, "demonstrations"), (right, f"order of {shots[-1]} shot(s)")):
            ax.axhline(1 / len(labels), color="grey", linestyle=":", label="chance")
            ax.set(xlabel=name, ylabel="accuracy", ylim=(0, 1))
        plots.doubling_axis(left, shots)
        right.locator_params(axis="x", integer=True)


if __name__ == "__main__":
    cli.run(main)
