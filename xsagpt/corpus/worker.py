"""Background processes that download and tokenise units into the cache.

They are plain subprocesses: multiprocessing's spawn would import the main script, and torch with
it, in each one.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import islice
from typing import Any

import numpy as np
from filelock import FileLock

from xsagpt.corpus import formats, token_files
from xsagpt.corpus.arrow import parquet_rows
from xsagpt.corpus.cache import Cache, unless_gone
from xsagpt.corpus.columns import text_of
from xsagpt.corpus.hub import LINKS, Hub, Links
from xsagpt.corpus.scan import File, open_file, open_records, parquet_metadata
from xsagpt.system.console import UserError
from xsagpt.tokens import tokenizer_files
from xsagpt.tokens.tokenizer import Tokenizer, id_bytes

get_tokenizer = cache(Tokenizer)
# A scheduler signals every process of a job. The trainer decides when its workers stop.
IGNORED = [int(signal.SIGTERM), int(signal.SIGINT), int(signal.SIGUSR1), int(signal.SIGHUP)]
LAUNCH = """import signal, sys
for number in {ignored}: signal.signal(number, signal.SIG_IGN)
sys.path[:] = {path}
from xsagpt.corpus.worker import serve
serve()"""


@dataclass
class Job:
    """How to make one entry of the cache."""

    key: str
    pieces: list[File]  # each with the cuts and the mark of one piece
    hub: Hub | None
    tokenizer: str
    cache_dir: str | None
    stretch: int
    earlier: bool

    @property
    def in_place(self) -> bool:
        """Token files on this machine are read where they are."""
        return not self.hub and self.pieces[0].kind == "tokens"

    def links(self) -> Links:
        return self.hub.links(piece.name for piece in self.pieces) if self.hub else {}


@lru_cache(4)  # a footer of 1,000 row groups takes longer to parse than a small group to read
def footer_of(name: str, size: int, identity: str, hub: Hub | None) -> Any:
    return parquet_metadata(File(name, "parquet", size, identity), hub)


def texts(file: File, hub: Hub | None, stretch: int) -> Iterator[str]:
    """The records of the one piece that `file` describes."""
    start, stop = file.cuts
    with formats.reading(file.name), open_file(file, hub) as raw:
        if file.kind == "parquet":
            name, metadata = str(file.column), footer_of(file.name, file.size, file.digest, hub)
            for row in parquet_rows(raw, metadata, [name], [*range(start, stop)]):
                yield row[name] or ""
        elif file.kind == "table" and hub:
            column = None
            for row in hub.rows(file.name):
                text, column = text_of(file.name, row, column, file.column)
                yield text
        else:
            records = open_records(file, raw, stretch)
            if any(file.marks):
                records.seek(file.marks[0])
                start, stop = 0, stop - start
            yield from islice(records, start, stop)


def downloaded(file: File, hub: Hub | None, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    start, stop = file.cuts
    with open_file(file, hub) as raw:
        offset = file.offset + file.width * start
        for tokens in token_files.read_tokens(raw, offset, stop - start, file.width):
            token_files.check_ids(int(tokens.max()), tokenizer.vocab_size, file.name, file.width)
            yield tokens.astype(tokenizer.dtype, copy=False)


def tokenise(job: Job, counts: Counter[str]) -> Iterator[np.ndarray]:
    """A unit's tokens, with end-of-text before each document."""
    tokenizer = get_tokenizer(job.tokenizer, job.cache_dir)
    for file in job.pieces:
        if file.kind == "tokens":
            yield from downloaded(file, job.hub, tokenizer)
            continue
        for number, record in enumerate(texts(file, job.hub, job.stretch), file.cuts[0]):
            text, replaced = formats.clean(record)
            if job.hub or file.kind == "parquet":  # the index has counted the others
                counts.update(skipped=not text, replaced=replaced)
            if file.one_document and not job.earlier and formats.END_OF_TEXT in text:
                raise UserError(  # on the hub, where only the start was looked at
                    f"{file.name} holds {formats.END_OF_TEXT}. Start again with "
                    f"--document_separator='{formats.END_OF_TEXT}'"
                )
            continued = file.one_document and number > 0
            if text and not continued:
                yield np.array([tokenizer.eot], tokenizer.dtype)
            if text:
                yield tokenizer.encode(text, continued)


def build(job: Job) -> Counter[str]:
    cache, counts = Cache(job.cache_dir), Counter[str](skipped=0, replaced=0)
    with unless_gone(), FileLock(cache.locks / job.key[:3]):  # so that lock files stay few
        if not cache.touch(cache.path(job.key)):  # else another process got there first
            cache.write(job.key, tokenise(job, counts), id_bytes(job.tokenizer))
    return counts


def serve() -> None:
    """Answer each pickled request on standard input with one reply on standard output."""
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)  # the trainer is gone, even if by SIGKILL: do not finish the job

    threading.Thread(target=listen, daemon=True).start()
    while True:
        job, links, tokenizers = requests.get()
        LINKS.update(links)
        tokenizer_files.CONTENTS.update(tokenizers)
        try:
            reply: Any = build(job), job.links(), None
        except (UserError, OSError) as error:
            reply = Counter(), {}, str(error)
        pickle.dump(reply, replies)
        replies.flush()


class Workers:
    """Starts a process only when a job finds none idle. Call `build` from several threads."""

    def __init__(self) -> None:
        self.idle: list[subprocess.Popen[bytes]] = []
        self.started: list[subprocess.Popen[bytes]] = []
        self.guard, self.closed = threading.Lock(), False
        self.counts = Counter[str]()

    def build(self, job: Job) -> None:
        with self.guard:
            if self.closed:
                raise UserError("the data workers have been stopped")
            process = self.idle.pop() if (warm := bool(self.idle)) else self.start()
        assert process.stdin and process.stdout
        # A tokenizer's file does not go through the cache, which may be deleted.
        request = job, job.links(), {} if warm else tokenizer_files.CONTENTS
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            counts, links, error = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise UserError(f"a data worker died (exit status {process.wait()})") from None
        with self.guard:
            LINKS.update(links)
            self.counts.update(counts)
            self.idle.append(process)
        if error is not None:
            raise UserError(error)

    def start(self) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-c", LAUNCH.format(ignored=IGNORED, path=sys.path)]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.started.append(subprocess.Popen(command, **pipes, start_new_session=True))
        return self.started[-1]

    def close(self) -> None:
        with self.guard:
            self.closed = True
        for process in self.started:
            process.kill()
            process.wait()
