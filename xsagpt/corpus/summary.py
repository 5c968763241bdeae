"""What a run's first lines say about its data."""

import os
import sys
from collections import defaultdict
from pathlib import PurePath

from xsagpt.configurator import Settings
from xsagpt.corpus.index import Index
from xsagpt.corpus.scan import File
from xsagpt.tokens.tokenizer import Tokenizer

SHOWN = 6  # names in one line


def names(files: list[File], among: list[File]) -> str:
    """Without the folders that all of `among` share."""
    depth = len(os.path.commonprefix([PurePath(file.name).parent.parts for file in among]))
    short = ["/".join(PurePath(file.name).parts[depth:]) for file in files]
    if len(short) > SHOWN:
        return f"{len(short):,} files ({', '.join(short[:3])}, ..., {short[-1]})"
    return ", ".join(short)


def how_read(file: File) -> str:
    if file.kind == "tokens":
        return f"uint{8 * file.width} tokens"
    if file.kind == "text":
        return f"documents split at {file.separator!r}" if file.separator else "one document a file"
    return f"column {file.found!r}" if file.found else "no column's name is known"


def summary(index: Index, s: Settings, held: float) -> str:
    """`held` is the share of the data that is validated on."""

    def listing(split: str) -> str:
        groups = defaultdict(list)
        for file in index.files:
            if file.split == split:
                groups[how_read(file)].append(file)
        return "; ".join(f"{names(files, index.files)}: {how}" for how, files in groups.items())

    named = listing("val")
    cut = "parts held out from the training files"
    validation = f"{named}; and {cut}" if index.top_up else named or cut
    lines = (
        f"training text, from {s.dataset}: {listing('train')}\n"
        f"validation text, {100 * held:.2g}% of the data: {validation}"
    )
    if (tokenizer := Tokenizer(s.tokenizer_name)).file:
        lines += (
            f"\ntokenizer {tokenizer.name}: {tokenizer.vocab_size:,} ids, and "
            f"{tokenizer.decode([tokenizer.eot])} before each document"
        )
    lines = "\n".join([lines, *index.notes])
    encoding = sys.stdout.encoding or "utf-8"  # a file's name can hold what cannot be printed
    return lines.encode(encoding, "backslashreplace").decode(encoding)
