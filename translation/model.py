"""The encoder-decoder: n_layer of model.py's blocks on each side, and one embedding for both.

Shapes as in model.py. A source is `words END`, and a target `START words END`.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xsagpt.assembly import mixer_class, takes_no_context
from xsagpt.initial import initialising
from xsagpt.model import ATTENTION, GPT, Attention, Block, Context, GPTConfig, dropout, make_norm
from xsagpt.modes import parts_of
from xsagpt.ops import LayerCache, wide
from xsagpt.rules import Mask

from .attention import Sentence, crossing, dense

PAD, START, END = range(3)
# translation/check.py tries every variant. For these, the reason can be given beforehand.
MEANINGLESS = {
    ("forget", "encoder"): "it fades the keys before a query, which needs a causal mask",
    ("forget", "cross"): "it fades the keys before a query, which needs a causal mask",
    ("xsa", "cross"): "a query has no value of its own in the other sentence",
    ("shaw", "cross"): "there is no distance between words of different sentences",
}


@dataclass(kw_only=True)
class TranslatorConfig(GPTConfig):
    languages: tuple[str, ...]
    attn_place: str = "encoder"
    label_smoothing: float = 0.0

    def check(self) -> None:
        super().check()
        for name in ("window", "document_mask", "n_sink", "bigram_rows"):
            if getattr(self, name):
                raise ValueError(f"{name}={getattr(self, name)} is not available in translation")
        for part in parts_of(self.attn_mode, ATTENTION):
            reason = MEANINGLESS.get((part, self.attn_place))
            if self.attn_place != "decoder" and takes_no_context(ATTENTION[part]):
                reason = "its own `forward` takes no `context`, which carries the mask"
            if self.attn_place != "decoder" and "change_qkv" not in ATTENTION[part].hooks:
                reason = "it makes no ordinary keys and values, and reads in one direction only"
            if reason:
                raise ValueError(f"{part} cannot have attn_place={self.attn_place}: {reason}")

    def at(self, place: str) -> "TranslatorConfig":
        """The settings of the attention in that place: the variant's, or standard attention's."""
        own = self
        if place != self.attn_place:
            own = replace(self, attn_mode="sa", xsa_gate=False, options={})
        return replace(own, value_residual=False) if place == "cross" else own


def whole_sentence(lengths: Tensor, shared: dict[str, Tensor]) -> Context:
    mask: Any = Sentence(lengths)
    return Context(mask, shared)


class EncoderBlock(Block):
    def __init__(self, config: TranslatorConfig, layer: int) -> None:
        super().__init__(config.at("encoder"), layer)
        self.attn.softmax_backend = dense


class DecoderBlock(Block):
    def __init__(self, config: TranslatorConfig, layer: int) -> None:
        super().__init__(config.at("decoder"), layer)
        cross = config.at("cross")
        self.ln_cross = make_norm(config)
        self.cross = crossing(mixer_class(cross, layer, ATTENTION, Attention))(cross, layer)
        self.attn.softmax_backend = self.cross.softmax_backend = dense

    def forward(
        self,
        x: Tensor,
        rope: Tensor | None,
        cache: LayerCache | None = None,
        context: Context | None = None,
    ) -> Tensor:
        assert context, "it carries the source sentence"
        kept = cache.buffers if cache else {}  # while decoding, the source is projected once
        if "source_heads" not in kept:
            kept["source_heads"] = self.cross.source_heads(context.shared["source"])
        source = whole_sentence(context.shared["lengths"], {"source_heads": kept["source_heads"]})
        x = x + dropout(self.attn(self.ln_1(x), rope, cache, context), self.p, self)
        x = x + dropout(self.cross(self.ln_cross(x), None, None, source), self.p, self)
        return x + dropout(self.mlp(self.ln_2(x)), self.p, self)


class Translator(GPT):
    """GPT's embedding, head and initial weights. `transformer.h` is the encoder's blocks and then
    the decoder's, so that optimisers, FSDP and checkpoints find them where they find GPT's."""

    config: TranslatorConfig

    def __init__(self, config: TranslatorConfig, seed: int | None = None) -> None:
        super().__init__(config, seed)
        layers = range(config.n_layer)
        with initialising(self, seed, self.initial_std):
            blocks = [kind(config, i) for kind in (EncoderBlock, DecoderBlock) for i in layers]
            self.transformer.h = nn.ModuleList(blocks)
            self.transformer.ln_source = make_norm(config)

    def new_cache(self) -> list[LayerCache]:
        return super().new_cache()[self.config.n_layer :]

    def encode(self, source: Tensor) -> dict[str, Tensor]:
        """Tokens (B, S) -> what the decoder reads."""
        lengths = (source != PAD).sum(1).clamp_min(1)  # a row that only fills a batch has none
        x, rope = self.embed(source, start=0)
        context = whole_sentence(lengths, {})
        for block in self.transformer.h[: self.config.n_layer]:
            x = block(x, rope, None, context)
        return {"source": self.transformer.ln_source(x), "lengths": lengths}

    def decode(
        self, idx: Tensor, encoded: dict[str, Tensor], cache: list[LayerCache] | None = None
    ) -> Tensor:
        """Tokens (B, T), following those in `cache` -> what the head reads (B, T, C)."""
        x, rope = self.embed(idx, start=cache[0].length if cache else 0)
        context = Context(Mask(), dict(encoded))
        for i, block in enumerate(self.transformer.h[self.config.n_layer :]):
            x = block(x, rope, cache[i] if cache else None, context)
        for layer in cache or ():
            layer.length += idx.size(1)
        return self.transformer.ln_f(x)

    def summed_loss(self, source: Tensor, target: Tensor) -> Tensor:
        """Labels are smoothed in training only, so the validation loss is a true cross-entropy."""
        hidden = self.decode(target[:, :-1], self.encode(source))
        counted = target[:, 1:] != PAD
        logits = wide(self.logits(hidden[counted]))
        smoothing = self.config.label_smoothing if self.training else 0.0
        labels = target[:, 1:][counted]
        return F.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)

    def forward(
        self, idx: Tensor, targets: Tensor | None = None, cache: list[LayerCache] | None = None
    ) -> tuple[Tensor | None, Tensor | None]:
        """idx (B, 2, T) has each source, and what the decoder reads. Gives the mean loss."""
        assert targets is not None, "to translate, see translation/search.py"
        target = torch.cat([idx[:, 1, :1], targets.clamp_min(PAD)], dim=1)  # START, and the rest
        total = self.summed_loss(trimmed(idx[:, 0]), trimmed(target))
        return None, total / (targets >= 0).sum().clamp_min(1)


def trimmed(tokens: Tensor) -> Tensor:
    """Without the last columns, if they hold nothing but padding."""
    return tokens[:, : max(2, int((tokens != PAD).sum(1).max()))]
