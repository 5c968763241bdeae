"""Sentence pairs as text, from the hub's rows or from line-aligned files, a pair at a time."""

import glob
import re
import unicodedata
import zlib
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from typing import Any

from xsagpt.configurator import Settings
from xsagpt.console import UserError
from xsagpt.corpus.formats import Records, open_text, reading, suffix
from xsagpt.corpus.hub import quiet_datasets
from xsagpt.corpus.sources import NOT_DATA, HubName, kind_of, locate
from xsagpt.corpus.splits import label, words_in
from xsagpt.files import digest, file_digest

Pair = tuple[str, str]
ROW_KINDS = ("json", "parquet", "arrow")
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
    for pair in zip_longest(lines(source), lines(target)):
        if None in pair:
            a, b = (sum(1 for _ in lines(path)) for path in (source, target))
            raise UserError(f"{source} has {a:,} lines and {target} {b:,}: they are not aligned")
        yield pair


def rows_of(path: Path) -> Iterator[tuple[str, Any]]:
    """(its place, a row)"""
    with reading(str(path)), path.open("rb") as raw:
        if kind_of(path.name) == "json":
            yield from Records(raw, str(path), "json").rows()
            return
        import pyarrow.ipc
        import pyarrow.parquet

        is_parquet = suffix(path.name) == ".parquet"
        opened = pyarrow.parquet.ParquetFile(raw) if is_parquet else pyarrow.ipc.open_stream(raw)
        batches = opened.iter_batches() if is_parquet else opened
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from ((f"{path} row {number}", row) for number, row in enumerate(rows, 1))


def pair_in(where: str, row: Any, languages: tuple[str, ...]) -> Pair:
    texts = row.get("translation", row) if isinstance(row, dict) else None
    for language in languages:
        if not isinstance(texts, dict) or not isinstance(texts.get(language, 0), str | None):
            example = {"translation": dict.fromkeys(languages, "...")}
            raise UserError(f"{where} has no text in {language}. It should be like {example}")
    assert isinstance(texts, dict)
    return tidy(texts[languages[0]] or ""), tidy(texts[languages[1]] or "")


def find(dataset: str, languages: tuple[str, ...]) -> dict[str, list[list[Path]]] | HubName:
    """Split -> its parts, each a file of rows or two aligned files. Uses no network."""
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
    for file in sorted(f for f in files if f.is_file() and not NOT_DATA.fullmatch(f.name)):
        name = file.relative_to(root).as_posix()
        if match := ending.search(name):
            if parts.setdefault(name[: match.start()], {}).setdefault(match[1], file) != file:
                raise UserError(f"{dataset} holds {name} in two forms. Keep one.")
        elif kind_of(name) in ROW_KINDS:
            parts[name] = {"rows": file}
    split_of = {name: label(frozenset(words_in(name))) for name in parts}
    unnamed = [name for name, split in split_of.items() if split is None]
    if unnamed and ("train" in split_of.values() or len({str(words_in(n)) for n in unnamed}) > 1):
        raise UserError(
            f"{root / unnamed[-1]} could be test data: put train, val or test in every file's name"
        )
    found: dict[str, list[list[Path]]] = {}
    for name, own in parts.items():
        if "rows" not in own and (lacking := [x for x in languages if x not in own]):
            raise UserError(f"{next(iter(own.values()))} has no {name}.{lacking[0]} to go with it")
        part = [own["rows"]] if "rows" in own else [own[language] for language in languages]
        found.setdefault(split_of[name] or "train", []).append(part)
    if not found:
        raise UserError(
            f"dataset={dataset} holds no sentence pairs: no .jsonl, .parquet or .arrow file, and "
            f"no files such as train.{languages[0]} and train.{languages[1]}"
        )
    return found


class Bitext:
    """A data set's splits: train, val and test."""

    def __init__(self, s: Settings, revision: str | None) -> None:
        self.name, self.languages = s.dataset, s.languages
        found = find(s.dataset, s.languages)
        self.splits: dict[str, list[Any]] = {}
        if isinstance(found, HubName):
            for name, rows in download(found, revision).items():
                self.splits.setdefault(label(frozenset(words_in(name))) or name, []).append(rows)
            origin: Any = [found.repo, found.config, revision]
        else:
            self.splits = found
            origin = {k: [[*map(file_digest, part)] for part in v] for k, v in found.items()}
        if "val" in self.splits and s.val_fraction:
            raise UserError(f"{s.dataset} has a validation split, so leave val_fraction unset")
        self.held_out = 0.0 if "val" in self.splits else s.val_fraction or HELD_OUT
        self.key = digest([origin, s.languages, self.held_out])

    def stored(self, split: str) -> Iterator[Pair]:
        if split not in self.splits:
            raise UserError(f"{self.name} has no {split} split, only {', '.join(self.splits)}")
        for part in self.splits[split]:
            if isinstance(part, list) and len(part) == 2:
                yield from aligned(*part)
            elif isinstance(part, list):
                rows = rows_of(part[0])
                yield from (pair_in(at, row, self.languages) for at, row in rows if row is not None)
            else:
                yield from (pair_in(f"{self.name} {split}", row, self.languages) for row in part)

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
