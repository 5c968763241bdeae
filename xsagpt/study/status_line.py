"""What a sweep shows while its cells train: a bar on a terminal, else a line now and then."""

import sys
import time

from tqdm import tqdm

from xsagpt.runs.outcome import last_row
from xsagpt.study.cell import Cell
from xsagpt.system.console import bar


def doing(cell: Cell) -> str:
    row = last_row(cell.folder)
    if not row.get("iter"):
        return "checking and compiling" if cell.settings.compile else "starting"
    loss = row.get("loss") or row.get("val_loss") or 0
    return f"step {row['iter']}/{cell.settings.max_iters}, loss {loss:.2f}"


def work_left(cell: Cell) -> int:
    """Roughly in proportion to its FLOPs, so that cells of several sizes can share one bar."""
    s = cell.settings
    steps = max(0, s.max_iters - last_row(cell.folder).get("iter", 0))
    return steps * s.step_tokens * s.n_layer * s.n_embd**2


class StatusLine:
    def __init__(self, cells: list[Cell]) -> None:
        self.cells, self.done = len(cells), 0
        self.at_first = {cell.folder: work_left(cell) for cell in cells}
        self.left = dict(self.at_first)
        self.began = self.looked = self.said = time.monotonic()
        self.steps_began = self.began  # the pace is taken from here: starting up is done only once
        self.line: tqdm[None] = bar("{percentage:3.0f}%|{bar:20}| {desc}", total=1)

    def __enter__(self) -> "StatusLine":
        return self

    def __exit__(self, *_: object) -> None:
        self.line.close()

    def share_done(self) -> float:
        total = sum(self.at_first.values())
        return max(0.0, 1 - sum(self.left.values()) / total) if total else 0.0

    def heading(self) -> str:
        now, share = time.monotonic(), self.share_done()
        text = f"{self.done}/{self.cells} in {tqdm.format_interval(now - self.began)}"
        if 0 < share < 1:
            seconds = round((now - self.steps_began) * (1 / share - 1))
            text += f", {tqdm.format_interval(seconds)} left"
        return f"[{text}]"

    def say(self, text: str) -> None:
        tqdm.write(f"{self.heading()} {text}")
        sys.stdout.flush()

    def ended(self, cell: Cell, outcome: str) -> None:
        self.done += 1
        self.left[cell.folder] = 0
        self.at_first[cell.folder] -= work_left(cell)  # steps that it never took set no pace
        loss = last_row(cell.folder).get("val_loss") if outcome == "finished" else None
        self.say(f"{cell.folder.name}: {outcome}" + (f", val_loss {loss:.4f}" if loss else ""))

    def show(self, running: list[Cell]) -> None:
        now = time.monotonic()
        if not running or now - self.looked < 1:
            return
        self.looked = now
        self.left |= {cell.folder: work_left(cell) for cell in running}
        if not self.share_done():
            self.steps_began = now
        text = " | ".join(map(doing, running))
        if not self.line.disable:
            self.line.n = self.share_done()
            self.line.set_description_str(f"{self.heading()} {text}")
        # The lines of a log thin out, so that a week of training takes about a hundred.
        elif now - self.said >= max(15, (now - self.began) / 10):
            self.said = now
            self.say(text)
