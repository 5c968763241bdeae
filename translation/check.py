"""What the check before training, the memory estimate and the fingerprint try on a translator."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from xsagpt.checks import miniature
from xsagpt.ops import LayerCache

from .model import END, PAD, Translator, TranslatorConfig


class StandIn(Translator):
    """Is called as a GPT is: it translates each row into itself, the first from half of it."""

    def hidden(self, idx: Tensor, cache: list[LayerCache] | None = None) -> Tensor:
        source = idx.clamp_min(END)
        source[0, (idx.size(1) + 1) // 2 :] = PAD
        return self.decode(idx, self.encode(source))

    def forward(
        self, idx: Tensor, targets: Tensor | None = None, cache: list[LayerCache] | None = None
    ) -> tuple[Tensor | None, Tensor | None]:
        if targets is None:
            return self.logits(self.hidden(idx)), None
        return None, self.summed_loss(idx.clamp_min(END), torch.cat([idx[:, :1], targets], dim=1))


@torch.no_grad()
def departures(config: TranslatorConfig) -> dict[str, float]:
    """By how much a small, disturbed copy's logits move under what must not move them."""
    sizes, length = miniature.narrow(config), max(config.block_size, 24)
    model = Translator(replace(config, **sizes, block_size=length, dropout=0.0), 0).double()
    miniature.disturb(model, 0, 1.0)
    source, target, other = torch.randint(END + 1, config.vocab_size, (3, 2, 20))
    source = source[:, :12]
    found: dict[str, float] = {}

    def logits(source: Tensor, target: Tensor) -> Tensor:
        with miniature.seeded(0), miniature.forgetting(model):
            return model.logits(model.decode(target, model.encode(source)))

    def note(what: str, changed: Tensor, plain: Tensor) -> None:
        gap = (changed - plain).abs().max().nan_to_num(torch.inf)
        found[what] = max(found.get(what, 0.0), float(gap))

    for training in (True, False):
        model.train(training)
        plain = logits(source, target)
        for known in (1, 2, 7, 19):
            later = torch.cat([target[:, :known], other[:, known:]], dim=1)
            note("later target tokens", logits(source, later)[:, :known], plain[:, :known])
        mates = [torch.stack([own[0], other[1, : own.size(1)]]) for own in (source, target)]
        note("other pairs in the batch", logits(*mates)[0], plain[0])
    note("the source's padding", logits(F.pad(source, (0, 11), value=PAD), target), plain)
    encoded, cache = model.encode(source), model.new_cache()
    steps = [model.decode(token, encoded, cache) for token in target.split(1, dim=1)]
    note("whether it decodes from the cache", model.logits(torch.cat(steps, dim=1)), plain)
    return found


def fault(config: TranslatorConfig) -> str | None:
    try:
        with miniature.seeded(0):
            found = departures(config)
    except Exception as error:  # the user's code, which may raise anything
        return f"fails on a small copy in float64 ({type(error).__name__}: {error})"
    for what, gap in found.items():
        if gap > 1e-8:
            return f"has logits that depend on {what} (by {gap:.1e})"
    return None
