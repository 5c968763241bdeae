"""The index of a data set: its files, scanned once, and what each is used for."""

import json
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from xsagpt.configurator import Settings
from xsagpt.corpus import columns, earlier, formats, scan
from xsagpt.corpus.cache import Cache, keep
from xsagpt.corpus.hub import Hub, HubDown
from xsagpt.corpus.scan import File, unit_weight
from xsagpt.corpus.sources import locate, of_one_kind
from xsagpt.corpus.splits import UNCLEAR, named_splits
from xsagpt.corpus.token_files import check_ids
from xsagpt.system.console import UserError, notice, progress
from xsagpt.system.files import digest, read_json, write_atomic
from xsagpt.tokens.tokenizer import id_bytes, vocab_size

# The rules by which files are read and held-out text is kept out of training. A run records them.
# One from a release up to 0.3 has no such record, and keeps its batches: see earlier.py.
RULES = 4


@dataclass
class Index:
    files: list[File]
    hub: Hub | None = None
    top_up: bool = False  # the validation files hold less than val_fraction asks for
    began: dict[str, Any] | None = None  # what a run recorded of its data, if it has begun
    notes: list[str] = field(default_factory=list)  # for a run's first lines

    def __post_init__(self) -> None:
        self.revision = self.hub.revision if self.hub else None

    @property
    def earlier(self) -> bool:
        return self.began is not None and "rules" not in self.began

    @property
    def fingerprint(self) -> str:
        files = [[file.digest, file.split, len(file.weights)] for file in self.files]
        return digest([*files, "top up"] if self.top_up else files)


def source_of(s: Settings, revision: str | None) -> list[Path] | Hub:
    if isinstance(found := locate(s.dataset, s.out_dir), list):
        return found
    revision = revision or s.dataset_revision or "main"
    return Hub(**vars(found), revision=revision, patience=s.data_timeout, cache_dir=s.cache_dir)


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
    stored = {key: vars(file) for key, file in files.items()}
    keep(path, json.dumps({"digest": digest(stored), "files": stored}).encode())


def wide_ids(s: Settings) -> list[str]:
    """For the name of a scan's record: bare token files are read by the tokenizer's width."""
    return ["uint32"] if id_bytes(s.tokenizer_name) == 4 else []


def index_local(paths: list[Path], s: Settings, earlier_tsv: str | None = None) -> list[File]:
    how = [s.text_column, unit_weight(s), s.document_separator, RULES, earlier_tsv, *wide_ids(s)]
    memo = Cache(s.cache_dir).index / f"{digest([s.dataset, str(paths[0]), *how])}.json"
    with FileLock(memo.with_suffix(".lock")):
        known, files = recall(memo), {}
        try:
            for path in progress(paths, "indexing"):
                stat = path.stat()
                key = f"{path} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
                files[key] = known.get(key) or scan.scan_local(path, s, earlier_tsv)
        finally:  # an interrupted scan keeps the files that it finished
            if files.keys() - known.keys():
                remember(memo, files if len(files) == len(paths) else known | files)
    return list(files.values())


def index_hub(hub: Hub, s: Settings, known: list[File] | None = None) -> list[File]:
    """`known` is what another node has found."""
    name = {"repo": hub.repo, "config": hub.config, "pattern": hub.pattern}
    how = [s.text_column, unit_weight(s), *filter(None, [s.document_separator]), *wide_ids(s)]
    memo = Cache(s.cache_dir).index / f"{digest([name, hub.revision, *how])}.json"
    with FileLock(memo.with_suffix(".lock")):
        if files := list(recall(memo).values()):
            return files
        if not known:
            sizes = hub.files()
            with ThreadPoolExecutor(16) as pool:
                scans = pool.map(lambda p: scan.scan_remote(hub, p, sizes[p], s), sorted(sizes))
                known = list(progress(scans, "indexing", len(sizes)))
        remember(memo, {file.name: file for file in known})
        return known


def hub_files(hub: Hub, s: Settings, guess: bool = False) -> list[File]:
    """They are not read through, so the start of the first one stands for all."""
    files = index_hub(hub, s)
    first, seen = files[0], dict[str, Any]()

    def look() -> dict[str, Any]:
        if first.kind == "text":
            return {"separators": scan.has_separators(first, hub)}
        return {"column": scan.find_column(first, s.text_column, guess, hub)}

    if first.kind == "tokens" and not (first.offset or guess or s.tokenizer_name != "gpt2"):
        raise UserError(
            f"{first.name} in {hub.repo} holds bare ids, which may not be GPT-2's. Name the "
            "tokenizer that wrote them. If that is gpt2, download them and give --tokenizer=gpt2."
        )
    column_is_clear = s.text_column or first.column in columns.USUAL
    has_columns = first.kind not in ("text", "tokens")
    if (first.one_document and not guess) or (has_columns and not column_is_clear):
        memo = Cache(s.cache_dir).index / f"{digest([first.digest, guess or RULES])}.start"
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


def pin_revision(s: Settings) -> str | None:
    """The commit that the data set's revision means now. None for local data."""
    if not isinstance(hub := source_of(s, None), Hub):
        return None
    if re.fullmatch(r"[0-9a-f]{40}", hub.revision):
        return hub.revision
    last = Cache(s.cache_dir).index / f"{digest([hub.repo, hub.revision])}.commit"
    try:
        commit = hub.commit()
    except HubDown as error:
        if not last.exists():
            raise HubDown(f"dataset={s.dataset} is no local path, and {error}") from None
        notice(f"the hub is out of reach; using {hub.repo} as last seen, {last.read_text()}")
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


def split_by_name(index: Index, s: Settings) -> None:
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


def check_content(index: Index, s: Settings) -> None:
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


def build_index(source: list[Path] | Hub, s: Settings, began: dict[str, Any] | None) -> Index:
    if isinstance(source, Hub):
        index = Index(hub_files(source, s), source, began=began)
    else:
        index = Index(index_local(of_one_kind(s.dataset, source), s), began=began)
    check_content(index, s)
    # `datasets` has already picked the train split of anything on the hub but token shards.
    names_count = index.hub is None or index.files[0].kind == "tokens"
    if s.dataset != "stdlib" and s.named_splits and names_count:
        split_by_name(index, s)
    leave_out_copies(index)
    return index


def earlier_readings(source: list[Path] | Hub, s: Settings) -> Iterator[list[File]]:
    if isinstance(source, Hub):
        yield hub_files(source, s, guess=True)
        return
    for paths, tsv in earlier.readings(s.dataset, source):
        with suppress(UserError):  # the run did not read them in this way
            yield index_local(paths, s, tsv)


def earlier_index(source: list[Path] | Hub, s: Settings, began: dict[str, Any]) -> Index | None:
    hub = source if isinstance(source, Hub) else None
    for files in earlier_readings(source, s):
        for named in earlier.splits([file.name for file in files]):
            for top_up in (False, True):
                index = Index(with_splits(files, named), hub, top_up, began, [earlier.NOTE])
                if index.fingerprint == began["fingerprint"]:
                    return index
    return None


def open_index(
    s: Settings, revision: str | None, began: dict[str, Any] | None = None, training: bool = True
) -> Index:
    """`began` is the `data` of a run's record. Without `training`, all may be held out."""
    source = source_of(s, revision)
    if began and "rules" not in began and (index := earlier_index(source, s, began)):
        return index
    index = build_index(source, s, began)
    if not index.files or (training and all(file.split == "val" for file in index.files)):
        named = index.notes or index.files
        advice = ". To train on files named val or test, give --named_splits=False" * bool(named)
        raise UserError(
            "; ".join([f"{s.dataset} holds no text to train on", *index.notes]) + advice
        )
    return index
