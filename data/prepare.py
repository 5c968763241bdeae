"""Tokenise into the cache what a run will read, so that it needs no network and waits for nothing.

    python data/prepare.py config/xsa_1p4b.py --cache_gb=220 --data_workers=16

Takes the same arguments as train.py. Interrupt it at any time: the same command goes on.
"""

import sys
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

if not __package__:  # run by path: use this clone, not an installed copy
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from xsagpt.configurator import Settings
from xsagpt.corpus.index import open_index, pin_revision
from xsagpt.corpus.shards import Corpus
from xsagpt.settings.arguments import read_arguments
from xsagpt.system import cli
from xsagpt.system.console import UserError, notice, progress
from xsagpt.tasks.choose import task_of
from xsagpt.tasks.text import Text
from xsagpt.training.resolve import settle


def prepare(corpus: Corpus, s: Settings) -> None:
    """Units in the order of the run's first pass, until it has enough or the cache is full."""
    shards = [("val", n) for n in corpus.scored]
    shards += [("train", n) for n in range(corpus.n_shards["train"])]
    needed = s.step_tokens * s.max_iters + s.step_tokens
    seen: dict[int, int] = {}  # tokens of each unit
    cached = trained = 0.0
    start = time.time() - 2  # a file's time can be coarser than the clock

    for split, number in progress(shards, "tokenising shards"):
        units = corpus.shard_units(split, number)
        new = [unit for unit in units if unit not in seen]
        if cached + sum(map(corpus.cache_bytes, new)) > s.cache_gb * 1e9:
            notice(
                f"cache_gb={s.cache_gb} is full, so the run will tokenise the rest as it goes. "
                "Raise it, here and for the run, to prepare more."
            )
            break
        seen.update(zip(new, corpus.pool.map(corpus.unit_length, new), strict=True))
        cached += sum(corpus.width * seen[unit] for unit in new if corpus.cache_bytes(unit))
        corpus.cache.evict(s.cache_gb * 1e9, spare_since=start)
        if split == "train":  # a shard's last, short sequence is not used
            trained += sum(seen[u] * (1 - corpus.held.get(u, 0)) for u in units) - s.block_size
        if trained >= needed:
            break
    print(
        f"{s.dataset}: {sum(seen.values()):,} {s.tokenizer_name} tokens are ready, "
        f"in {len(seen):,} of {len(corpus.units):,} units; "
        f"{cached / 1e9:.2f} GB in {corpus.cache.bounded}"
    )


def main(argv: Sequence[str]) -> None:
    s = settle(read_arguments(Settings, argv, __doc__))
    if task_of(s) is not Text:
        raise UserError(f"dataset={s.dataset}: only a language model's text is prepared ahead")
    with closing(Corpus(open_index(s, pin_revision(s)), s)) as corpus:
        print(corpus.describe(), flush=True)
        prepare(corpus, s)


if __name__ == "__main__":
    cli.run(main)
