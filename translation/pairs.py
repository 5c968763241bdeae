"""Sentence pairs as text, from rows, TSV or line-aligned files, a pair at a time."""

import glob
import re
import unicodedata
import zlib
from collections.abc import Iterator
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any

from xsagpt.corpus.formats import clean, open_text, reading
from xsagpt.corpus.hub import quiet_datasets
from xsagpt.corpus.index import RULES
from xsagpt.corpus.rows import ROW_KINDS, read_rows
from xsagpt.corpus.sources import NOT_DATA, HubName, kind_of, locate
from xsagpt.corpus.splits import split_in, without_format, words_in
from xsagpt.system.console import UserError, notice
from xsagpt.system.files import digest, file_digest

from .settings import TranslationSettings
from .tsv import TABLE_KINDS, PairTable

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


def pair_in(where: str, row: dict[str, Any], languages: tuple[str, ...]) -> Pair:
    texts = row.get("translation", row)
    for language in languages:
        if not isinstance(texts, dict) or not isinstance(texts.get(language, 0), str | None):
            example = {"translation": dict.fromkeys(languages, "...")}
            raise UserError(f"{where} has no text in {language}. It should be like {example}")
    return texts[languages[0]] or "", texts[languages[1]] or ""


def earlier_tables(tables: list[str], others: list[str]) -> list[str]:
    """Releases up to 0.3 read no CSV, and no TSV for a split that they had in another format."""
    taken = {split_in(name) or "train" for name in others}
    if "train" in taken:
        taken.add("val")
    return [n for n in tables if kind_of(n) == "tsv" and (split_in(n) or "train") not in taken]


def local_files(dataset: str) -> tuple[Path, list[Path]] | HubName:
    """(a folder, the files in it that may hold pairs)"""
    path = Path(dataset).expanduser()
    if path.is_dir():
        return path, [path / name for name in glob.glob("**", root_dir=path, recursive=True)]
    if path.is_file():
        return path.parent, [path]
    files = list(path.parent.glob(f"{glob.escape(path.name)}.*"))  # corpus.en and corpus.de
    if not files and isinstance(hub := locate(dataset), HubName):
        return hub
    return path.parent, files


def find(dataset: str, languages: tuple[str, ...], earlier: bool) -> dict[str, Parts] | HubName:
    """Split -> its parts. Uses no network."""
    path, either = Path(dataset).expanduser(), "|".join(map(re.escape, languages))
    ending = re.compile(rf"[._]({either})(\.txt)?(\.(gz|bz2|xz|zst))?$")
    if path.is_file() and ending.search(path.name):
        raise UserError(f"{dataset} is one side of the pairs. Give its folder as the dataset.")
    if isinstance(local := local_files(dataset), HubName):
        return local
    root, files = local
    parts: dict[str, dict[str, Path]] = {}
    tables: dict[str, Path] = {}
    for file in sorted(f for f in files if f.is_file() and not NOT_DATA.fullmatch(f.name)):
        name = file.relative_to(root).as_posix()
        if match := ending.search(name):
            if parts.setdefault(name[: match.start()], {}).setdefault(match[1], file) != file:
                raise UserError(f"{dataset} holds {name} in two forms. Keep one.")
        elif kind_of(name) in ROW_KINDS:
            parts[name] = {"rows": file}
        elif kind_of(name) in TABLE_KINDS:
            tables[name] = file
    read = earlier_tables([*tables], [*parts]) if earlier else tables
    parts |= {name: {"rows": tables[name]} for name in read}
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
            f"dataset={dataset} holds no sentence pairs: no .jsonl, .tsv, .csv, .parquet or "
            f".arrow file, and no files such as train.{languages[0]} and train.{languages[1]}"
        )
    return found


class Bitext:
    """A data set's splits: train, val and test.

    `earlier_tsv` is a dialect, and has them read as releases up to 0.3 read them.
    """

    def __init__(
        self, s: TranslationSettings, revision: str | None, earlier_tsv: str | None = None
    ) -> None:
        self.name, self.languages, self.earlier_tsv = s.dataset, s.languages, earlier_tsv
        found = find(s.dataset, s.languages, bool(earlier_tsv))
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
        # A release cached its pairs under the bare key.
        rules = [] if earlier_tsv == "unquoted tsv" else [earlier_tsv or RULES]
        self.key = digest([origin, s.languages, self.held_out, *rules])

    def identity(self, files: list[Path]) -> list[Any]:
        """A TSV file's name can say which column is which, so its content is not enough."""
        digests: list[Any] = [file_digest(file) for file in files]
        if kind_of(files[0].name) in TABLE_KINDS:
            digests.append(PairTable(files[0], self.languages, self.earlier_tsv).columns)
        return digests

    def read(self, name: str, part: Any) -> Iterator[Pair]:
        if not isinstance(part, list):  # a split on the hub
            return (pair_in(f"{self.name} {name}", row, self.languages) for row in part)
        if kind_of(part[0].name) in TABLE_KINDS:
            return iter(PairTable(part[0], self.languages, self.earlier_tsv))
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

    @cached_property
    def scored(self) -> tuple[set[str], ...]:
        """The sources of the validation and test pairs, and their targets."""
        pairs = [*self.dealt("val"), *(self.stored("test") if "test" in self.splits else ())]
        return tuple({pair[side] for pair in pairs} - {""} for side in (0, 1))

    def pairs(self, split: str) -> Iterator[Pair]:
        """No training pair shares its source or its target with a pair that is scored."""
        if split != "train" or self.earlier_tsv:
            return self.dealt(split)
        sources, targets = self.scored
        return (p for p in self.dealt(split) if p[0] not in sources and p[1] not in targets)

    def dealt(self, split: str) -> Iterator[Pair]:
        if not self.held_out or split == "test":
            yield from self.stored(split)
            return
        for pair in self.stored("train"):  # by its source, so that no copy of it is trained on
            if (zlib.crc32(pair[0].encode()) < self.held_out * 2**32) == (split == "val"):
                yield pair


def download(hub: HubName, revision: str | None) -> dict[str, Any]:
    datasets = quiet_datasets()
    try:
        return datasets.load_dataset(hub.repo, hub.config, revision=revision)
    except (ValueError, OSError, datasets.exceptions.DatasetsError) as error:
        raise UserError(f"{hub.repo} cannot be loaded: {error}") from None
