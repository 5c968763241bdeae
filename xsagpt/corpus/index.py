"""The index of a data set: its files, their identity, and the pieces that can be read alone."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash
from filelock import FileLock
from tqdm import tqdm

from xsagpt.console import UserError, notice
from xsagpt.corpus import formats
from xsagpt.corpus.cache import Cache
from xsagpt.corpus.hub import Hub, HubDown
from xsagpt.corpus.sources import HubName, kind_of, locate, splits
from xsagpt.files import digest, file_digest, write_atomic, write_json
from xsagpt.tokenizer import vocab_size

if TYPE_CHECKING:
    from xsagpt.configurator import Settings

BYTES_PER_TOKEN = 4  # turns counts of tokens into weights
MAX_REREADS = 64  # pieces of a file that must be read from its start to reach any of them


@dataclass
class File:
    name: str  # a path on this machine, or in the hub's repository
    kind: str  # text, json, parquet, tokens, or table (whatever else `datasets` reads)
    size: int
    digest: str  # of its content; on the hub, of its revision and path
    # Piece i is cuts[i]..cuts[i + 1], counted in records, row groups or tokens. None is the end.
    cuts: list[Any] = field(default_factory=lambda: [0])
    weights: list[int] = field(default_factory=list)  # roughly the bytes of text in each piece
    marks: list[Any] = field(default_factory=list)  # where each piece starts, if it can be sought
    column: str | None = None
    modified: int = 0  # its mtime when scanned: no part of its identity
    offset: int = 0  # bytes before the first token
    largest_id: int = 0
    skipped: int = 0
    replaced: int = 0
    split: str = "train"


@dataclass
class Index:
    files: list[File]
    hub: HubName | None = None
    revision: str | None = None

    @property
    def fingerprint(self) -> str:
        return digest([[file.digest, file.split, len(file.weights)] for file in self.files])


def unit_weight(s: "Settings") -> int:
    """Bytes of text in a unit, of which about 64 are shuffled together."""
    return max(64, int(s.shuffle_mb * 2**20 / 64))


def stretch(unit: int) -> int:
    """Characters in one record of a text file."""
    return min(unit, 2**15)


def cut_records(file: File, records: formats.Records, unit: int) -> None:
    """Read a text or JSON file through once: check it, hash what it says, and cut it."""
    hasher, weight, count = xxhash.xxh3_128(file.kind.encode()), 0, 0
    file.marks = [None]
    for count, record in enumerate(records, 1):
        text, replaced = formats.clean(record)
        file.replaced += replaced
        if not text:
            file.skipped += 1
            continue
        hasher.update(text.encode() + b"\xff")  # no UTF-8 holds that byte
        weight += len(text)
        if weight >= unit:
            file.cuts.append(count)
            file.weights.append(weight)
            file.marks.append(records.mark())
            weight = 0
    if weight:
        file.cuts.append(count)
        file.weights.append(weight)
    file.digest = hasher.hexdigest()
    if not any(file.marks) and len(file.weights) > MAX_REREADS:
        n = -(-len(file.weights) // MAX_REREADS)
        file.cuts = [*file.cuts[:-1:n], file.cuts[-1]]
        file.weights = [sum(file.weights[i : i + n]) for i in range(0, len(file.weights), n)]


def cut_tokens(file: File, head: bytes, unit: int) -> None:
    file.offset, count = formats.token_layout(head, file.size, file.name)
    file.cuts = [*range(0, count, unit), count]
    file.weights = [BYTES_PER_TOKEN * min(unit, count - start) for start in file.cuts[:-1]]


def cut_parquet(file: File, footer: Path, wanted: str | None) -> None:
    import pyarrow.parquet as pq

    file.column, file.weights = formats.parquet_groups(pq.read_metadata(footer), file.name, wanted)
    file.cuts = list(range(len(file.weights) + 1))
    file.digest = digest([file.digest, file.column])


def scan_local(path: Path, wanted: str | None, unit: int) -> File:
    stat = path.stat()
    file = File(
        str(path), kind_of(path.name), stat.st_size, "", column=wanted, modified=stat.st_mtime_ns
    )
    if file.kind == "table":
        raise UserError(f"{path}: this format is not read. Save it as JSONL, parquet or text.")
    with formats.reading(file.name), path.open("rb") as raw:
        if file.kind == "parquet":
            file.digest = file_digest(path)
            cut_parquet(file, path, wanted)
        elif file.kind == "tokens":
            cut_tokens(file, raw.read(formats.LLMC_HEADER), unit)
            hasher = xxhash.xxh3_128()
            for tokens in formats.read_tokens(raw, file.offset, file.cuts[-1]):
                hasher.update(tokens.data)
                file.largest_id = max(file.largest_id, int(tokens.max()))
            file.digest = hasher.hexdigest()
        else:
            cut_records(
                file, formats.Records(raw, file.name, file.kind, wanted, stretch(unit)), unit
            )
    return file


def remote_footer(hub: Hub, file: File, cache: Cache) -> Path:
    """A parquet file's footer, kept so that each row group does not download it again."""
    path = cache.bounded / f"{digest([hub.repo, hub.revision, file.name])}.footer"
    if not cache.touch(path):
        tail = hub.read(file.name, max(0, file.size - 8), file.size)
        length = int.from_bytes(tail[:4], "little") + 8
        if tail[4:] != b"PAR1" or length > file.size:
            raise UserError(f"{file.name} in {hub.repo} is not a whole parquet file")
        write_atomic(path, b"PAR1" + hub.read(file.name, file.size - length, file.size))
    return path


def scan_remote(hub: Hub, path: str, size: int, s: "Settings", cache: Cache) -> File:
    kind = kind_of(path) if formats.suffix(path) in formats.KINDS else "table"
    file = File(path, kind, size, digest([hub.repo, hub.revision, path]), column=s.text_column)
    with formats.reading(path):
        if kind == "parquet":
            cut_parquet(file, remote_footer(hub, file, cache), s.text_column)
        elif kind == "tokens":
            cut_tokens(file, hub.read(path, 0, min(size, formats.LLMC_HEADER)), unit_weight(s))
        else:  # no way in but from the start, so the whole file is one piece
            packed = not path.lower().endswith(formats.suffix(path))
            file.cuts, file.weights = [0, None], [size * (3 if packed else 1)]
            file.digest = digest([file.digest, s.text_column])
    return file


def progress(items: Any, total: int) -> Any:
    return tqdm(
        items, "indexing", total, unit="file", delay=2, leave=False, disable=not sys.stderr.isatty()
    )


def recall(path: Path) -> dict[str, File]:
    """What an earlier scan found. A damaged record only costs another scan."""
    try:
        stored = json.loads(path.read_bytes())
        whole = stored["digest"] == digest(stored["files"])
        return {key: File(**file) for key, file in stored["files"].items()} if whole else {}
    except (OSError, ValueError, KeyError):
        return {}


def remember(path: Path, files: dict[str, File]) -> None:
    stored = {key: vars(file) for key, file in files.items()}
    write_json(path, {"digest": digest(stored), "files": stored}, indent=None)


def index_local(paths: list[Path], s: "Settings", cache: Cache) -> list[File]:
    memo = cache.index / f"{digest([s.dataset, str(paths[0]), s.text_column, unit_weight(s)])}.json"
    with FileLock(memo.with_suffix(".lock")):
        known, files = recall(memo), {}
        try:
            for path in progress(paths, len(paths)):
                stat = path.stat()
                key = f"{path} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
                files[key] = known.get(key) or scan_local(path, s.text_column, unit_weight(s))
        finally:  # an interrupted scan keeps the files that it finished
            if files.keys() - known.keys():
                remember(memo, files if len(files) == len(paths) else known | files)
    return list(files.values())


def index_hub(name: HubName, revision: str, s: "Settings", cache: Cache) -> list[File]:
    memo = cache.index / f"{digest([asdict(name), revision, s.text_column, unit_weight(s)])}.json"
    with FileLock(memo.with_suffix(".lock")):
        if not (files := recall(memo)):
            hub = Hub(name.repo, revision, s.data_timeout)
            sizes = sorted(hub.files(name).items())
            with ThreadPoolExecutor(16) as pool:
                scans = pool.map(lambda item: scan_remote(hub, item[0], item[1], s, cache), sizes)
                files = {file.name: file for file in progress(scans, len(sizes))}
            remember(memo, files)
    return list(files.values())


def pin_revision(s: "Settings") -> str | None:
    """The commit that the data set's revision means now. None for local data."""
    name, wanted = locate(s.dataset, quiet=True), s.dataset_revision or "main"
    if not isinstance(name, HubName):
        return None
    if re.fullmatch(r"[0-9a-f]{40}", wanted):
        return wanted
    last = Cache(s.cache_dir).index / f"{digest([name.repo, wanted])}.commit"
    try:  # nothing is at stake yet, so a machine with no network should hear of it soon
        commit = Hub(name.repo, wanted, min(s.data_timeout, 20)).commit()
    except HubDown as error:
        if not last.exists():
            raise HubDown(f"dataset={s.dataset} is no local path, and {error}") from None
        notice(f"the hub is out of reach; using {name.repo} as last seen, {last.read_text()}")
        return last.read_text()
    write_atomic(last, commit.encode())
    return commit


def open_index(s: "Settings", revision: str | None) -> Index:
    source, cache = locate(s.dataset), Cache(s.cache_dir)
    if isinstance(source, HubName):
        assert revision is not None
        index = Index(index_hub(source, revision, s, cache), source, revision)
    else:
        index = Index(index_local(source, s, cache))
    # `datasets` has already picked the train split of anything on the hub but token shards.
    if s.dataset != "stdlib" and (index.hub is None or index.files[0].kind == "tokens"):
        named = splits([file.name for file in index.files])
        index.files = [replace(f, split=split) for f, split in zip(index.files, named, strict=True)]
        if "test" in named:
            notice(f"{named.count('test')} file(s) named test are neither trained nor validated on")
    for file in index.files:
        formats.check_ids(file.largest_id, vocab_size(s.tokenizer_name), file.name)
    skipped, replaced = sum(f.skipped for f in index.files), sum(f.replaced for f in index.files)
    if skipped or replaced:
        notice(
            f"{s.dataset}: {skipped} empty record(s) skipped, {replaced} lone surrogate(s) replaced"
        )
    index.files = [file for file in index.files if file.split != "test" and any(file.weights)]
    if not any(file.split == "train" for file in index.files):
        raise UserError(f"{s.dataset} holds no text to train on")
    return index
