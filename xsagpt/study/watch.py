"""Holding an edited training loop to its data: a batch a step, and each token learned from once.

The tokens that go forward with a gradient are counted against the batch that the loader gave last.
So an edit may cut, reorder or mask a batch, but not read it twice, nor read other text.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from xsagpt.configurator import Settings
from xsagpt.corpus.batches import Batch
from xsagpt.system.console import UserError
from xsagpt.training.run import Run

VARIABLE = "XSAGPT_WATCH"  # set for a worker whose loop is to be watched
MARK = "watched"  # a file in the folder of a run that was watched from its first step


class Watch:
    def __init__(self, draw: Callable[..., Batch], steps: int) -> None:
        self.draw, self.steps_left = draw, steps
        self.unread = Counter[int]()  # the tokens of the last batch
        self.drawn = self.passes = 0

    def next_batch(self, *args: Any, **kwargs: Any) -> Batch:
        if self.drawn and not self.passes:
            raise UserError("the loop never calls the model itself, so what it reads is not known")
        if self.drawn == self.steps_left:
            raise UserError("the loop takes more batches than max_iters, and the baseline does not")
        batch = self.draw(*args, **kwargs)
        self.unread, self.drawn = Counter(batch.tokens.flatten().tolist()), self.drawn + 1
        return batch

    def before_forward(self, _: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        if not torch.is_grad_enabled():
            return
        given = dict(zip(("idx", "targets"), args, strict=False)) | kwargs
        tokens = given["idx"] if given.get("targets") is None else given["targets"]
        self.unread.subtract(tokens[tokens >= 0].tolist())
        self.passes += 1
        if min(self.unread.values(), default=0) < 0:
            raise UserError(
                "the loop trains on a batch twice, or on tokens that are not in its batch. "
                "Both arms must learn from the same tokens, once"
            )


def watching(launch: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps training/run.py's `launch`, inside which the loop runs."""

    @contextmanager
    def watched(run: Run, s: Settings, *rest: Any) -> Iterator[Any]:
        with launch(run, s, *rest) as (metrics, saver, ranks):
            watch = Watch(ranks.next_batch, s.max_iters - run.progress.step)
            ranks.next_batch = watch.next_batch
            if not run.progress.step:
                Path(s.out_dir, MARK).touch()
            with run.parts.model.register_forward_pre_hook(watch.before_forward, with_kwargs=True):
                yield metrics, saver, ranks

    return watched
