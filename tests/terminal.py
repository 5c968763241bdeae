"""A pseudo-terminal in place of standard error. Like that of `script`, it has no size."""

import os
import pty
import re
import time
from contextlib import ExitStack, redirect_stderr, suppress
from threading import Thread


class Terminal(ExitStack):
    def __enter__(self):
        self.received = b""
        ours, theirs = pty.openpty()
        reader = Thread(target=self.read, args=[ours])
        reader.start()
        self.callback(os.close, ours)
        self.callback(reader.join)
        file = self.enter_context(os.fdopen(theirs, "w", encoding="utf-8"))
        self.enter_context(redirect_stderr(file))
        return self

    def read(self, ours):
        with suppress(OSError):  # which is how Linux says that the other end is closed
            while more := os.read(ours, 4096):
                self.received += more

    @property
    def shown(self):
        return self.received.decode(errors="replace")

    def wait_for(self, pattern):
        for _ in range(600):
            if re.search(pattern, self.shown, re.DOTALL):
                return
            time.sleep(0.1)
        raise AssertionError(f"{pattern} is not in {self.shown!r}")
