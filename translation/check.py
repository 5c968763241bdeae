"""What the check before training, the memory estimate and the fingerprint try on a translator."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from xsagpt.checks.leaks import Fault, Inconclusive, comparable
from xsagpt.checks.miniature import NoMiniature, forgetting, miniature, seeded
from xsagpt.net.cache import LayerCache

from .model import END, PAD, Translator, TranslatorConfig

LENGTH = 24  # tokens in a target, and in a padded source


class StandIn(Translator):
    """Is called as a GPT is: it translates each row into itself, the first from half of it."""

    def hidden(
        self, idx: Tensor, cache: list[LayerCache] | None = None, shared: object = None
    ) -> Tensor:
        source = idx.clamp_min(END)
        source[0, (idx.size(1) + 1) // 2 :] = PAD
        return self.decode(idx, self.encode(source))

    def forward(
        self, idx: Tensor, targets: Tensor | None = None, cache: list[LayerCache] | None = None
    ) -> tuple[Tensor | None, Tensor | None]:
        if targets is None:
            return self.logits(self.hidden(idx)), None
        return None, self.total_loss(idx.clamp_min(END), torch.cat([idx[:, :1], targets], dim=1))

    @classmethod
    def leaks_in_small_copy(cls, config: TranslatorConfig, strength: float) -> list[str]:
        config = replace(config, block_size=max(config.block_size, LENGTH))
        try:
            model = miniature(config, network=cls, strength=strength)
        except NoMiniature as error:
            raise Fault(
                f"fails on a small copy with attn_place={config.attn_place} ({error})"
            ) from None
        assert isinstance(model, cls)
        model.leaks_in_weights(1e-8 if torch.get_default_dtype() == torch.float64 else 1e-3)
        return []

    @torch.no_grad()
    def leaks_in_weights(self, rounding: float) -> None:
        """Raises Fault if the logits move under what must not move them."""
        length, generator = min(self.config.block_size, LENGTH), torch.Generator().manual_seed(0)
        words = torch.randint(END + 1, self.config.vocab_size, (3, 2, length), generator=generator)
        source, target, other = words[0, :, : length // 2], words[1], words[2]

        def logits(source: Tensor, target: Tensor) -> Tensor:
            with seeded(0), forgetting(self):
                return comparable(self.logits(self.decode(target, self.encode(source))))

        def compare(what: str, changed: Tensor, expected: Tensor) -> None:
            gap = (changed - expected).nan_to_num(0).abs().max()  # a logit may be -inf in both
            if gap <= rounding:
                return
            if not logits(source, target).equal(plain):
                raise Inconclusive("the same tokens and seed give other logits each time")
            place = f"attn_place={self.config.attn_place}"
            raise Fault(f"has logits that depend on {what} (by {gap:.1e}, with {place})")

        for training in (True, False):
            self.train(training)
            plain = logits(source, target)
            for known in (1, 2, 7, length - 1):
                later = torch.cat([target[:, :known], other[:, known:]], dim=1)
                compare("later target tokens", logits(source, later)[:, :known], plain[:, :known])
            mates = [torch.stack([own[0], other[1, : own.size(1)]]) for own in (source, target)]
            compare("other pairs in the batch", logits(*mates)[0], plain[0])
        padded = F.pad(source, (0, length - source.size(1)), value=PAD)
        compare("the source's padding", logits(padded, target), plain)
        with seeded(0):
            encoded, cache = self.encode(source), self.new_cache()
            steps = [self.decode(token, encoded, cache) for token in target.split(1, dim=1)]
        decoded = comparable(self.logits(torch.cat(steps, dim=1)))
        compare("whether it decodes from the cache", decoded, plain)
