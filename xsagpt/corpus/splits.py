"""Which files are held out, going by their names."""

import os
import re
from collections import Counter
from functools import reduce
from operator import and_
from pathlib import PurePath

WORDS = {
    "train": {"train", "training", "trainset"},
    "val": {"val", "valid", "validation", "valset", "dev", "devset", "eval", "heldout", "holdout"},
    "test": {"test", "testing", "testset"},
}
SPLIT_WORDS = set().union(*WORDS.values())
NUMBERING = {"of", "part", "shard", "chunk"}  # as in val-00000-of-00002
UNCLEAR = "unclear"


def labels(words: set[str]) -> list[str]:
    return [split for split, own in WORDS.items() if own & words]


def words_in(name: str) -> list[str]:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall(r"[^\W\d_]+", re.sub(r"(held|hold)[ _-]out", r"\1out", name))


def split_in(name: str) -> str | None:
    return next(iter(labels(set(words_in(name)))), None)


def without_format(name: str) -> str:
    """In corpus.dev the suffix names a split, and stays."""
    path = PurePath(re.sub(r"\.(gz|bz2|xz|zstd?)$", "", name, flags=re.I))
    return path.name if path.suffix[1:].lower() in SPLIT_WORDS else path.stem


def name_parts(names: list[str]) -> list[list[set[str]]]:
    """For each file, the words of its folders and then of its name, less what all files share."""
    paths = [PurePath(name) for name in names]
    depth = len(os.path.commonprefix([path.parent.parts for path in paths]))
    counts = [Counter(words_in(without_format(path.name))) for path in paths]
    shared = reduce(and_, counts)
    return [
        [*(set(words_in(folder)) for folder in path.parent.parts[depth:]), set(own - shared)]
        for path, own in zip(paths, counts, strict=True)
    ]


def named_splits(names: list[str]) -> list[str | None]:
    """train, val or test for each file whose name says so, and UNCLEAR where it may.

    The outermost folder or name that is a split's word alone decides. Among other words, as in
    Val_Kilmer.txt or c4_val.txt, that word counts only if every file has one.
    """
    files = name_parts(names)
    mentioned = [labels(set().union(*parts)) for parts in files]
    all_named = all(mentioned) and ["train"] in mentioned

    def split_of(parts: list[set[str]], found: list[str]) -> str | None:
        for part in parts:
            if len(part - NUMBERING) == 1 and labels(part):
                return labels(part)[0]
        if found == ["train"] or (all_named and len(found) == 1):
            return found[0]
        return UNCLEAR if found else None

    return list(map(split_of, files, mentioned))
