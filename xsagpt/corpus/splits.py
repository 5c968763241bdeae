"""Which files are held out, going by their names."""

import os
import re
from collections import Counter
from functools import reduce
from operator import and_
from pathlib import PurePath

from xsagpt.corpus.sources import kind_of

WORDS = {
    "train": {"train", "training", "trainset"},
    "val": {"val", "valid", "validation", "valset", "dev", "devset", "eval", "heldout", "holdout"},
    "test": {"test", "testing", "testset"},
}
SPLIT_WORDS = set().union(*WORDS.values())
FILLERS = {"data", "dataset", "set", "split", "shard", "part", "chunk", "of", "v"}
Words = frozenset[str]


def label(words: Words) -> str | None:
    return next((split for split, own in WORDS.items() if own & words), None)


def words_in(name: str) -> list[str]:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall(r"[^\W\d_]+", re.sub(r"(held|hold)[ _-]out", r"\1out", name))


def without_format(name: str) -> str:
    """In corpus.dev the suffix names a split, and stays."""
    path = PurePath(re.sub(r"\.(gz|bz2|xz|zstd?)$", "", name, flags=re.I))
    return path.name if path.suffix[1:].lower() in SPLIT_WORDS else path.stem


def name_parts(names: list[str]) -> list[list[Words]]:
    """For each file, the words of its folders and then of its name, less what all files share."""
    paths = [PurePath(name) for name in names]
    depth = len(os.path.commonprefix([path.parent.parts for path in paths]))
    counts = [Counter(words_in(without_format(path.name))) for path in paths]
    shared = reduce(and_, counts)
    return [
        [
            *(frozenset(words_in(folder)) for folder in path.parent.parts[depth:]),
            frozenset(own - shared),
        ]
        for path, own in zip(paths, counts, strict=True)
    ]


def named_splits(names: list[str]) -> list[str | None]:
    """train, val or test for each file whose name says so, and "title" where it only seems to.

    web.val.jsonl beside web.chunk.00.jsonl is a split, since its other words are the other files'.
    Val_Kilmer.txt among articles is not.
    """
    files = name_parts(names)
    labels = [label(frozenset().union(*parts)) for parts in files]
    rest = [parts for parts, own in zip(files, labels, strict=True) if own in (None, "train")]
    if not rest:
        return [None] * len(names)
    counts = Counter(word for parts in rest for word in frozenset().union(*parts))
    usual = SPLIT_WORDS | FILLERS | {word for word, n in counts.items() if 2 * n > len(rest)}
    # books_val.txt goes with books.txt or books_00.txt, unless the folder is full of titles.
    others = {parts[-1] - SPLIT_WORDS - FILLERS for parts in rest}
    siblings = others if len(others) <= 10 else set()
    articles = not siblings or any(kind_of(name) == "text" for name in names)
    no_titles = not articles or 4 * labels.count("train") >= len(rest)

    def split_of(parts: list[Words]) -> str | None:
        marked = [part for part in parts if label(part)]
        bare = [part for part in marked if part <= SPLIT_WORDS]  # train/Val_Kilmer.txt is train
        fitting = [
            part
            for part in reversed(marked)  # pre-train/web.val.jsonl is val
            if part <= usual or part - SPLIT_WORDS - FILLERS in siblings
        ]
        if telling := bare or fitting or (marked if no_titles else []):
            return label(telling[0])
        return "title" if any(label(part) != "train" for part in marked) else None

    return [split_of(parts) for parts in files]


def first_splits(names: list[str]) -> list[str | None]:
    """The rule of the first release, for the runs that began under it."""
    words = [set(re.split(r"[^a-z]+", PurePath(name).as_posix().lower())) for name in names]
    shared = set.intersection(*words)
    words = [own - shared for own in words]
    if not any("train" in own for own in words):
        return ["train"] * len(names)
    held = {"val", "valid", "validation"}
    return [
        "train" if "train" in w else "val" if w & held else "test" if "test" in w else "train"
        for w in words
    ]
