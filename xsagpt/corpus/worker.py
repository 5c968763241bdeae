"""Background processes that download and tokenise units into the cache.

They are plain subprocesses: multiprocessing's spawn would import the main script, and torch with
it, in each one.
"""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import islice
from typing import Any, BinaryIO

import numpy as np

from xsagpt import tokenizer_files
from xsagpt.console import UserError
from xsagpt.corpus import formats, token_files
from xsagpt.corpus.arrow import parquet_rows
from xsagpt.corpus.cache import Cache, unless_gone
from xsagpt.corpus.columns import text_of
from xsagpt.corpus.hub import LINKS, Hub, Links, links_of
from xsagpt.corpus.scan import File, open_file, open_records, parquet_metadata
from xsagpt.tokenizer import Tokenizer, id_bytes

Job = dict[str, Any]  # made by Corpus.job
get_tokenizer = cache(Tokenizer)
# A scheduler signals every process of a job. The trainer decides when its workers stop.
IGNORED = [int(signal.SIGTERM), int(signal.SIGINT), int(signal.SIGUSR1), int(signal.SIGHUP)]
LAUNCH = """import signal, sys
for number in {ignored}: signal.signal(number, signal.SIG_IGN)
sys.path[:] = {path}
from xsagpt.corpus.worker import serve
serve()"""


@lru_cache(4)  # a footer of 1,000 row groups takes longer to parse than a small group to read
def footer_of(name: str, size: int, identity: str, hub: Hub | None) -> Any:
    return parquet_metadata(File(name, "parquet", size, identity), hub)


@cache
def get_hub(repo: str, revision: str, patience: float, cache_dir: str | None) -> Hub:
    return Hub(repo, revision, patience, Cache(cache_dir))


def links_for(job: Job) -> Links:
    return links_of(job["revision"], (piece["name"] for piece in job["pieces"]))


def texts(job: Job, file: File, raw: BinaryIO, hub: Hub | None) -> Iterator[str]:
    """The records of the one piece that `file` describes."""
    start, stop = file.cuts
    if file.kind == "parquet":
        name, metadata = str(file.column), footer_of(file.name, file.size, file.digest, hub)
        for row in parquet_rows(raw, metadata, [name], range(start, stop)):
            yield row[name] or ""
    elif file.kind == "table" and hub:
        column = None
        for row in hub.rows(job["config"], file.name):
            text, column = text_of(file.name, row, column, file.column)
            yield text
    else:
        records = open_records(file, raw, job["stretch"])
        if any(file.marks):
            records.seek(file.marks[0])
            start, stop = 0, stop - start
        yield from islice(records, start, stop)


def tokenise(job: Job, counts: Counter[str]) -> Iterator[np.ndarray]:
    """A unit's tokens, with end-of-text before each document."""
    tokenizer = get_tokenizer(job["tokenizer"], job["cache_dir"])
    hub = job["repo"] and get_hub(job["repo"], job["revision"], job["patience"], job["cache_dir"])
    eot = np.array([tokenizer.eot], tokenizer.dtype)
    for piece in job["pieces"]:
        file = File(**piece)
        start, stop = file.cuts
        with formats.reading(file.name), open_file(file, hub) as raw:
            if file.kind == "tokens":
                offset, width = file.offset + file.width * start, file.width
                for tokens in token_files.read_tokens(raw, offset, stop - start, width):
                    token_files.check_ids(int(tokens.max()), tokenizer.vocab_size, file.name, width)
                    yield tokens.astype(tokenizer.dtype, copy=False)
                continue
            for number, record in enumerate(texts(job, file, raw, hub), start):
                text, replaced = formats.clean(record)
                if hub or file.kind == "parquet":  # the index has counted the others
                    counts.update(skipped=not text, replaced=replaced)
                if file.one_document and not job["earlier"] and formats.END_OF_TEXT in text:
                    raise UserError(  # on the hub, where only the start was looked at
                        f"{file.name} holds {formats.END_OF_TEXT}. Start again with "
                        f"--document_separator='{formats.END_OF_TEXT}'"
                    )
                continued = file.one_document and number > 0
                if text and not continued:
                    yield eot
                if text:
                    yield tokenizer.encode(text, continued)


def build(job: Job) -> Counter[str]:
    cache, counts = Cache(job["cache_dir"]), Counter[str](skipped=0, replaced=0)
    with unless_gone(), cache.lock(job["key"]):
        if not cache.touch(cache.path(job["key"])):  # else another process got there first
            cache.write(job["key"], tokenise(job, counts), id_bytes(job["tokenizer"]))
    return counts


def serve() -> None:
    """After the tokenizers' files, answer each line of standard input with one of output."""
    replies, sys.stdout = sys.stdout, sys.stderr
    jobs: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        for line in sys.stdin:
            jobs.put(line)
        os._exit(0)  # the trainer is gone, even if by SIGKILL: do not finish the job

    threading.Thread(target=listen, daemon=True).start()
    tokenizer_files.CONTENTS.update(json.loads(jobs.get()))
    while job := json.loads(jobs.get()):
        try:
            LINKS.update(job["links"])
            reply: dict[str, Any] = {"counts": build(job), "links": links_for(job)}
        except (UserError, OSError) as error:
            reply = {"error": str(error)}
        print(json.dumps(reply), file=replies, flush=True)


class Workers:
    """Starts a process only when a job finds none idle. Call `build` from several threads."""

    def __init__(self) -> None:
        self.idle: list[subprocess.Popen[str]] = []
        self.started: list[subprocess.Popen[str]] = []
        self.greeted: set[subprocess.Popen[str]] = set()
        self.guard, self.closed = threading.Lock(), False
        self.counts = Counter[str]()

    def take(self) -> "subprocess.Popen[str]":
        with self.guard:
            if self.closed:
                raise UserError("the data workers have been stopped")
            if self.idle:
                return self.idle.pop()
            command = [sys.executable, "-c", LAUNCH.format(ignored=IGNORED, path=sys.path)]
            pipe = subprocess.PIPE
            self.started.append(
                subprocess.Popen(
                    command, stdin=pipe, stdout=pipe, text=True, start_new_session=True
                )
            )
            return self.started[-1]

    def build(self, job: Job) -> None:
        process = self.take()
        assert process.stdin and process.stdout
        try:
            if process not in self.greeted:  # not through the cache, which may be deleted
                self.greeted.add(process)
                print(json.dumps(tokenizer_files.CONTENTS), file=process.stdin)
            print(json.dumps(job | {"links": links_for(job)}), file=process.stdin, flush=True)
            reply = json.loads(process.stdout.readline())
        except (OSError, ValueError):
            raise UserError(f"a data worker died (exit status {process.wait()})") from None
        LINKS.update(reply.get("links", {}))
        with self.guard:
            self.idle.append(process)
            self.counts.update(reply.get("counts"))
        if "error" in reply:
            raise UserError(reply["error"])

    def close(self) -> None:
        with self.guard:
            self.closed = True
        for process in self.started:
            process.kill()
            process.wait()
