"""A copy of the metrics for Weights & Biases, which can neither stop a run nor hold it up.

wandb works through a process of its own, which a scheduler's SIGTERM kills before the run has
saved. So rows go out on a thread, and whatever fails there costs only a notice.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from xsagpt.configurator import Settings
from xsagpt.system.console import notice

PATIENCE = 60.0  # seconds for the last rows to go out, once the run is saved


def give_up(what: str) -> None:
    with suppress(OSError):  # the terminal may be gone too
        notice(f"wandb {what}. The run does without it; metrics.jsonl has every row")


def in_background(action: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=action, daemon=True)
    thread.start()
    return thread


class WandbLog:
    def __init__(self, s: Settings, record: dict[str, Any]) -> None:
        self.rows: SimpleQueue[dict[str, Any] | None] = SimpleQueue()  # None ends them
        self.sender: threading.Thread | None = None
        try:
            import wandb

            self.run = wandb.init(
                project=s.wandb_project,
                name=s.wandb_run_name or Path(s.out_dir).absolute().name,
                id=record["run_id"],
                resume="allow",
                dir=s.out_dir,
                config=record["settings"],
                allow_val_change=True,
                settings={"console": "off"},  # or every print would go through its process
            )
        except Exception as error:
            give_up(f"could not start ({error}). Log in, or set WANDB_MODE=offline")
        else:
            self.sender = in_background(self.send)

    def write(self, row: dict[str, Any]) -> None:
        if self.sender and self.sender.is_alive():
            self.rows.put(row)

    def send(self) -> None:
        try:
            first_new_step = self.run.step  # it has the earlier ones, from before a restart
            while row := self.rows.get():
                if row["iter"] >= first_new_step:
                    numbers = {k: v for k, v in row.items() if not isinstance(v, str)}
                    self.run.log(numbers, step=row["iter"])
            self.run.finish()
        except Exception as error:
            give_up(f"failed ({type(error).__name__}: {error})")

    def close(self) -> None:
        if self.sender:
            self.rows.put(None)
            self.sender.join(PATIENCE)
            if self.sender.is_alive():
                give_up(f"did not finish in {PATIENCE:.0f} s")
        in_background(end_service).join(PATIENCE / 10)


def end_service() -> None:
    """Otherwise wandb does this as Python exits, and waits there without a limit."""
    with suppress(Exception, SystemExit):  # it exits with its process's status
        import wandb

        wandb.teardown()
