"""What a run says about its data, so that nothing is guessed in silence."""

import os
import sys
from collections import defaultdict
from pathlib import PurePath
from typing import TYPE_CHECKING

from xsagpt.corpus.scan import File
from xsagpt.tokenizer import Tokenizer

if TYPE_CHECKING:
    from xsagpt.configurator import Settings
    from xsagpt.corpus.index import Index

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
    if file.kind == "unquoted tsv":
        return f"column {file.found!r}, with quotation marks as text"
    return f"column {file.found!r}" if file.found else "no column's name is known"


def summary(index: "Index", s: "Settings", held: float) -> str:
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
    encoding = sys.stdout.encoding or "utf-8"  # a file's name can hold what cannot be printed
    return lines.encode(encoding, "backslashreplace").decode(encoding)


def on_names(files: list[File], named: list[str | None]) -> list[str]:
    found = []
    if tests := [file for file, split in zip(files, named, strict=True) if split == "test"]:
        found.append(f"named test, so neither trained nor validated on: {names(tests, files)}")
    if titles := [file for file, split in zip(files, named, strict=True) if split == "title"]:
        found.append(
            f"trained on, since the name seems a title and not a split: {names(titles, files)}. "
            "To hold a file out, put it in a folder named val or test."
        )
    return found


def copies(files: list[File]) -> list[tuple[File, File]]:
    """Pairs of files with the same text, or the same start."""
    seen: dict[str, File] = {}
    pairs = []
    for file in (file for file in files if any(file.weights)):
        earlier = [seen.setdefault(key, file) for key in (file.digest, file.opening) if key]
        pairs += [(first, file) for first in earlier if first is not file][:1]
    return pairs


def on_content(files: list[File], s: "Settings") -> list[str]:
    found = []
    skipped, replaced = sum(f.skipped for f in files), sum(f.replaced for f in files)
    if skipped or replaced:
        found.append(
            f"{s.dataset}: {skipped} empty record(s) skipped, {replaced} lone surrogate(s) replaced"
        )
    if s.dataset == "stdlib":
        return found
    if pairs := copies(files):
        a, b = pairs[0]
        same = "hold the same text" if a.digest == b.digest else "begin with the same text"
        more = f" (as do {len(pairs) - 1:,} more pairs)" if len(pairs) > 1 else ""
        found.append(
            f"{names([a], files)} and {names([b], files)} {same}{more}. With duplicates, held-out "
            "text is also trained on and the validation loss is too low. Keep one copy."
        )
    if marked := [file for file in files if file.marker]:
        found.append(
            f"{names(marked, files)}: {marked[0].marker} is read as ordinary text, and a file as "
            f"one document. To split there, give --document_separator='{marked[0].marker}'"
        )
    if merged := [file.merged for file in files if file.merged]:
        found.append(
            f"{merged[0]} opens a quotation that takes in lines with tabs, which are read as one "
            "field. If they are rows, and the file has no quoting, give every line as many tabs "
            "as the first."
        )
    if s.document_separator and not any(file.separator for file in files):
        found.append(f"document_separator is not used: {s.dataset} has no text file")
    if whole := [file for file in files if file.separator and file.cuts[-1] == 1]:
        found.append(f"document_separator splits nothing in {names(whole, files)}")
    return found
