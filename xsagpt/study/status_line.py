"""What a sweep shows while its cells train: a live line on a terminal, else one now and then."""

import sys
import time

from tqdm import tqdm

from xsagpt.runs.outcome import last_row
from xsagpt.study.cell import Cell


def doing(cell: Cell) -> str:
    row = last_row(cell.folder)
    if not row.get("iter"):
        return "checking and compiling" if cell.settings.compile else "starting"
    loss = row.get("loss") or row.get("val_loss") or 0
    return f"step {row['iter']}/{cell.settings.max_iters}, loss {loss:.2f}"


class StatusLine:
    def __init__(self, cells: int) -> None:
        self.cells, self.done = cells, 0
        self.began = self.shown = time.monotonic()
        live = sys.stderr.isatty()
        self.line = tqdm(bar_format="{desc}", leave=False, dynamic_ncols=True, disable=not live)

    def __enter__(self) -> "StatusLine":
        return self

    def __exit__(self, *_: object) -> None:
        self.line.close()

    def heading(self) -> str:
        return f"[{self.done}/{self.cells}, {(time.monotonic() - self.began) / 60:.1f} min]"

    def say(self, text: str) -> None:
        tqdm.write(f"{self.heading()} {text}")
        sys.stdout.flush()

    def ended(self, cell: Cell, outcome: str) -> None:
        self.done += 1
        loss = last_row(cell.folder).get("val_loss") if outcome == "finished" else None
        self.say(f"{cell.folder.name}: {outcome}" + (f", val_loss {loss:.4f}" if loss else ""))

    def show(self, running: list[Cell]) -> None:
        now = time.monotonic()
        # The lines of a log thin out, so that a week of training takes about a hundred.
        pause = max(15, (now - self.began) / 10) if self.line.disable else 1
        if running and now - self.shown >= pause:
            self.shown, text = now, " | ".join(map(doing, running))
            if self.line.disable:
                self.say(text)
            else:
                self.line.set_description_str(f"{self.heading()} {text}")
