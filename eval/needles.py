"""Retrieval of numbers hidden in filler text, by depth and length (Differential Transformer).

python eval/needles.py out/sa out/diff --needles=4 --asked=2
python eval/needles.py gpt2 --dataset=fineweb10b --lengths=256,1024 --samples=20
"""

import random
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

if not __package__:  # run by path: use this clone, not an installed copy
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import torch

from xsagpt.measure import intervals
from xsagpt.measure.generate import cache_for
from xsagpt.measure.probes import attention_shares, watching
from xsagpt.measure.runner import Options, Runner, keep_with_run, print_rows
from xsagpt.measure.scoring import next_logits
from xsagpt.measure.text import held_out
from xsagpt.model import GPT
from xsagpt.study import plots
from xsagpt.system import cli
from xsagpt.system.console import UserError, progress
from xsagpt.system.files import digest
from xsagpt.tokens.tokenizer import Tokenizer
from xsagpt.weights.load import SavedModel

CITIES = """Paris Tokyo Cairo Lima Oslo Delhi Rome Seoul Berlin Madrid Boston Dublin Vienna Sydney
    Moscow Athens""".split()  # noqa: SIM905
DEPTHS = (0, 25, 50, 75, 100)
ANSWER, FILLER, OTHER = range(3)
ANSWER_TOKENS = 6  # a space, four digits and one more, even as bytes
OUTCOMES = ("right", "another needle's", "in the filler", "nowhere", "no number")
SHARES = {"attention on answer": ANSWER, "on filler": FILLER}


@dataclass(kw_only=True)
class NeedleOptions(Options):
    dataset: str | None = None  # the filler, as in training; None: that of the first run given
    lengths: tuple[int, ...] | None = None  # None: a quarter, a half and all of block_size
    needles: int = 4  # city and number sentences in each context
    asked: int = 2  # of those, placed at the depth and asked for
    samples: int = 50  # contexts in each cell
    seed: int = 0  # of the needles and their places
    plot: str = "out/eval/needles.png"  # where the heat maps go

    def check(self) -> None:
        super().check()
        if not self.asked <= self.needles <= len(CITIES):
            raise ValueError(f"need asked={self.asked} <= needles={self.needles} <= {len(CITIES)}")


def stem(city: str) -> str:
    return f"\nThe number of {city} is"


def encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, continued=True).tolist()


def room_needed(tokenizer: Tokenizer, needles: int) -> int:
    longest = max(len(encode(tokenizer, stem(city))) for city in CITIES)
    return (needles + 1) * (longest + ANSWER_TOKENS + 1) + len(DEPTHS)


def haystack(
    tokenizer: Tokenizer,
    filler: list[int],
    numbers: dict[str, str],
    asked: int,
    depth: int,
    rng: random.Random,
) -> list[tuple[int, str | None]]:
    """As long as `filler`, less the room for a question: each token, and the needle it is in."""
    needles = {city: encode(tokenizer, f"{stem(city)} {n}.\n") for city, n in numbers.items()}
    question = max(len(encode(tokenizer, stem(city))) for city in numbers) + ANSWER_TOKENS
    size = len(filler) - question - sum(map(len, needles.values()))
    places = [round(size * depth / 100)] * asked + [
        rng.randint(0, size) for _ in range(len(numbers) - asked)
    ]
    context: list[tuple[int, str | None]] = [(token, None) for token in filler[:size]]
    for place, city in sorted(zip(places, numbers, strict=True), reverse=True):
        context[place:place] = [(token, city) for token in needles[city]]
    return context


def outcome(reply: str, city: str, numbers: dict[str, str], text: str) -> str:
    if not (number := re.match(r"\s*(\d+)", reply)):
        return "no number"
    if number[1] in numbers.values():
        return "right" if number[1] == numbers[city] else "another needle's"
    return "in the filler" if number[1] in re.findall(r"\d+", text) else "nowhere"


def trial(
    model: GPT,
    tokenizer: Tokenizer,
    filler: list[int],
    depth: int,
    s: NeedleOptions,
    rng: random.Random,
) -> Iterator[tuple[str, list[float]]]:
    """For each question: the outcome, and the attention on its needle and on the filler. Only
    layers of Attention have such shares; if there is none, the list is empty."""
    values = map(str, rng.sample(range(1000, 10000), s.needles))
    numbers = dict(zip(rng.sample(CITIES, s.needles), values, strict=True))
    tokens, owners = zip(*haystack(tokenizer, filler, numbers, s.asked, depth, rng), strict=True)
    after_context = cache_for(model, len(filler))
    next_logits(model, tokens, after_context)
    for city in list(numbers)[: s.asked]:
        question = encode(tokenizer, stem(city))
        kinds = [ANSWER if owner == city else OTHER if owner else FILLER for owner in owners]
        spans = torch.tensor([OTHER] * model.config.n_sink + kinds + [OTHER] * len(question))
        shares: list[torch.Tensor] = []
        cache = deepcopy(after_context)  # so that no question sees another
        next_logits(model, question[:-1], cache)
        with watching(model, lambda seen: shares.append(attention_shares(seen, spans))):  # noqa: B023
            next_logits(model, question[-1:], deepcopy(cache))  # the probe writes to its cache
        reply = [int(next_logits(model, question[-1:], cache).argmax())]
        while len(reply) < ANSWER_TOKENS and re.fullmatch(r"\s*\d*", tokenizer.decode(reply)):
            reply.append(int(next_logits(model, reply[-1:], cache).argmax()))
        verdict = outcome(tokenizer.decode(reply), city, numbers, tokenizer.decode(tokens))
        yield verdict, torch.stack(shares).mean(0).tolist() if shares else []


def right_at(cells: list[dict[str, Any]], length: int) -> list[float]:
    """A value for each context, since the questions about one are not independent."""
    return [x for cell in cells if cell["length"] == length for x in cell["right by context"]]


def show(results: dict[str, list[dict[str, Any]]], lengths: list[int], s: NeedleOptions) -> None:
    first, rows = next(iter(results)), []
    for length in lengths:
        right = {label: right_at(cells, length) for label, cells in results.items()}
        for label, cells in results.items():
            own = [cell for cell in cells if cell["length"] == length]
            row = {"model": label, "length": length, "right, %": intervals.share(right[label])}
            row[f"against {first}"] = intervals.share_gain(right[label], right[first])
            row["right at depth 0-100%"] = " ".join(f"{cell['right']:.2f}" for cell in own)
            for name in (*OUTCOMES[1:], *SHARES):
                values = [cell[name] for cell in own]
                row[name] = "not measurable" if None in values else f"{fmean(values):.3f}"
            rows.append(row)
    print_rows(rows)
    print(f"{len(right[first])} contexts a length, with 95% intervals over them.")
    print(
        f"Chance: {1 / s.needles:.0%} by copying any needle, 0.01% by guessing.\n"
        "'nowhere' measures hallucination with no judge. It is not the paper's measure.\n"
        "Attention is a mean over the layers of softmax attention."
    )
    with plots.panels(s.plot, len(results)) as axes:
        for ax, (label, cells) in zip(axes, results.items(), strict=True):
            grid = torch.tensor([cell["right"] for cell in cells]).view(len(lengths), -1).T.tolist()
            image = ax.imshow(grid, vmin=0, vmax=1, aspect="auto", cmap="Blues")
            for y, line in enumerate(grid):
                for x, value in enumerate(line):
                    ink = "white" if value > 0.6 else "black"
                    ax.text(x, y, f"{value:.2f}", ha="center", va="center", c=ink)
            ax.set(title=label, xlabel="length", ylabel="depth, %")
            ax.set_xticks(range(len(lengths)), lengths), ax.set_yticks(range(len(DEPTHS)), DEPTHS)
        ax.figure.colorbar(image, ax=axes, label=f"right, {s.asked} of {s.needles} needles asked")


def main(argv: Sequence[str]) -> None:
    run = Runner(NeedleOptions, argv, __doc__)
    s, sources = run.s, run.sources
    longest = run.length(max(s.lengths) if s.lengths else None)
    needed = max(room_needed(source.codec, s.needles) for source in sources.values())
    lengths = sorted(
        {*(s.lengths or [n for n in (longest // 4, longest // 2) if n >= needed]), longest}
    )
    if lengths[0] < needed:
        raise UserError(
            f"needles={s.needles} take a length of {needed}, not {lengths[0]}. Hide fewer."
        )
    if min(source.config.head_size for source in sources.values()) < 4:
        raise UserError("measuring where attention goes needs head_dim of at least 4")
    text = held_out(sources.values(), s.dataset, longest, s.samples)

    def measure(model: GPT, source: SavedModel) -> list[dict[str, Any]]:
        tokenizer, fillers, cells = source.codec, text[source].tolist(), []
        for length, depth in progress([(n, d) for n in lengths for d in DEPTHS], "needles"):
            rng = random.Random(f"{s.seed} {length} {depth}")
            texts = (fillers[i % len(fillers)][:length] for i in range(s.samples))
            contexts = [list(trial(model, tokenizer, text, depth, s, rng)) for text in texts]
            trials = [question for context in contexts for question in context]
            counts = Counter(verdict for verdict, _ in trials)
            cell: dict[str, Any] = {"length": length, "depth": depth}
            cell |= {name: counts[name] / len(trials) for name in OUTCOMES}
            for name, kind in SHARES.items():
                cell[name] = fmean(own[kind] for _, own in trials) if trials[0][1] else None
            by_context = [fmean(verdict == "right" for verdict, _ in own) for own in contexts]
            cells.append(cell | {"right by context": by_context})
        source.conditions["needles"] = digest([s.needles, s.asked, s.samples, s.seed])
        scores = {
            f"needles ({s.asked} of {s.needles}, length {n})": 100 * fmean(right_at(cells, n))
            for n in lengths
        }
        keep_with_run(source, "needles", {"scores": scores, "cells": cells})
        return cells

    show(run.each(measure), lengths, s)


if __name__ == "__main__":
    cli.run(main)
