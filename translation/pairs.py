"""Sentence pairs as text, from rows, TSV or line-aligned files, a pair at a time."""

import glob
import re
import unicodedata
import zlib
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from xsagpt.configurator import Settings
from xsagpt.console import UserError, notice
from xsagpt.corpus.formats import clean, open_text, reading
from xsagpt.corpus.hub import quiet_datasets
from xsagpt.corpus.rows import ROW_KINDS, read_rows
from xsagpt.corpus.sources import NOT_DATA, HubName, kind_of, locate
from xsagpt.corpus.splits import label, without_format, words_in
from xsagpt.files import digest, file_digest

from .tsv import PairTable

Pair = tuple[str, str]
Parts = dict[str, list[Path]]  # by name: a file of rows, or two aligned files
SHARD = re.compile(r"[-_./](data-)?(\d+-of-\d+|0\d{3,})(-[0-9a-f]{16})?$")  # of one set
HELD_OUT = 0.01  # of the pairs, where no file is named for validation


def tidy(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).replace("\ufeff", "").split())


def lines(path: Path) -> Iterator[str]:
    with reading(str(path)), path.open("rb") as raw:
        text = open_text(raw, str(path))
        text.reconfigure(newline="\n")  # a stray carriage return must not shift the lines after it
        for number, line in enumerate(text):
            if number == 0 and not line.endswith("\n") and "\r" in line.strip():
                raise UserError(f"{path} ends its lines with CR alone. Save it with LF or CRLF.")
            yield tidy(line)


def aligned(source: Path, target: Path) -> Iterator[Pair]:
    """One file may have more blank lines at its end, if the text of both ends on the same line."""
    ends, uneven = [0, 0], False  # each file's last line with text
    for number, pair in enumerate(zip_longest(lines(source), lines(target)), 1):
        ends = [number if line else end for line, end in zip(pair, ends, strict=True)]
        uneven = None in pair
        if not uneven:
            yield pair
    if uneven and ends[0] != ends[1]:
        raise UserError(
            f"{source} has {ends[0]:,} lines and {target} {ends[1]:,}, without the blank ones at "
            "the end: they are not aligned"
        )


def pair_in(where: str, row: Any, languages: tuple[str, ...]) -> Pair:
    texts = row.get("translation", row) if isinstance(row, dict) else None
    for language in languages:
        if not isinstance(texts, dict) or not isinstance(texts.get(language, 0), str | None):
            example = {"translation": dict.fromkeys(languages, "...")}
            raise UserError(f"{where} has no text in {language}. It should be like {example}")
    assert isinstance(texts, dict)
    return texts[languages[0]] or "", texts[languages[1]] or ""


def split_in(name: str) -> str | None:
    return label(frozenset(words_in(name)))


def tables_to_read(tables: list[str], others: list[str], quiet: bool) -> list[str]:
    """A TSV file beside other training pairs is a copy or a list of notes, unless it is the only
    test set."""
    taken = {split_in(name) or "train" for name in others}
    if "train" in taken:
        taken.add("val")
    left = [name for name in tables if (split_in(name) or "train") in taken]
    if left and not quiet:
        notice(f"not read, since the pairs are in files of another format: {', '.join(left)}")
    return [name for name in tables if name not in left]


def find(
    dataset: str, languages: tuple[str, ...], quiet: bool = True
) -> dict[str, Parts] | HubName:
    """Split -> its parts. Uses no network."""
    path, either = Path(dataset).expanduser(), "|".join(map(re.escape, languages))
    ending = re.compile(rf"[._]({either})(\.txt)?(\.(gz|bz2|xz|zst))?$")
    if path.is_file() and ending.search(path.name):
        raise UserError(f"{dataset} is one side of the pairs. Give its folder as the dataset.")
    if path.is_dir():
        root, files = path, [path / n for n in glob.glob("**", root_dir=path, recursive=True)]
    elif path.is_file():
        root, files = path.parent, [path]
    else:  # corpus, for corpus.en and corpus.de
        root, files = path.parent, list(path.parent.glob(f"{glob.escape(path.name)}.*"))
    if not files and not path.exists() and isinstance(hub := locate(dataset, True), HubName):
        return hub
    parts: dict[str, dict[str, Path]] = {}
    tables: dict[str, Path] = {}
    for file in sorted(f for f in files if f.is_file() and not NOT_DATA.fullmatch(f.name)):
        name = file.relative_to(root).as_posix()
        if match := ending.search(name):
            if parts.setdefault(name[: match.start()], {}).setdefault(match[1], file) != file:
                raise UserError(f"{dataset} holds {name} in two forms. Keep one.")
        elif kind_of(name) in ROW_KINDS:
            parts[name] = {"rows": file}
        elif kind_of(name) == "tsv":
            tables[name] = file
    parts |= {name: {"rows": tables[name]} for name in tables_to_read([*tables], [*parts], quiet)}
    split_of = {name: split_in(name) for name in parts}
    unnamed = [name for name, split in split_of.items() if split is None]
    if unnamed and ("train" in split_of.values() or len({str(words_in(n)) for n in unnamed}) > 1):
        raise UserError(
            f"{root / unnamed[-1]} could be test data: put train, val or test in every file's name"
        )
    found: dict[str, Parts] = {}
    for name, own in parts.items():
        if "rows" not in own and (lacking := [x for x in languages if x not in own]):
            raise UserError(f"{next(iter(own.values()))} has no {name}.{lacking[0]} to go with it")
        part = [own["rows"]] if "rows" in own else [own[language] for language in languages]
        found.setdefault(split_of[name] or "train", {})[name] = part
    if not found:
        raise UserError(
            f"dataset={dataset} holds no sentence pairs: no .jsonl, .tsv, .parquet or .arrow file, "
            f"and no files such as train.{languages[0]} and train.{languages[1]}"
        )
    return found


class Bitext:
    """A data set's splits: train, val and test."""

    def __init__(self, s: Settings, revision: str | None) -> None:
        self.name, self.languages = s.dataset, s.languages
        found = find(s.dataset, s.languages, quiet=False)
        self.splits: dict[str, dict[str, Any]] = {}  # each split's parts, by name
        self.said: set[str] = set()
        if isinstance(found, HubName):
            for name, rows in download(found, revision).items():
                self.splits.setdefault(split_in(name) or name, {})[name] = rows
            origin: Any = [found.repo, found.config, revision]
        else:
            self.splits = found
            origin = {k: [*map(self.identity, parts.values())] for k, parts in found.items()}
        if "val" in self.splits and s.val_fraction:
            raise UserError(f"{s.dataset} has a validation split, so leave val_fraction unset")
        self.held_out = 0.0 if "val" in self.splits else s.val_fraction or HELD_OUT
        self.key = digest([origin, s.languages, self.held_out])

    def identity(self, files: list[Path]) -> list[Any]:
        """A TSV file's name can say which column is which, so its content is not enough."""
        digests: list[Any] = [file_digest(file) for file in files]
        if kind_of(files[0].name) == "tsv":
            table = PairTable(files[0], self.languages)
            digests.append(table.columns)
            if not table.header:
                source, target = (text[:40] for text in next(iter(table)))
                notice(
                    f"{files[0]} does not name its columns. Its first pair is read as "
                    f"{self.languages[0]} {source!r} and {self.languages[1]} {target!r}."
                )
        return digests

    def read(self, name: str, part: Any) -> Iterator[Pair]:
        if not isinstance(part, list):  # a split on the hub
            return (pair_in(f"{self.name} {name}", row, self.languages) for row in part)
        if kind_of(part[0].name) == "tsv":
            return iter(PairTable(part[0], self.languages))
        return (pair_in(where, row, self.languages) for where, row in read_rows(part[0]))

    def stored(self, split: str, names: list[str] | None = None) -> Iterator[Pair]:
        """Of the parts with these `names`, or of all."""
        if split not in self.splits:
            raise UserError(f"{self.name} has no {split} split, only {', '.join(self.splits)}")
        for name in names or self.splits[split]:
            part, replaced = self.splits[split][name], 0
            if isinstance(part, list) and len(part) == 2:
                yield from aligned(*part)
                continue
            for pair in self.read(name, part):
                (source, in_source), (target, in_target) = map(clean, pair)
                replaced += in_source + in_target
                yield tidy(source), tidy(target)
            if replaced and name not in self.said:
                self.said.add(name)
                notice(f"{self.name}: {replaced} lone surrogate(s) replaced in {name}")

    def sets(self, split: str) -> dict[str, Iterator[Pair]]:
        """The sets that are scored apart, such as test_2016 and test_2017. Shards are one set."""
        groups: dict[str, list[str]] = {}
        for name, part in self.splits.get(split, {}).items():
            stem = name
            if isinstance(part, list) and len(part) == 1:
                stem = name.removesuffix(part[0].name) + without_format(part[0].name)
            if SHARD.search(stem):
                groups.setdefault(SHARD.sub("", stem), []).append(name)
            else:
                groups[name if stem in groups or stem in self.splits[split] else stem] = [name]
        sets = {stem: self.stored(split, names) for stem, names in groups.items()}
        return sets or {split: self.pairs(split)}

    def pairs(self, split: str) -> Iterator[Pair]:
        if not self.held_out or split == "test":
            yield from self.stored(split)
            return
        for pair in self.stored("train"):  # by its source, so that no copy of it is trained on
            if (zlib.crc32(pair[0].encode()) < self.held_out * 2**32) == (split == "val"):
                yield pair


def download(hub: HubName, revision: str | None) -> dict[str, Any]:
    quiet_datasets()
    import datasets

    try:
        return datasets.load_dataset(hub.repo, hub.config, revision=revision)
    except (ValueError, OSError, datasets.exceptions.DatasetsError) as error:
        raise UserError(f"{hub.repo} cannot be loaded: {error}") from None
