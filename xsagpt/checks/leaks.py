"""Whether a prediction depends on tokens that it must not see.

Each test changes some tokens, and looks at the logits that should not have moved. That also finds
leaks which no gradient flows through, such as a top-k over all positions.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from xsagpt.checks.miniature import forgetting, random_tokens, seeded
from xsagpt.model import GPT

# Later tokens may change how a causal formula rounds: a convolution by FFT, a shared maximum.
ROUNDING = {torch.float64: 1e-12, torch.float32: 1e-4}
NARROW = (torch.float32, torch.bfloat16, torch.float16)


class Leak(Exception):
    """The message says what was changed, and what moved."""


class Inconclusive(Exception):
    """The logits cannot be compared. The message says why."""


class Widened(TorchFunctionMode):
    """Turns a variant's `.float()` and `dtype=torch.float32` into float64."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: Any) -> Any:
            return torch.float64 if type(value) is torch.dtype and value in NARROW else value

        if func in (Tensor.float, Tensor.bfloat16, Tensor.half):
            func = Tensor.double
        return func(*map(widen, args), **{k: widen(v) for k, v in (kwargs or {}).items()})


@contextmanager
def in_float64() -> Iterator[None]:
    """Build and run a network so that even a tiny leak stands far above rounding."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with Widened():
            yield
    finally:
        torch.set_default_dtype(default)


class Trial:
    """One batch through a miniature, as training runs it or as evaluation does."""

    def __init__(self, model: GPT, rows: int, training: bool) -> None:
        self.model, self.training = model, training
        self.tokens = random_tokens(model.config, rows)[:, :-1]  # (B, T)
        self.positions = torch.arange(self.tokens.size(1)).expand_as(self.tokens)
        vocabulary = model.config.vocab_size
        with seeded(0):  # each of these differs from the token in its place
            self.others = (
                self.tokens + torch.randint_like(self.tokens, 1, vocabulary)
            ) % vocabulary
        self.logits = self.run(self.tokens)
        self.rounding = ROUNDING[self.logits.dtype]

    def run(self, *batches: Tensor, reload: bool = False) -> Tensor:
        """The last batch's logits, always from the same state and with the same dropout.
        With `reload`, what a checkpoint holds is put back between batches."""
        self.model.train(self.training)
        saved = {name: t.clone() for name, t in self.model.state_dict().items()} if reload else None
        with seeded(0), forgetting(self.model), torch.set_grad_enabled(self.training):
            for batch in batches:
                logits = self.model(batch)[0].detach()
                if saved:
                    self.model.load_state_dict(saved)
        if logits.isnan().any():
            raise Inconclusive("its logits are NaN once its weights are disturbed")
        return logits

    def moved(self, logits: Tensor, before: Tensor) -> Tensor:
        """(B, T) the largest change at each position, or 0 where rounding explains it."""
        change = (logits - before).nan_to_num(0).abs().amax(-1)  # a logit may be -inf in both
        return change * (change > self.rounding)

    def confirm(self, before: Tensor, *batches: Tensor) -> None:
        """A difference proves a leak only if the same tokens give the same logits."""
        if self.moved(self.run(*batches), before).any():
            raise Inconclusive("the same tokens and seed give other logits each time")

    def leak(self, kind: str, cause: str, change: Tensor) -> Leak:
        """`change` (T,) is how far each position of one sequence moved."""
        first, mode = int(change.nonzero()[0]), "training" if self.training else "evaluation"
        return Leak(
            f"{kind}: in {mode}, changing {cause} moved the logits at position {first} "
            f"by {change[first]:.1e}"
        )

    def change(self, tokens: Tensor, watched: Tensor) -> Tensor:
        """(B, T) how far the `watched` positions move when `tokens` replace the batch."""
        change = self.moved(self.run(tokens), self.logits) * watched
        if change.any():
            self.confirm(self.logits, self.tokens)
        return change

    def no_future(self) -> None:
        """Each row changes from another position on. With T - 1 rows, every position is tried."""
        rows, length = self.tokens.shape
        cuts = length - 1 - torch.arange(rows) * (length - 1) // rows
        past = self.positions < cuts[:, None]
        change = self.change(self.tokens.where(past, self.others), past)
        if change.any():
            row = int(change.amax(1).argmax())
            cause = f"the tokens from position {int(cuts[row])} on"
            raise self.leak("sees the future", cause, change[row])

    def no_other_sequence(self) -> None:
        for row in (0, len(self.tokens) - 1):  # a leak may run in one direction only
            kept = torch.arange(len(self.tokens))[:, None] != row
            change = self.change(self.tokens.where(kept, self.others), kept)
            if change.any():
                kind = "mixes the sequences of a batch"
                raise self.leak(kind, "one sequence", change[change.amax(1).argmax()])

    def no_other_document(self) -> None:
        """The first document gets other tokens, and keeps its length."""
        end_of_text = self.model.config.vocab_size - 1
        boundary = (self.tokens == end_of_text).int().argmax(1, keepdim=True)
        tokens = self.tokens.where(self.positions >= boundary, (self.tokens + 1) % end_of_text)
        change = self.change(tokens, self.positions > boundary)
        if change.any():
            row = int(change.amax(1).argmax())
            cause = f"the document before position {int(boundary[row])}"
            raise self.leak("reads earlier documents despite document_mask", cause, change[row])

    def no_earlier_batch(self) -> bool:
        """True if training keeps statistics in buffers. They are saved and learned like weights."""
        before = self.run(self.tokens, self.tokens)
        change = self.moved(self.run(self.others, self.tokens), before)
        if not change.any():
            return False
        self.confirm(before, self.tokens, self.tokens)
        if self.training:
            a, b = (self.run(t, self.tokens, reload=True) for t in (self.tokens, self.others))
            if not self.moved(a, b).any():
                return True
        kind = "remembers an earlier batch"
        raise self.leak(kind, "the batch before", change[change.amax(1).argmax()])
