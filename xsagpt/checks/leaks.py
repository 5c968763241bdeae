"""Whether a prediction depends on tokens that it must not see.

Each test changes some tokens, and looks at the logits that should not have moved. That also finds
leaks which no gradient flows through, such as a top-k over all positions.
"""

import torch
from torch import Tensor

from xsagpt.checks.miniature import LONGEST, forgetting, miniature, random_tokens, seeded
from xsagpt.model import GPT, GPTConfig

# Later tokens may change how a causal formula rounds: a convolution by FFT, a shared maximum.
ROUNDING = {torch.float64: 1e-12, torch.float32: 1e-4}


class Fault(Exception):
    """The network's losses would be wrong. The message continues "the network ..."."""


class Inconclusive(Exception):
    """The logits cannot be compared. The message says why."""


def comparable(logits: Tensor) -> Tensor:
    """-inf is allowed: it rules a token out."""
    if logits.isnan().any() or logits.isposinf().any():
        raise Inconclusive("its logits are not finite")
    return logits


class Trial:
    """One batch through a network, as training runs it or as evaluation does."""

    def __init__(
        self,
        model: GPT,
        rows: int,
        training: bool,
        length: int | None = None,
        rounding: float | None = None,
    ) -> None:
        self.model, self.training = model, training
        self.tokens = random_tokens(model.config, rows, length)[:, :-1]  # (B, T)
        self.positions = torch.arange(self.tokens.size(1)).expand_as(self.tokens)
        vocabulary = model.config.vocab_size
        with seeded(0):  # each of these differs from the token in its place
            self.others = (
                self.tokens + torch.randint_like(self.tokens, 1, vocabulary)
            ) % vocabulary
        self.logits = self.run(self.tokens)
        self.rounding = ROUNDING[self.logits.dtype] if rounding is None else rounding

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
        return comparable(logits)

    def moved(self, logits: Tensor, before: Tensor) -> Tensor:
        """(B, T) the largest change at each position, or 0 where rounding explains it."""
        change = (logits - before).nan_to_num(0).abs().amax(-1)  # a logit may be -inf in both
        return change * (change > self.rounding)

    def confirm(self, before: Tensor, *batches: Tensor) -> None:
        """A difference proves a leak only if the same tokens give the same logits."""
        if self.moved(self.run(*batches), before).any():
            raise Inconclusive("the same tokens and seed give other logits each time")

    def leak(self, kind: str, cause: str, change: Tensor) -> Fault:
        """`change` (T,) is how far each position of one sequence moved."""
        first, mode = int(change.nonzero()[0]), "training" if self.training else "evaluation"
        return Fault(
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

    def no_earlier_batch(self) -> None:
        """Training may keep statistics in buffers, which are saved and learned like weights."""
        before = self.run(self.tokens, self.tokens)
        change = self.moved(self.run(self.others, self.tokens), before)
        if not change.any():
            return
        self.confirm(before, self.tokens, self.tokens)
        if self.training:
            a, b = (self.run(t, self.tokens, reload=True) for t in (self.tokens, self.others))
            if not self.moved(a, b).any():
                return
        kind = "remembers an earlier batch"
        raise self.leak(kind, "the batch before", change[change.amax(1).argmax()])

    def no_hidden_position(self) -> None:
        self.no_future()
        if self.model.config.document_mask:
            self.no_other_document()


def in_small_copies(config: GPTConfig, deep: GPT, strength: float) -> None:
    """Raises Fault. `deep` is a miniature with all the layers and heads."""
    for training in (False, True):
        trial = Trial(deep, 3, training)
        trial.no_earlier_batch()
        trial.no_other_sequence()
        trial.no_hidden_position()

    # The opposite noise opens a gate that the first happened to shut.
    short = miniature(config, slim=True, strength=-strength)
    for training in (False, True):
        Trial(short, min(config.block_size, 32), training).no_hidden_position()

    # Strong noise can drown a leak in huge values, or in NaN that the variant turns into 0.
    near_start = miniature(config, slim=True, strength=1e-3 * strength)
    for training in (False, True):
        Trial(near_start, 2, training).no_hidden_position()

    if config.block_size > short.config.block_size:
        long = miniature(config, LONGEST, slim=True, strength=strength)
        for training in (False, True):
            Trial(long, 2, training).no_hidden_position()


def in_trained(model: GPT, rounding: float) -> None:
    """Raises Fault. The network has its real size, so the batches are few and short."""
    model.config.end_of_text = -1  # as in random_tokens
    large = sum(p.numel() for p in model.parameters()) > 1e7
    length = min(model.config.block_size, 64 if large else 256)
    for training in (False, True):
        try:
            trial = Trial(model, 3, training, length, rounding)
        except Exception:  # a variant's own setting may rule out a shorter context
            trial = Trial(model, 3, training, rounding=rounding)
        trial.no_earlier_batch()
        trial.no_other_sequence()
        trial.no_hidden_position()
