"""The ways in which releases up to 0.3 may have read a data set.

They guessed which files to read, and which of them to hold out. A run that began then has the
fingerprint of the result, so it goes on with whichever way gives that fingerprint again.
"""

from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path

from xsagpt.corpus.formats import KINDS, suffix
from xsagpt.corpus.sources import kind_of
from xsagpt.corpus.splits import labels, name_parts, named_splits
from xsagpt.corpus.stdlib import stdlib_files

TRIALS = 1024  # of splits
NOTE = "this run keeps the batches of the release that began it, with any copies of held-out text"


def readings(dataset: str, paths: list[Path]) -> Iterator[tuple[list[Path], str]]:
    """(the files, the dialect of those that are TSV)"""
    if dataset == "stdlib":
        paths = stdlib_files(tables=True)
    tokens = [path for path in paths if kind_of(path.name) == "tokens"]
    no_tables = [path for path in paths if suffix(path.name) in KINDS]
    for chosen in filter(None, [tokens, no_tables, paths]):
        yield chosen, "unquoted tsv"
        if any(kind_of(path.name) == "tsv" for path in chosen):
            yield chosen, "quoted tsv"


def splits(names: list[str]) -> Iterator[list[str | None]]:
    """Files whose names have the same words went the same way."""
    yield named_splits(names)
    words = [frozenset(set().union(*parts)) for parts in name_parts(names)]
    choices = {own: [None, *labels(set(own))] for own in words if set(labels(set(own))) - {"train"}}
    for choice in islice(product(*choices.values()), TRIALS):
        yield list(map(dict(zip(choices, choice, strict=True)).get, words))
