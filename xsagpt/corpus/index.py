"""The index of a data set: its files, scanned once, and what each is used for."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock
from tqdm import tqdm

from xsagpt.console import UserError, notice
from xsagpt.corpus import columns, remarks
from xsagpt.corpus.cache import Cache, keep
from xsagpt.corpus.hub import Hub, HubDown
from xsagpt.corpus.scan import File, first_marker, first_rows, scan_local, scan_remote, unit_weight
from xsagpt.corpus.sources import HubName, kind_of, locate
from xsagpt.corpus.splits import first_splits, named_splits
from xsagpt.corpus.token_files import check_ids
from xsagpt.files import digest, read_json, write_atomic
from xsagpt.tokenizer import id_bytes, vocab_size

if TYPE_CHECKING:
    from xsagpt.configurator import Settings

# The rules by which files are read. A run keeps those that it began with.
# 1: any guessed column is taken, and a folder's tables are left out. 2: every TSV file is quoted.
RULES = 3


@dataclass
class Index:
    files: list[File]
    hub: HubName | None = None
    revision: str | None = None
    top_up: bool = False  # the validation files hold less than val_fraction asks for
    remarks: list[str] = field(default_factory=list)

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
    try:
        stored = json.loads(path.read_bytes())
        whole = stored["digest"] == digest(stored["files"])
        return {key: File(**file) for key, file in stored["files"].items()} if whole else {}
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


def index_local(paths: list[Path], s: "Settings", cache: Cache, rules: int) -> list[File]:
    check_guess, check_quoting = rules >= 2, rules >= 3
    how = [s.text_column, unit_weight(s), s.document_separator, check_guess, *wide_ids(s)]
    if check_quoting and any(kind_of(path.name) == "tsv" for path in paths):
        how.append("quoting")  # scan again. Cached tokens are named by their text, so none is stale
    memo = cache.index / f"{digest([s.dataset, str(paths[0]), *how])}.json"
    with FileLock(memo.with_suffix(".lock")):
        known, files = recall(memo), {}
        try:
            for path in progress(paths, len(paths)):
                stat = path.stat()
                key = f"{path} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
                files[key] = known.get(key) or scan_local(path, s, check_guess, check_quoting)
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


def look_into_hub(index: Index, s: "Settings", cache: Cache, check_guess: bool) -> None:
    """Files on the hub are not read through, so the start of the first one stands for all."""
    assert index.hub and index.revision
    first, repo, config, revision = index.files[0], index.hub.repo, index.hub.config, index.revision

    def look() -> dict[str, str | None]:
        hub = Hub(repo, revision, s.data_timeout, cache)
        if first.kind == "text":
            return {"marker": first_marker(first, hub)}
        column, rows = first_rows(first, s.text_column, hub, config)
        if check_guess and columns.is_guess(column, s.text_column):
            columns.check_guess(f"{first.name} in {hub.repo}", str(column), rows)
        return {"column": column}

    seen: dict[str, Any] = {}
    column_is_clear = first.column and not columns.is_guess(first.column, s.text_column)
    if first.one_document or (first.kind not in ("text", "tokens") and not column_is_clear):
        memo = cache.index / f"{digest([first.digest, check_guess])}.start"
        try:
            with FileLock(memo.with_suffix(".lock")):
                seen = read_json(memo) or look()
                keep(memo, json.dumps(seen).encode())
        except HubDown as error:  # its tokens may all be in the cache
            index.remarks.append(f"the start of {first.name} could not be checked: {error}")
    first.marker = seen.get("marker")
    for file in index.files:
        file.found = file.column or seen.get("column")


def pin_revision(s: "Settings") -> str | None:
    """The commit that the data set's revision means now. None for local data."""
    name, wanted = locate(s.dataset, quiet=True), s.dataset_revision or "main"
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


def split_by_name(index: Index, s: "Settings", first_rules: bool) -> None:
    named = (first_splits if first_rules else named_splits)([file.name for file in index.files])
    index.remarks += remarks.on_names(index.files, named)
    index.files = [
        replace(file, split=split) if split in ("val", "test") else file
        for file, split in zip(index.files, named, strict=True)
    ]
    val, train = (
        sum(sum(file.weights) for file in index.files if file.split == split)
        for split in ("val", "train")
    )
    if not s.val_fraction or not val:
        return
    # Where every file is named for its split, those names are no accident.
    all_named = set(named) <= {"train", "val", "test"}
    index.top_up = not all_named and val < s.val_fraction * (val + train)
    if not index.top_up:
        index.remarks.append(
            f"val_fraction={s.val_fraction} is not used, since some files are named for "
            "validation. To use it instead of the names, set named_splits=False."
        )


def build_index(s: "Settings", revision: str | None, rules: int) -> Index:
    first_rules = rules == 1
    source = locate(s.dataset, quiet=rules < RULES, tables=not first_rules)
    cache = Cache(s.cache_dir)
    if isinstance(source, HubName):
        assert revision is not None
        index = Index(index_hub(source, revision, s, cache), source, revision)
        look_into_hub(index, s, cache, check_guess=not first_rules)
    else:
        index = Index(index_local(source, s, cache, rules))
    # `datasets` has already picked the train split of anything on the hub but token shards.
    names_count = index.hub is None or index.files[0].kind == "tokens"
    if s.dataset != "stdlib" and s.named_splits and names_count:
        split_by_name(index, s, first_rules)
    for file in index.files:
        check_ids(file.largest_id, vocab_size(s.tokenizer_name), file.name, file.width)
    index.remarks += remarks.on_content(index.files, s)
    index.files = [file for file in index.files if file.split != "test" and any(file.weights)]
    if not any(file.split == "train" for file in index.files):
        raise UserError(f"{s.dataset} holds no text to train on")
    return index


def open_index(s: "Settings", revision: str | None, began_with: str | None = None) -> Index:
    """`began_with` is a run's fingerprint: it keeps an earlier release's rules if it needs them."""

    def as_it_began() -> Index | None:
        for rules in range(RULES - 1, 0, -1) if began_with else ():
            with suppress(UserError):
                if (old := build_index(s, revision, rules)).fingerprint == began_with:
                    old.remarks.append(
                        f"this run began under earlier rules for reading {s.dataset}, and keeps "
                        "its old batches and validation text. A new run would choose other files, "
                        "columns or rows, or refuse them, so the two cannot be compared."
                    )
                    return old
        return None

    try:
        index = build_index(s, revision, RULES)
    except HubDown:
        raise
    except UserError:
        if not (old := as_it_began()):
            raise
        index = old
    if index.fingerprint != began_with:
        index = as_it_began() or index
    for remark in index.remarks:
        notice(remark)
    return index
