"""One STOP file for all the jobs that share a sweep's folder."""

import os
from pathlib import Path

from xsagpt.system.files import read_json, write_json


class StopFile:
    """The job that finds STOP removes it, so that the same command can go on later. First it
    passes the word to the others, in a file that each compares with what it read as it began."""

    def __init__(self, root: Path) -> None:
        self.file, self.relay = root / "STOP", root / ".stopped"
        self.array = os.environ.get("SLURM_ARRAY_JOB_ID")
        self.at_start = read_json(self.relay)

    def seen(self) -> bool:
        if self.file.exists():
            write_json(self.relay, {"request": os.urandom(8).hex(), "array": self.array})
            self.file.unlink(missing_ok=True)
        latest = read_json(self.relay)
        if self.array and latest.get("array") == self.array:  # also a task that was still queued
            return True
        return bool(latest) and latest != self.at_start
