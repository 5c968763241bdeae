"""The index of a data set: its files, scanned once, and what each is used for."""

import json
import re
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock
from tqdm import tqdm

from xsagpt.console import UserError, notice
from xsagpt.corpus import columns, earlier, formats
from xsagpt.corpus.cache import Cache, keep
from xsagpt.corpus.hub import Hub, HubDown
from xsagpt.corpus.scan import (
    File,
    find_column,
    has_separators,
    scan_local,
    scan_remote,
    unit_weight,
)
from xsagpt.corpus.sources import HubName, locate, of_one_kind
from xsagpt.corpus.splits import UNCLEAR, named_splits
from xsagpt.corpus.token_files import check_ids
from xsagpt.files import digest, read_json, write_atomic
from xsagpt.tokenizer import id_bytes, vocab_size

if TYPE_CHECKING:
    from xsagpt.configurator import Settings

# The rules by which files are read and held-out text is kept out of training. A run records them.
# One from a release up to 0.3 has no such record, and keeps its batches: see earlier.py.
RULES = 4


@dataclass
class Index:
    files: list[File]
    hub: HubName | None = None
    revision: str | None = None
    top_up: bool = False  # the validation files hold less than val_fraction asks for
    began: dict[str, Any] | None = None  # what a run recorded of its data, if it has begun
    notes: list[str] = field(default_factory=list)  # for a run's first lines

    @property
    def earlier(self) -> bool:
        return self.began is not None and "rules" not in self.began

    @property
    def fingerprint(self) -> str:
        files = [[file.digest, file.split, len(file.weights)] for file in self.files]
        return digest([*files, "top up"] if self.top_up else files)


def progress(items: Any, total: int) -> Any:
    return tqdm(
        items, "indexing", total, unit="file", delay=2, leave=False, disable=not sys.stderr.isatty()
    )


def recall(path: Path) -> dict[str, File]:
    """What an earlier scan found. A damaged record only costs another scan."""
    names = {own.name for own in fields(File)}  # other releases share the cache
    try:
        stored = json.loads(path.read_bytes())
        files = stored["files"] if stored["digest"] == digest(stored["files"]) else {}
        return {key: File(**{n: file[n] for n in names & {*file}}) for key, file in files.items()}
    except (OSError, ValueError, KeyError):
        return {}


def remember(path: Path, files: dict[str, File]) -> None:
    """Without the empty fields, which an older release that shares the cache may not know."""
    stored = {
        key: {name: value for name, value in vars(file).items() if value is not None}
        for key, file in files.items()
    }
    keep(path, json.dumps({"digest": digest(stored), "files": stored}).encode())


def wide_ids(s: "Settings") -> list[str]:
    """For the name of a scan's record: bare token files are read by the tokenizer's width."""
    return ["uint32"] if id_bytes(s.tokenizer_name) == 4 else []


def index_local(paths: list[Path], s: "Settings", earlier_tsv: str | None = None) -> list[File]:
    cache = Cache(s.cache_dir)
    how = [s.text_column, unit_weight(s), s.document_separator, RULES, earlier_tsv, *wide_ids(s)]
    memo = cache.index / f"{digest([s.dataset, str(paths[0]), *how])}.json"
    with FileLock(memo.with_suffix(".lock")):
        known, files = recall(memo), {}
        try:
            for path in progress(paths, len(paths)):
                stat = path.stat()
                key = f"{path} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
                files[key] = known.get(key) or scan_local(path, s, earlier_tsv)
        finally:  # an interrupted scan keeps the files that it finished
            if files.keys() - known.keys():
                remember(memo, files if len(files) == len(paths) else known | files)
    return list(files.values())


def hub_memo(name: HubName, revision: str, s: "Settings", cache: Cache) -> Path:
    how = [s.text_column, unit_weight(s), *filter(None, [s.document_separator]), *wide_ids(s)]
    return cache.index / f"{digest([asdict(name), revision, *how])}.json"


def index_hub(name: HubName, revision: str, s: "Settings", cache: Cache) -> list[File]:
    memo = hub_memo(name, revision, s, cache)
    with FileLock(memo.with_suffix(".lock")):
        if not (files := recall(memo)):
            hub = Hub(name.repo, revision, s.data_timeout, cache)
            sizes = sorted(hub.files(name).items())
            with ThreadPoolExecutor(16) as pool:
                scans = pool.map(lambda item: scan_remote(hub, item[0], item[1], s), sizes)
                files = {file.name: file for file in progress(scans, len(sizes))}
            remember(memo, files)
    return list(files.values())


def hub_files(name: HubName, revision: str, s: "Settings", guess: bool = False) -> list[File]:
    """They are not read through, so the start of the first one stands for all."""
    cache = Cache(s.cache_dir)
    files = index_hub(name, revision, s, cache)
    first, seen = files[0], dict[str, Any]()

    def look() -> dict[str, Any]:
        hub = Hub(name.repo, revision, s.data_timeout, cache)
        if first.kind == "text":
            return {"separators": has_separators(first, hub)}
        return {"column": find_column(first, s.text_column, guess, hub, name.config)}

    if first.kind == "tokens" and not (first.offset or guess or s.tokenizer_name != "gpt2"):
        raise UserError(
            f"{first.name} in {name.repo} holds bare ids, which may not be GPT-2's. Name the "
            "tokenizer that wrote them. If that is gpt2, download them and give --tokenizer=gpt2."
        )
    column_is_clear = s.text_column or first.column in columns.USUAL
    has_columns = first.kind not in ("text", "tokens")
    if (first.one_document and not guess) or (has_columns and not column_is_clear):
        memo = cache.index / f"{digest([first.digest, guess or RULES])}.start"
        with FileLock(memo.with_suffix(".lock")):
            seen = read_json(memo) or look()
            keep(memo, json.dumps(seen).encode())
    for file in files:
        file.found = file.column or seen.get("column")
        if guess:
            file.column = file.found
        if seen.get("separators") and file.one_document:
            file.separator = formats.END_OF_TEXT
            file.digest = digest([file.digest, file.separator])
    return files


def pin_revision(s: "Settings") -> str | None:
    """The commit that the data set's revision means now. None for local data."""
    name, wanted = locate(s.dataset), s.dataset_revision or "main"
    if not isinstance(name, HubName):
        return None
    if re.fullmatch(r"[0-9a-f]{40}", wanted):
        return wanted
    cache = Cache(s.cache_dir)
    last = cache.index / f"{digest([name.repo, wanted])}.commit"
    try:
        commit = Hub(name.repo, wanted, s.data_timeout, cache).commit()
    except HubDown as error:
        if not last.exists():
            raise HubDown(f"dataset={s.dataset} is no local path, and {error}") from None
        notice(f"the hub is out of reach; using {name.repo} as last seen, {last.read_text()}")
        return last.read_text()
    write_atomic(last, commit.encode())
    return commit


def with_splits(files: list[File], named: list[str | None]) -> list[File]:
    """Without those that are not used."""
    return [
        replace(file, split="val") if split == "val" else file
        for file, split in zip(files, named, strict=True)
        if split != "test" and any(file.weights)
    ]


def split_by_name(index: Index, s: "Settings") -> None:
    named = named_splits([file.name for file in index.files])
    if UNCLEAR in named:
        raise UserError(
            f"the name of {index.files[named.index(UNCLEAR)].name} may or may not mean that it is "
            "held out. Put the files in folders named train, val and test, or give "
            "--named_splits=False to take no name for a split."
        )
    if tests := [Path(f.name).name for f, n in zip(index.files, named, strict=True) if n == "test"]:
        index.notes.append(f"not used, being named test: {len(tests)} file(s), such as {tests[0]}")
    index.files = with_splits(index.files, named)
    total = sum(sum(file.weights) for file in index.files)
    val = sum(sum(file.weights) for file in index.files if file.split == "val")
    if s.val_fraction and val:
        # Where every file is named for its split, those names are no accident.
        index.top_up = not all(named) and val < s.val_fraction * total
        if not index.top_up:
            index.notes.append(
                f"val_fraction={s.val_fraction} is not used, since some files are named for "
                "validation. To use it instead of the names, give --named_splits=False."
            )


def leave_out_copies(index: Index) -> None:
    seen = {file.digest for file in index.files if file.split == "val"}
    kept = []
    for file in index.files:
        if any(file.weights) and (file.split == "val" or file.digest not in seen):
            kept.append(file)
        seen.add(file.digest)
    if copies := sum(any(file.weights) for file in index.files) - len(kept):
        index.notes.append(f"not used, being copies of others: {copies} file(s)")
    index.files = kept


def check_content(index: Index, s: "Settings") -> None:
    for file in index.files:
        check_ids(file.largest_id, vocab_size(s.tokenizer_name), file.name, file.width)
    skipped, replaced = sum(f.skipped for f in index.files), sum(f.replaced for f in index.files)
    if skipped or replaced:
        index.notes.append(
            f"{skipped} empty record(s) skipped, {replaced} lone surrogate(s) replaced"
        )
    counts = [file.cuts[-1] for file in index.files if file.separator]
    if s.document_separator and not index.began and all(count == 1 for count in counts):
        raise UserError(
            f"document_separator={s.document_separator!r} splits no text file of {s.dataset}. "
            "Correct it, or leave it out."
        )


def build_index(s: "Settings", revision: str | None, began: dict[str, Any] | None) -> Index:
    source = locate(s.dataset, out_dir=s.out_dir)
    if isinstance(source, HubName):
        assert revision is not None
        index = Index(hub_files(source, revision, s), source, revision, began=began)
    else:
        index = Index(index_local(of_one_kind(s.dataset, source), s), began=began)
    check_content(index, s)
    # `datasets` has already picked the train split of anything on the hub but token shards.
    names_count = index.hub is None or index.files[0].kind == "tokens"
    if s.dataset != "stdlib" and s.named_splits and names_count:
        split_by_name(index, s)
    leave_out_copies(index)
    return index


def earlier_indexes(s: "Settings", revision: str | None, began: dict[str, Any]) -> Iterator[Index]:
    source = locate(s.dataset, out_dir=s.out_dir)

    def readings() -> Iterator[list[File]]:
        if isinstance(source, HubName):
            assert revision is not None
            yield hub_files(source, revision, s, guess=True)
            return
        for paths, tsv in earlier.readings(s.dataset, source):
            with suppress(UserError):  # the run did not read them in this way
                yield index_local(paths, s, tsv)

    hub = source if isinstance(source, HubName) else None
    for files in readings():
        for named in earlier.splits([file.name for file in files]):
            for top_up in (False, True):
                yield Index(with_splits(files, named), hub, revision, top_up, began)


def open_index(
    s: "Settings", revision: str | None, began: dict[str, Any] | None = None, training: bool = True
) -> Index:
    """`began` is the `data` of a run's record. Without `training`, all may be held out."""
    if began and "rules" not in began:
        for index in earlier_indexes(s, revision, began):
            if index.fingerprint == began["fingerprint"]:
                index.notes.append(
                    "this run keeps the batches of the release that began it, which did not look "
                    "for copies of held-out text"
                )
                return index
    index = build_index(s, revision, began)
    if not index.files or (training and all(file.split == "val" for file in index.files)):
        named = index.notes or index.files
        advice = ". To train on files named val or test, give --named_splits=False" * bool(named)
        raise UserError(
            "; ".join([f"{s.dataset} holds no text to train on", *index.notes]) + advice
        )
    return index
