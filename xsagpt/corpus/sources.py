"""Which files a `dataset` setting means."""

import glob
import os
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path

from xsagpt.corpus.formats import KINDS, TABLE_KINDS, suffix
from xsagpt.corpus.stdlib import prose_file, stdlib_files
from xsagpt.corpus.token_files import has_header
from xsagpt.system.console import UserError
from xsagpt.system.files import cache_root

NOT_DATA = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?|(dataset_infos?|dataset_dict|state)\.json|meta\.pkl"
    r"|cache-\w+\.arrow",  # what `datasets` leaves beside its data after a map or a filter
    re.I,
)
NOT_READ = {".xlsx", ".xls", ".npy", ".npz", ".zip", ".tar", ".tgz", ".pdf", ".docx", ".feather"}


@dataclass(frozen=True)
class HubName:
    repo: str
    config: str | None = None
    pattern: str | None = None  # spares listing the 25,000 files of FineWeb's default config


ALIASES = {
    "fineweb100b": HubName("HuggingFaceFW/fineweb", "sample-100BT", "sample/100BT/*.parquet"),
    "fineweb10b": HubName("HuggingFaceFW/fineweb", "sample-10BT", "sample/10BT/*.parquet"),
}


def is_output(folder: Path) -> bool:
    """Whether it holds a run, a sweep or a cache."""
    marks = [["config.json", "metrics.jsonl"], ["config.json", "checkpoints"], ["sweep.json"]]
    found = any(all((folder / name).exists() for name in names) for names in marks)
    return found or folder == cache_root() or (folder / "v1/tokens").is_dir()


def without_outputs(files: list[Path], root: Path, out_dir: str) -> list[Path]:
    """What we wrote below `root` ourselves is no data."""
    ours = {Path(os.path.abspath(name)) for name in ("out", out_dir)}

    @cache
    def is_ours(folder: Path) -> bool:
        if not folder.is_relative_to(root) or folder == root:
            return False
        return Path(os.path.abspath(folder)) in ours or is_output(folder) or is_ours(folder.parent)

    return sorted(path for path in files if path.is_file() and not is_ours(path.parent))


def local_path(dataset: str) -> Path | None:
    paths = Path(dataset).expanduser(), Path("data") / dataset  # the second as in nanoGPT
    return next((path.absolute() for path in paths if path.exists()), None)


def folder_files(folder: Path, out_dir: str) -> list[Path]:
    names = glob.glob("**", root_dir=folder, recursive=True)  # leaves hidden files out
    files = [folder / name for name in names if suffix(name) in KINDS | TABLE_KINDS]
    files = [path for path in files if not NOT_DATA.fullmatch(path.name)]
    if not (files := without_outputs(files, folder, out_dir)):
        raise UserError(f"{folder} holds no data file ({', '.join(KINDS | TABLE_KINDS)})")
    return files


def of_one_kind(dataset: str, files: list[Path]) -> list[Path]:
    """Those of a data set's files that are read. Only a folder can be ambiguous."""
    kinds = {kind_of(path.name): path for path in files}
    if len(kinds) == 1 or not (folder := local_path(dataset)):
        return files
    tokens = [path for path in files if kind_of(path.name) == "tokens"]
    # nanoGPT and llm.c keep the raw text beside the tokens made from it.
    if tokens and (folder / "train.bin" in tokens or all(map(has_header, tokens))):
        return tokens
    largest = max(files, key=lambda path: path.stat().st_size)
    ending = largest.name[largest.name.lower().rindex(suffix(largest.name)) :]
    pattern = os.path.join(glob.escape(dataset if Path(dataset).exists() else str(folder)), "**")
    raise UserError(
        f"{folder} holds files of several kinds, such as "
        f"{' and '.join(path.name for path in kinds.values())}. Say which are the data with a "
        f"pattern, such as --dataset={shlex.quote(f'{pattern}/*{ending}')}"
    )


def token_files(dataset: str) -> list[Path]:
    """Those on this machine that would be read. Any other fault is named as the data is opened."""
    with suppress(UserError):
        if isinstance(files := locate(dataset), list):
            return [path for path in of_one_kind(dataset, files) if kind_of(path.name) == "tokens"]
    return []


def locate(dataset: str, out_dir: str = "out") -> list[Path] | HubName:
    """Local files in a fixed order, or a data set on the hub. Uses no network."""
    if dataset == "stdlib":
        return stdlib_files()
    if dataset == "stdlib-prose":
        return [prose_file()]
    if dataset in ALIASES:
        return ALIASES[dataset]
    if path := local_path(dataset):
        return folder_files(path, out_dir) if path.is_dir() else [path]
    pattern = Path(dataset).expanduser()
    root = Path(*takewhile(lambda part: not glob.has_magic(part), pattern.parts)).absolute()
    matches = [Path(name).absolute() for name in glob.glob(str(pattern), recursive=True)]
    if files := without_outputs(matches, root, out_dir):
        return files
    hub = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)(?::(.+))?", dataset)
    if hub and suffix(hub[1]) not in KINDS | TABLE_KINDS:
        return HubName(hub[1], hub[2])
    raise UserError(
        f"dataset={dataset} matches no file or folder, and is not stdlib, stdlib-prose, "
        f"{', '.join(ALIASES)} or a hub data set (owner/name or owner/name:config)"
    )


def kind_of(name: str) -> str:
    """A file that the user names is text unless its suffix says otherwise."""
    return "other" if suffix(name) in NOT_READ else (KINDS | TABLE_KINDS).get(suffix(name), "text")
