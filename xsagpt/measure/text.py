"""The text that models are measured on, which none of the runs among them was trained on."""

import math
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any

import numpy as np
import torch

from xsagpt.configurator import Settings
from xsagpt.corpus.index import open_index, pin_revision
from xsagpt.corpus.overlap import HeldText, exact
from xsagpt.corpus.shards import Corpus
from xsagpt.corpus.stored import run_corpus
from xsagpt.system.console import UserError, notice, progress, waiting
from xsagpt.system.files import digest
from xsagpt.weights.load import SavedModel

Reader = Callable[[Corpus], np.ndarray]  # rows of what it holds out
SHARED = 0.01  # of the held-out text: a few short documents, such as a licence, are everywhere


def check_unseen(scored: Corpus, run: SavedModel) -> None:
    """Other data than a run's may have copies of its text. This reads the shards that it trained
    on, if they are on this machine."""
    names = ("seed", "tokens_per_step", "gradient_accumulation_steps", "batch_size")
    pace = {name: run.record["settings"][name] for name in names}
    try:
        local = not run.record["data"]["hub"]
        own = run_corpus(run.record, cache_dir=run.cache_dir, **pace) if local else None
    except UserError:
        own = None
    if not own:
        return
    held, size, copies = HeldText(scored.held_text.eot), 0, {}
    for text in scored.excerpts("val", scored.scored):
        held.add(text, own=False)
        size += text.stop - text.start
    with closing(own):
        if not own.index.earlier:
            own.keep_out(own)
        epochs = (run.step or 0) * own.s.step_tokens / own.training_tokens()
        shards = range(own.n_shards["train"])[: math.ceil(epochs * own.n_shards["train"]) + 1]
        for text in own.excerpts("train", progress(shards, "looking for copies")):
            for start, stop in {*held.copies(text)} - {*own.held_text.copies(text)}:
                copies[exact(text.tokens, start + 1, stop)] = stop - start
            if sum(copies.values()) > SHARED * size:
                raise UserError(
                    f"{run.name} was trained on some of {scored.s.dataset}. Measure it alone and "
                    "without --dataset, which gives the text that it held out."
                )


@waiting("reading the held-out text")
def read_text(
    sources: Iterable[SavedModel], dataset: str | None, length: int, read: Reader, **how: Any
) -> dict[SavedModel, torch.Tensor]:
    """Each model's rows of `dataset`, or of the first run's data. A run's own data, however it is
    spelled, is opened as the run opened it, so that the same text is held out. `how` are settings
    for reading other data."""
    sources = list(sources)
    runs = [source for source in sources if source.record]
    if not (dataset or runs):
        raise UserError("name the text to measure on with --dataset, such as --dataset=fineweb10b")
    dataset, rows = dataset or runs[0].record["settings"]["dataset"], {}

    def as_held_out_by(run: SavedModel, source: SavedModel) -> Corpus | None:
        changes = {"tokenizer": source.tokenizer, "block_size": length, "cache_dir": run.cache_dir}
        return run_corpus(run.record, dataset, **changes)

    for run in runs:
        if own := as_held_out_by(run, run):
            with closing(own):
                rows[run] = read(own)
    owners = list(rows)
    for source in (source for source in sources if source not in owners):
        if not (corpus := as_held_out_by(owners[0], source) if owners else None):
            cache = next((m.cache_dir for m in (source, *runs) if m.cache_dir), None)
            s = Settings(
                dataset=dataset,
                tokenizer=source.tokenizer,
                block_size=length,
                cache_dir=cache,
                **how,
            )
            corpus = Corpus(open_index(s, pin_revision(s), training=False), s)
        with closing(corpus):
            if source.record:
                check_unseen(corpus, source)
            rows[source] = read(corpus)
    first: dict[str, SavedModel] = {}
    for source, own_rows in rows.items():
        other = first.setdefault(source.codec.name, source)
        if not np.array_equal(own_rows, rows[other]):
            raise UserError(
                f"{other.name} and {source.name} held out different parts of {dataset}. Measure "
                "each alone, or give a --dataset that neither was trained on."
            )
        source.conditions["tokens"] = digest(own_rows.tolist())
    return {source: torch.from_numpy(own.astype(np.int64)) for source, own in rows.items()}


def held_out(
    sources: Iterable[SavedModel], dataset: str | None, length: int, samples: int
) -> dict[SavedModel, torch.Tensor]:
    """(samples or fewer, length) for each model."""
    if length < 2:
        raise UserError(f"length={length} gives no pair of positions")
    found = read_text(
        sources, dataset, length, lambda corpus: corpus.validation(samples * length)[:, :-1]
    )
    if (fewest := min(map(len, found.values()))) < samples:
        notice(f"only {fewest} sequences of {length} tokens are held out")
    return found
