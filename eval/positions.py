"""Loss by position within long documents: does more context keep helping?

python eval/positions.py out/sa out/diff --dataset=books.jsonl

Of a run's own data, only what it held out is read. Documents must be longer than `length`.
"""

import itertools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

if not __package__:  # run by path: use this clone, not an installed copy
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import numpy as np
import torch
import torch.nn.functional as F

from xsagpt.corpus.shards import Corpus
from xsagpt.measure.runner import Runner, TextOptions
from xsagpt.measure.text import read_text
from xsagpt.model import GPT
from xsagpt.study import plots
from xsagpt.system import cli
from xsagpt.system.console import UserError, progress, table


@dataclass(kw_only=True)
class PositionOptions(TextOptions):
    text_column: str | None = None  # as in training
    document_separator: str | None = None  # as in training
    samples: int = 64  # windows, spread over the documents
    plot: str = "out/eval/positions.png"  # where the plot goes


def windows(length: int, samples: int, corpus: Corpus) -> np.ndarray:
    """(samples or fewer, length + 1), none crossing a document's end, evenly spaced in each."""
    texts = corpus.held_out_documents()
    long = list(itertools.islice((text for text in texts if len(text) > length), samples))
    if not long:
        raise UserError(
            f"{corpus.s.dataset} has no held-out document of more than {length} "
            "tokens. Lower --length, or give longer ones with --dataset."
        )
    found = []
    for i, document in enumerate(long):
        fit = (len(document) - 1) // length
        count = min(fit, len(range(i, samples, len(long))))
        found += [document[n * fit // count * length :][: length + 1] for n in range(count)]
    return np.stack(found)


def losses(model: GPT, rows: torch.Tensor) -> list[float]:
    total = torch.zeros(rows.size(1) - 1, dtype=torch.float64)
    for row in progress(rows.to(model.lm_head.weight.device), "scoring"):
        parts = zip(model.hidden(row[None, :-1])[0].split(512), row[1:].split(512), strict=True)
        each = [F.cross_entropy(model.logits(x).float(), t, reduction="none") for x, t in parts]
        total += torch.cat(each).cpu()
    return (total / len(rows)).tolist()


def main(argv: Sequence[str]) -> None:
    run = Runner(PositionOptions, argv, __doc__)
    s, sources, length = run.s, run.sources.values(), run.length(run.s.length)
    if len({source.codec.name for source in sources}) > 1:
        raise UserError("losses per token of different tokenizers do not compare. Measure apart.")
    how: dict[str, Any] = {"text_column": s.text_column, "document_separator": s.document_separator}
    how |= {"val_fraction": 1 - 1e-12, "named_splits": False}  # other data is all held out
    text = read_text(sources, s.dataset, length, partial(windows, length, s.samples), **how)
    results = run.each(lambda model, source: losses(model, text[source]))
    ends = sorted({max(1, length >> i) for i in range(7)})
    bins = list(itertools.pairwise([0, *ends]))
    rows = [
        [label, *(f"{np.mean(loss[a:b]):.3f}" for a, b in [*bins, (0, length)])]
        for label, loss in results.items()
    ]
    print(table(["loss at positions", *(f"{a + 1}-{b}" for a, b in bins), "all"], rows))
    print(f"Over {min(map(len, text.values()))} windows of {length} tokens.")
    with plots.panels(s.plot, 1) as (ax,):
        x = np.arange(1, length + 1)
        for label, loss in results.items():
            ax.plot(x[ends[0] - 1 :], (np.cumsum(loss) / x)[ends[0] - 1 :], label=label)
        ax.set(xlabel="position", ylabel="running mean loss")
        plots.doubling_axis(ax, ends)


if __name__ == "__main__":
    cli.run(main)
