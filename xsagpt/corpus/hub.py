"""The Hugging Face hub: which files a data set has, and reading them by byte range, patiently.

The hub counts each /resolve/ of a file against a quota, and answers with a signed URL on a CDN,
where reads are not counted. A signed URL opens a private data set to whoever has it, so it stays
in memory: ranks and their workers hand it to one another.
"""

import logging
import random
import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import Any, TypeVar
from urllib.parse import parse_qs, urlsplit

import huggingface_hub as client
from fsspec.spec import AbstractBufferedFile

from xsagpt.corpus.sources import HubName, kind_of
from xsagpt.system.console import UserError, notice

T = TypeVar("T")
Links = dict[str, tuple[str, float]]  # commit/path -> (its signed URL, when to renew that)
LINKS: Links = {}
LIFETIME = 3600.0  # seconds, of a signed URL that does not say
STALL_SECONDS = 30.0
REFUSED = (400, 401, 403, 404, 410)  # what CDNs answer to a signed URL that has expired
# By name: huggingface_hub 1 raises httpx's classes, and 2 those of httpx2.
NETWORK_ERRORS = {"TransportError", "ConnectionError", "TimeoutError"}
logging.getLogger("huggingface_hub.utils._http").setLevel(logging.ERROR)


class HubDown(UserError):
    """The hub did not answer within `data_timeout`."""


def keep_link(key: str, signed: str) -> None:
    """It is renewed at a random age: URLs that were signed together would expire together."""
    expires = parse_qs(urlsplit(signed).query).get("Expires", [""])[0]
    left = int(expires) - time.time() if expires.isdigit() else 0
    age = random.SystemRandom().uniform(0.2, 1) * (left if left > 0 else LIFETIME)
    LINKS[key] = signed, time.time() + age


def seconds_to_wait(error: BaseException | None) -> int | None:
    """As the hub asks, or 0 if it does not say. None if waiting will not help."""
    while error:  # the clients wrap HTTP and transport errors in errors of their own
        if (response := getattr(error, "response", None)) is not None:
            if response.status_code < 500 and response.status_code not in (408, 429):
                return None
            limit = client.utils.parse_ratelimit_headers(response.headers)
            if limit and limit.remaining == 0:
                return limit.reset_in_seconds + 1
            return int(asked) if (asked := response.headers.get("Retry-After", "")).isdigit() else 0
        if NETWORK_ERRORS & {kind.__name__ for kind in type(error).__mro__}:
            return 0
        error = error.__cause__ or error.__context__
    return None


@dataclass(frozen=True, kw_only=True)
class Hub(HubName):
    """One revision of one data set."""

    revision: str
    patience: float  # seconds
    cache_dir: str | None = None

    def links(self, paths: Iterable[str]) -> Links:
        """What another process adds to its LINKS to read these files without resolving them."""
        keys = (f"{self.revision}/{path}" for path in paths)
        return {key: link for key in keys if (link := LINKS.get(key))}

    def limit_stalls(self, request: Any) -> None:
        """The client sets no time-out on listings, so a silent server would hang it for ever."""
        seconds = min(STALL_SECONDS, self.patience / 3)
        request.extensions["timeout"] = dict.fromkeys(["connect", "read", "write", "pool"], seconds)

    def retry(self, call: Callable[[], T], path: str = "", patience: float | None = None) -> T:
        """Until a deadline, and around calls that `datasets` makes: http_backoff does neither.

        A shorter `patience` is for a hub that is out of reach, not for one that asks us to wait.
        """
        start, pause, told = time.monotonic(), 0.1, False
        what = f"{path} in {self.repo} cannot be read" if path else f"{self.repo} is no local path"
        while True:
            hooks = client.get_session().event_hooks["request"]
            hooks[:] = [h for h in hooks if h.__name__ != "limit_stalls"] + [self.limit_stalls]
            try:
                return call()
            except UserError:
                raise
            except Exception as error:
                message = re.sub(r"(https?://[^\s?]+)\?[^\s']+", r"\1", str(error))  # no signature
                reason = f"{type(error).__name__}: {' '.join(message.split())[:300]}"
                if client.constants.HF_HUB_OFFLINE:
                    raise HubDown(f"{self.repo} is not cached, and HF_HUB_OFFLINE is set") from None
                if (asked := seconds_to_wait(error)) is None:
                    raise UserError(f"{what}, and the hub says: {reason}") from None
            waited = time.monotonic() - start
            left = (self.patience if asked else patience or self.patience) - waited
            if left <= 0:
                raise HubDown(
                    f"the hub has not delivered {self.repo} for {waited:.0f} s ({reason})"
                )
            if waited + asked > 10 and not told:
                notice(f"waiting up to {left:.0f} s for the hub ({reason})", every_rank=True)
                told = True
            time.sleep(min(max(pause, asked), left))
            pause = min(2 * pause, 15)

    def commit(self) -> str:
        """Nothing is at stake yet, so a machine with no network should hear of it soon."""
        info, soon = client.HfApi().dataset_info, min(self.patience, 20)
        return self.retry(lambda: str(info(self.repo, revision=self.revision).sha), patience=soon)

    def sizes(self, folder: str) -> dict[str, int]:
        """Bytes of each file in one folder."""
        tree = partial(client.HfApi().list_repo_tree, revision=self.revision, repo_type="dataset")
        entries = self.retry(lambda: list(tree(self.repo, folder or None)))
        return {entry.path: entry.size for entry in entries if hasattr(entry, "size")}

    def files(self) -> dict[str, int]:
        """The token shards at the top of the repository, or else the files of the train split."""
        if self.config is None:
            shards = {
                path: size for path, size in self.sizes("").items() if kind_of(path) == "tokens"
            }
            if any("train" in path for path in shards):
                return shards
        datasets = quiet_datasets()
        builder = self.retry(
            lambda: datasets.load_dataset_builder(
                self.repo, self.config, data_files=self.pattern, revision=self.revision
            )
        )
        by_split = {str(split): urls for split, urls in builder.config.data_files.items()}
        if "train" not in by_split:
            raise UserError(f"{self.repo} has no train split, only: {', '.join(by_split)}")
        paths = [url.split(f"@{self.revision}/", 1)[1] for url in by_split["train"]]
        folders = {str(PurePosixPath(path).parent).removeprefix(".") for path in paths}
        sizes = {path: size for folder in folders for path, size in self.sizes(folder).items()}
        return {path: sizes[path] for path in paths}

    def link(self, path: str) -> str:
        """Where a file's bytes are. No Range is sent, since the hub may bind the URL to it."""
        key = f"{self.revision}/{path}"
        signed, due = LINKS.get(key, ("", 0.0))
        if time.time() >= due:
            url = client.hf_hub_url(self.repo, path, repo_type="dataset", revision=self.revision)
            try:
                keep_link(key, signed := client.get_hf_file_metadata(url).location)
            except Exception as error:
                if not (signed and (asked := seconds_to_wait(error))):
                    raise
                LINKS[key] = signed, time.time() + asked  # it serves while the quota is spent
        return signed

    def read(self, path: str, start: int, stop: int) -> bytes:
        def get() -> bytes:
            url = self.link(path)
            headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
            if urlsplit(url)[:2] == urlsplit(client.constants.ENDPOINT)[:2]:
                headers |= client.utils.build_hf_headers()  # the token is not for the CDN
            with client.get_session().stream("GET", url, headers=headers) as response:
                length = response.headers.get("Content-Length")
                if response.status_code == 200 and length != str(stop - start):
                    raise UserError(f"the server of {self.repo} ignores range requests")
                response.read()
            if response.status_code in REFUSED:
                LINKS.pop(f"{self.revision}/{path}", None)
                raise ConnectionError(f"the URL of {path} is refused with {response.status_code}")
            client.utils.hf_raise_for_status(response)
            if len(response.content) != stop - start:
                raise ConnectionError(f"{len(response.content)} of {stop - start} bytes arrived")
            return response.content

        return self.retry(get, path)

    def rows(self, path: str) -> Iterator[dict[str, Any]]:
        """The rows of a file in a format that only `datasets` reads, such as CSV or Arrow."""
        load, done, rows = quiet_datasets().load_dataset, 0, None

        def advance() -> dict[str, Any] | None:
            nonlocal rows
            current, rows = rows, None  # a stream that has raised is dead: open it again
            if current is None:
                stream = load(
                    self.repo, self.config, data_files=path, revision=self.revision, streaming=True
                )
                current = iter(stream["train"].skip(done))
            row, rows = next(current, None), current
            return row

        while (row := self.retry(advance, path)) is not None:
            done += 1
            yield row


class RemoteFile(AbstractBufferedFile):
    """A file on the hub that downloads exactly the bytes that are read."""

    def __init__(self, hub: Hub, path: str, size: int) -> None:
        super().__init__(hub, path, cache_type="none", size=size)

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self.fs.read(self.path, start, min(end, self.size))


def quiet_datasets() -> Any:
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    return datasets
