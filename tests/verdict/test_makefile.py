"""What `make verdict` hands to the program."""

import os
import subprocess
from pathlib import Path

from tests import runs


def arguments(*typed, **environment):
    """With a stand-in for Python that prints them."""
    python = Path(".venv/bin/python")
    python.parent.mkdir(parents=True, exist_ok=True)
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    python.chmod(0o755)
    make = ["make", "-s", "-f", runs.ROOT / "Makefile", "-o", ".venv/has-base", "verdict", *typed]
    outside = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    done = subprocess.run(make, env=outside | environment, capture_output=True, check=True)
    return done.stdout.decode().splitlines()[3:]


def test_names_are_passed_as_typed():
    for name in ("cost$5", 'it\'s a $(shell touch ran) `touch ran` "text", too'):
        assert arguments(f"MODE={name}", f"DATA={name}") == [name, f"--dataset={name}"]
    assert arguments("MODE=xsa", "ARGS=--seeds=4 --json='$5'") == ["xsa", "--seeds=4", "--json=$5"]
    assert not Path("ran").exists()


def test_nothing_is_taken_from_the_environment():
    assert arguments("MODE=xsa", DATA="elsewhere", ARGS="--seeds=2") == ["xsa"]
    assert arguments(MODE="production") == [""]
