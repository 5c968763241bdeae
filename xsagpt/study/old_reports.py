"""A report whose runs are being replaced is moved away, so that it is not read as today's."""

import itertools
from pathlib import Path

from filelock import FileLock

PAGES = [f"report.{kind}" for kind in ("md", "json", "csv", "tex")]
PLOTS = ["verdict", "curves", "tuning", "scaling", "margins"]  # the last, up to release 0.3.0
FILES = PAGES + [f"{plot}.{kind}" for plot in PLOTS for kind in ("png", "pdf")]


def set_aside(folder: Path) -> None:
    """Into earlier/1, earlier/2 and so on."""
    if not any((folder / name).exists() for name in FILES):
        return
    with FileLock(folder / ".lock"):  # the tasks of an array all try this
        if files := [folder / name for name in FILES if (folder / name).exists()]:
            places = (folder / "earlier" / str(n) for n in itertools.count(1))
            place = next(place for place in places if not place.exists())
            place.mkdir(parents=True)
            for file in files:
                file.rename(place / file.name)
            print(f"The earlier report is moved to {place}", flush=True)
