"""The Hugging Face hub: which files a data set has, and reading them by byte range, patiently."""

import io
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import Any, TypeVar
from urllib.parse import urlsplit

from xsagpt.console import UserError, notice
from xsagpt.corpus.cache import Cache
from xsagpt.corpus.links import Links
from xsagpt.corpus.sources import HubName, kind_of

T = TypeVar("T")
STALL_SECONDS = 30.0
REFUSED = (400, 401, 403, 404, 410)  # what CDNs answer to a signed URL that has expired


class HubDown(UserError):
    """The hub did not answer within `data_timeout`."""


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def response_to(error: BaseException) -> Any:
    """The clients wrap HTTP and transport errors in errors of their own."""
    responses = (getattr(cause, "response", None) for cause in causes(error))
    return next((response for response in responses if response is not None), None)


def passing(error: BaseException) -> bool:
    """Whether waiting may help."""
    if (response := response_to(error)) is not None:
        expired = response.status_code in (403, 410) and bool(response.history)  # after a redirect
        return expired or response.status_code in (408, 429) or response.status_code >= 500
    for cause in causes(error):
        # By name: huggingface_hub 1 raises httpx's classes, and 2 those of httpx2.
        if {"TransportError", "ConnectionError", "TimeoutError"} & {
            c.__name__ for c in type(cause).__mro__
        }:
            return True
    return False


class Hub:
    """One revision of one data set."""

    def __init__(self, repo: str, revision: str, patience: float, cache: Cache) -> None:
        import huggingface_hub

        self.client: Any = huggingface_hub
        self.repo, self.revision, self.patience = repo, revision, patience
        self.cache, self.links = cache, Links(cache.links)
        logging.getLogger("huggingface_hub.utils._http").setLevel(logging.ERROR)

    def limit_stalls(self, request: Any) -> None:
        """The client sets no time-out on listings, so a silent server would hang it for ever."""
        seconds = min(STALL_SECONDS, self.patience / 3)
        request.extensions["timeout"] = dict.fromkeys(["connect", "read", "write", "pool"], seconds)

    def note_quota(self, response: Any) -> int:
        """The seconds for which the hub asks to be left alone. All who share the cache obey."""
        limit = self.client.utils.parse_ratelimit_headers(response.headers)
        asked = response.headers.get("Retry-After", "")
        seconds = int(asked) if asked.isdigit() else 0
        if limit and limit.remaining == 0:
            seconds = limit.reset_in_seconds + 1
        if seconds:
            self.links.hold(seconds)
        return seconds

    def retry(self, call: Callable[[], T], refusal: str, patience: float | None = None) -> T:
        """Until a deadline, and around calls that `datasets` makes: http_backoff does neither.

        A shorter `patience` is for a hub that is out of reach, not for one that asks us to wait.
        """
        start, pause, told = time.monotonic(), 0.1, False
        while True:
            hooks = self.client.get_session().event_hooks["request"]
            hooks[:] = [h for h in hooks if h.__name__ != "limit_stalls"] + [self.limit_stalls]
            try:
                return call()
            except UserError:
                raise
            except Exception as error:
                # The query of a signed URL is a credential.
                message = re.sub(r"(https?://[^\s?]+)\?[^\s']+", r"\1", str(error))
                reason = f"{type(error).__name__}: {' '.join(message.split())[:300]}"
                if self.client.constants.HF_HUB_OFFLINE:
                    raise HubDown(f"{self.repo} is not cached, and HF_HUB_OFFLINE is set") from None
                if not passing(error):
                    raise UserError(f"{refusal}, and the hub says: {reason}") from None
                response = response_to(error)
                held = 0 if response is None else self.note_quota(response)
            waited = time.monotonic() - start
            left = (self.patience if held else patience or self.patience) - waited
            if left <= 0:
                raise HubDown(
                    f"the hub has not delivered {self.repo} for {waited:.0f} s ({reason})"
                )
            if waited + held > 10 and not told:
                notice(f"waiting up to {left:.0f} s for the hub ({reason})", every_rank=True)
                told = True
            time.sleep(min(max(pause, held), left))
            pause = min(2 * pause, 15)

    def ask(self, call: Callable[[], T], patience: float | None = None) -> T:
        return self.retry(call, f"{self.repo} is no local path", patience)

    def commit(self) -> str:
        """Nothing is at stake yet, so a machine with no network should hear of it soon."""
        api, patience = self.client.HfApi(), min(self.patience, 20)
        return self.ask(lambda: api.dataset_info(self.repo, revision=self.revision).sha, patience)

    def sizes(self, folder: str) -> dict[str, int]:
        """Bytes of each file in one folder."""
        api, where = self.client.HfApi(), {"revision": self.revision, "repo_type": "dataset"}
        entries = self.ask(lambda: list(api.list_repo_tree(self.repo, folder or None, **where)))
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
        builder = self.ask(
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

    def url(self, path: str) -> str:
        return self.client.hf_hub_url(self.repo, path, repo_type="dataset", revision=self.revision)

    def get_range(self, url: str, start: int, stop: int) -> Any:
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        if urlsplit(url)[:2] == urlsplit(self.client.constants.ENDPOINT)[:2]:
            headers |= self.client.utils.build_hf_headers()  # the token is not for the CDN
        with self.client.get_session().stream("GET", url, headers=headers) as response:
            length = response.headers.get("Content-Length")
            if response.status_code == 200 and length != str(stop - start):
                raise UserError(f"the server of {self.repo} ignores range requests")
            response.read()
        return response

    def read(self, path: str, start: int, stop: int) -> bytes:
        url, deadline = self.url(path), time.monotonic() + self.patience

        def resolve() -> Any:
            time.sleep(max(0, min(self.links.held_for(), deadline - time.monotonic())))
            response = self.get_range(url, start, stop)
            self.note_quota([*response.history, response][0])
            if response.history and response.status_code not in REFUSED:
                self.links.put(url, str(response.url))
            return response

        def reuse() -> Any:
            if signed := self.links.get(url):
                response = self.get_range(signed, start, stop)
                if response.status_code not in REFUSED:
                    return response
                self.links.drop(url)
            return None

        def get() -> bytes:
            response = reuse() or resolve()
            if response.status_code == 429 and response.url == url:  # the old URL may do meanwhile
                response = reuse() or response
            self.client.hf_raise_for_status(response)
            if len(response.content) != stop - start:
                raise ConnectionError(f"{len(response.content)} of {stop - start} bytes arrived")
            return response.content

        return self.retry(get, f"{path} in {self.repo} cannot be read")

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

        while (row := self.retry(advance, f"{path} in {self.repo} cannot be read")) is not None:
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
