"""The Hugging Face hub: which files a data set has, and reading them by byte range, patiently."""

import io
import logging
import os
import time
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import Any, TypeVar

from xsagpt.console import UserError, notice
from xsagpt.corpus.sources import HubName, kind_of

T = TypeVar("T")
STALL_SECONDS = 30.0


class HubDown(UserError):
    """The hub did not answer within `data_timeout`."""


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def passing(error: BaseException) -> bool:
    """Whether waiting may help. The clients wrap transport errors in errors of their own."""
    for cause in causes(error):
        if status := getattr(getattr(cause, "response", None), "status_code", None):
            return status in (408, 429) or status >= 500
        # By name: huggingface_hub 1 raises httpx's classes, and 2 those of httpx2.
        if {"TransportError", "ConnectionError", "TimeoutError"} & {
            c.__name__ for c in type(cause).__mro__
        }:
            return True
    return False


class Hub:
    """One revision of one data set."""

    def __init__(self, repo: str, revision: str, patience: float) -> None:
        import huggingface_hub

        self.client: Any = huggingface_hub
        self.repo, self.revision, self.patience = repo, revision, patience
        logging.getLogger("huggingface_hub.utils._http").setLevel(logging.ERROR)

    def limit_stalls(self, request: Any) -> None:
        """The client sets no time-out on listings, so a silent server would hang it for ever."""
        seconds = min(STALL_SECONDS, self.patience / 3)
        request.extensions["timeout"] = dict.fromkeys(["connect", "read", "write", "pool"], seconds)

    def retry(self, call: Callable[[], T]) -> T:
        start, pause, told = time.monotonic(), 0.1, False
        while True:
            hooks = self.client.get_session().event_hooks["request"]
            hooks[:] = [h for h in hooks if h.__name__ != "limit_stalls"] + [self.limit_stalls]
            try:
                return call()
            except UserError:
                raise
            except Exception as error:
                reason = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
                if self.client.constants.HF_HUB_OFFLINE:
                    raise HubDown(f"{self.repo} is not cached, and HF_HUB_OFFLINE is set") from None
                if not passing(error):
                    raise UserError(
                        f"{self.repo} is no local path, and the hub says: {reason}"
                    ) from None
                waited = time.monotonic() - start
                if waited >= self.patience:
                    raise HubDown(
                        f"the hub has not delivered {self.repo} for {waited:.0f} s ({reason})"
                    ) from None
                if waited > 10 and not told:
                    notice(
                        f"waiting up to {self.patience:.0f} s for the hub ({reason})",
                        every_rank=True,
                    )
                    told = True
                asked = getattr(getattr(error, "response", None), "headers", {}).get(
                    "Retry-After", ""
                )
                time.sleep(
                    min(max(pause, int(asked) if asked.isdigit() else 0), self.patience - waited)
                )
                pause = min(2 * pause, 15)

    def commit(self) -> str:
        api = self.client.HfApi()
        return self.retry(lambda: api.dataset_info(self.repo, revision=self.revision).sha)

    def sizes(self, folder: str) -> dict[str, int]:
        """Bytes of each file in one folder."""
        api, where = self.client.HfApi(), {"revision": self.revision, "repo_type": "dataset"}
        entries = self.retry(lambda: list(api.list_repo_tree(self.repo, folder or None, **where)))
        return {entry.path: entry.size for entry in entries if hasattr(entry, "size")}

    def files(self, name: HubName) -> dict[str, int]:
        """The token shards at the top of the repository, or else the files of the train split."""
        if name.config is None:
            shards = {
                path: size for path, size in self.sizes("").items() if kind_of(path) == "tokens"
            }
            if any("train" in path for path in shards):
                return shards
        datasets = quiet_datasets()
        builder = self.retry(
            lambda: datasets.load_dataset_builder(
                self.repo, name.config, data_files=name.pattern, revision=self.revision
            )
        )
        by_split = {str(split): urls for split, urls in builder.config.data_files.items()}
        if "train" not in by_split:
            raise UserError(f"{self.repo} has no train split, only: {', '.join(by_split)}")
        paths = [url.split(f"@{self.revision}/", 1)[1] for url in by_split["train"]]
        folders = {str(PurePosixPath(path).parent).removeprefix(".") for path in paths}
        sizes = {path: size for folder in folders for path, size in self.sizes(folder).items()}
        return {path: sizes[path] for path in paths}

    def read(self, path: str, start: int, stop: int) -> bytes:
        url = self.client.hf_hub_url(self.repo, path, repo_type="dataset", revision=self.revision)
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        headers |= self.client.utils.build_hf_headers()

        def get() -> bytes:
            with self.client.get_session().stream("GET", url, headers=headers) as response:
                if response.status_code == 200 and response.headers.get("Content-Length") != str(
                    stop - start
                ):
                    raise UserError(f"the server of {url} ignores range requests")
                content = response.read()
            self.client.hf_raise_for_status(response)
            if len(content) != stop - start:
                raise ConnectionError(f"{len(content)} of {stop - start} bytes arrived")
            return content

        return self.retry(get)

    def rows(self, config: str | None, path: str) -> Iterator[dict[str, Any]]:
        """The rows of a file in a format that only `datasets` reads, such as CSV or Arrow."""
        load, done, rows = quiet_datasets().load_dataset, 0, None

        def advance() -> dict[str, Any] | None:
            nonlocal rows
            current, rows = rows, None  # a stream that has raised is dead: open it again
            if current is None:
                stream = load(
                    self.repo, config, data_files=path, revision=self.revision, streaming=True
                )
                current = iter(stream["train"].skip(done))
            row, rows = next(current, None), current
            return row

        while (row := self.retry(advance)) is not None:
            done += 1
            yield row


class RemoteFile(io.RawIOBase):
    """A file on the hub that downloads exactly the bytes that are read."""

    def __init__(self, hub: Hub, path: str, size: int) -> None:
        self.hub, self.path, self.size, self.position = hub, path, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self.size - self.position))
        if count:
            buffer[:count] = self.hub.read(self.path, self.position, self.position + count)
        self.position += count
        return count


def quiet_datasets() -> Any:
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    return datasets
