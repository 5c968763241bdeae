"""Loss by position within long documents: does more context keep helping?

python eval/positions.py out/sa out/diff --dataset=books.jsonl

Give documents that the models were not trained on, each at least `length` tokens long.
"""

import itertools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

if not __package__:  # run by path: use this clone, not an installed copy
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import numpy as np
import torch
import torch.nn.functional as F

from xsagpt import cli, plots
from xsagpt.arguments import read_model_arguments
from xsagpt.console import UserError, notice, progress, table
from xsagpt.corpus.shards import Corpus
from xsagpt.files import save_json
from xsagpt.measure import models
from xsagpt.model import GPT
from xsagpt.overwriting import check_outputs
from xsagpt.weights.load import SavedModel

SEARCHED_UNITS = 1000  # about a gigabyte of text


@dataclass(kw_only=True)
class PositionOptions(models.TextOptions):
    dataset: str | None = None  # long documents, in any form that training reads
    text_column: str | None = None  # as in training
    document_separator: str | None = None  # as in training
    samples: int = 64  # windows, spread over the documents
    plot: str = "out/eval/positions.png"  # where the plot goes


def documents(corpus: Corpus) -> Iterator[np.ndarray]:
    pieces: list[np.ndarray] = []
    for unit in range(min(len(corpus.units), SEARCHED_UNITS)):
        span = corpus.open_unit(unit)
        with span.file:
            tokens = span.read(0, span.length)
        ends: Any = (
            [] if corpus.tokenizer.alphabet else np.flatnonzero(tokens == corpus.tokenizer.eot)
        )
        first, *rest = np.split(tokens, ends)
        pieces.append(first)
        for piece in rest:
            yield np.concatenate(pieces)
            pieces = [piece]
    yield np.concatenate(pieces)


def windows(corpus: Corpus, length: int, samples: int) -> torch.Tensor:
    """(samples or fewer, length + 1), none crossing a document's end, evenly spaced in each."""
    long = list(itertools.islice((d for d in documents(corpus) if len(d) > length), samples))
    if not long:
        raise UserError(f"{corpus.s.dataset} has no document of more than {length} tokens")
    found = []
    for i, document in enumerate(long):
        fit = (len(document) - 1) // length
        count = min(fit, len(range(i, samples, len(long))))
        found += [document[n * fit // count * length :][: length + 1] for n in range(count)]
    if len(found) < samples:
        notice(f"{corpus.s.dataset} gives only {len(found)} windows of {length} tokens")
    return torch.from_numpy(np.stack(found).astype(np.int64))


def losses(model: GPT, rows: torch.Tensor) -> list[float]:
    total = torch.zeros(rows.size(1) - 1, dtype=torch.float64)
    for row in progress(rows.to(model.lm_head.weight.device), "scoring"):
        parts = zip(model.hidden(row[None, :-1])[0].split(512), row[1:].split(512), strict=True)
        each = [F.cross_entropy(model.logits(x).float(), t, reduction="none") for x, t in parts]
        total += torch.cat(each).cpu()
    return (total / len(rows)).tolist()


def main(argv: Sequence[str]) -> None:
    names, s = read_model_arguments(PositionOptions, argv, __doc__)
    check_outputs(names, s)
    sources = models.open_sources(names, s, s.plot)
    length = models.context(sources, s.length)
    if not s.dataset:
        raise UserError("name the long documents with --dataset. See --help.")
    if len({source.tokenizer for source in sources.values()}) > 1:
        notice("these models have different tokenizers, so their losses cannot be compared")

    data = {name: getattr(s, name) for name in ("dataset", "text_column", "document_separator")}

    def measure(model: GPT, source: SavedModel) -> list[float]:
        with models.open_corpus(data, source, length) as corpus:
            return losses(model, windows(corpus, length, s.samples))

    results = models.each(sources, s, measure)
    save_json(s.json, results)
    ends = sorted({max(1, length >> i) for i in range(7)})
    bins = list(itertools.pairwise([0, *ends]))
    rows = [
        [label, *(f"{np.mean(loss[a:b]):.3f}" for a, b in [*bins, (0, length)])]
        for label, loss in results.items()
    ]
    print(table(["loss at positions", *(f"{a + 1}-{b}" for a, b in bins), "all"], rows))
    with plots.panels(s.plot, 1) as (ax,):
        x = np.arange(1, length + 1)
        for label, loss in results.items():
            ax.plot(x[ends[0] - 1 :], (np.cumsum(loss) / x)[ends[0] - 1 :], label=label)
        ax.set(xlabel="position", ylabel="running mean loss")
        plots.doubling_axis(ax, ends)


if __name__ == "__main__":
    cli.run(main)
