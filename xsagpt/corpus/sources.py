"""Which files a `dataset` setting means."""

import glob
import re
from dataclasses import dataclass
from pathlib import Path

from xsagpt.console import UserError, notice
from xsagpt.corpus.formats import KINDS, TABLE_KINDS, suffix
from xsagpt.corpus.stdlib import prose_file, stdlib_files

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


def size_of(paths: list[Path]) -> int:
    return sum(path.stat().st_size for path in paths)


def folder_files(folder: Path, quiet: bool, tables: bool) -> list[Path]:
    files = [
        path
        for name in glob.glob("**", root_dir=folder, recursive=True)  # leaves hidden files out
        if (path := folder / name).is_file() and not NOT_DATA.fullmatch(path.name)
    ]
    # A nanoGPT folder keeps its raw text beside the tokens made from it.
    chosen = [path for path in files if kind_of(path.name) == "tokens"]
    if not chosen:
        chosen = [path for path in files if suffix(path.name) in KINDS]
        found = [path for path in files if tables and suffix(path.name) in TABLE_KINDS]
        if found and size_of(found) > size_of(chosen):  # a smaller one is a list of labels
            chosen += found
    if not chosen:
        raise UserError(f"{folder} holds no data file ({', '.join(KINDS | TABLE_KINDS)})")
    if not quiet and (left := sorted(set(files) - set(chosen))):
        names = ", ".join(path.name for path in left[:3])
        notice(f"{len(left)} other file(s) in {folder} are not read, such as {names}")
    return sorted(chosen)


def locate(dataset: str, quiet: bool = False, tables: bool = True) -> list[Path] | HubName:
    """Local files in a fixed order, or a data set on the hub. Uses no network."""
    if dataset == "stdlib":
        return stdlib_files()
    if dataset == "stdlib-prose":
        return [prose_file()]
    if dataset in ALIASES:
        return ALIASES[dataset]
    for path in (Path(dataset).expanduser(), Path("data") / dataset):  # the second as in nanoGPT
        if (path := path.absolute()).exists():
            return folder_files(path, quiet, tables) if path.is_dir() else [path]
    matches = [
        Path(p).absolute() for p in glob.glob(str(Path(dataset).expanduser()), recursive=True)
    ]
    if files := sorted(path for path in matches if path.is_file()):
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
