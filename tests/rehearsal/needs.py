"""Say at once, before several gigabytes are installed, if this machine cannot rehearse."""

import shutil
import sys
import sysconfig
from pathlib import Path

HEADER = Path(sysconfig.get_path("include"), "Python.h")
NEEDS = {
    "Linux, for which alone torch has a CUDA build with Triton": sys.platform == "linux",
    "Python 3.11 or later (make PYTHON=python3.11)": sys.version_info >= (3, 11),
    "gcc, to build the mock card": shutil.which("gcc") and shutil.which("nm"),
    "Python's headers, for Triton (Debian's python3-dev)": HEADER.exists(),
}

if missing := [need for need, met in NEEDS.items() if not met]:
    sys.exit(f"error: the rehearsal needs {missing[0]}")
