"""The encoder-decoder: n_layer of model.py's blocks on each side, and one embedding for both.

Shapes as in model.py. A source is `words END`, and a target `START words END`.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from xsagpt.model import ATTENTION, GPT, Attention, Block, GPTConfig, Inputs, Norm, dropout, make
from xsagpt.net.assembly import class_for
from xsagpt.net.cache import LayerCache
from xsagpt.net.numerics import wide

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
        for name, idea in ATTENTION.classes_of(self):
            if idea.part_kind not in ("attention", "muon", "adamw", "schedule"):
                raise ValueError(f"{name} changes the {idea.part_kind}, which translation cannot")
            if idea.part_kind == "attention" and name not in ATTENTION.split(self.attn_mode):
                raise ValueError(f"in translation, give {name} as attn_mode")
        for part in ATTENTION.split(self.attn_mode):
            reason = MEANINGLESS.get((part, self.attn_place))
            if self.attn_place != "decoder" and "change_qkv" not in ATTENTION[part].hooks:
                reason = "it makes no ordinary keys and values, and reads in one direction only"
            if reason:
                raise ValueError(f"{part} cannot have attn_place={self.attn_place}: {reason}")

    def at(self, place: str) -> "TranslatorConfig":
        """The settings of the attention in that place: the variant's, or standard attention's."""
        own = self
        if place != self.attn_place:
            own = replace(self, attn_mode="sa", idea=None, xsa_gate=False, options={})
        return replace(own, value_residual=False) if place == "cross" else own


class EncoderBlock(Block):
    def __init__(self, config: TranslatorConfig, layer: int) -> None:
        super().__init__(config.at("encoder"), layer)


class DecoderBlock(Block):
    def __init__(self, config: TranslatorConfig, layer: int) -> None:
        super().__init__(config.at("decoder"), layer)
        cross = config.at("cross")
        self.ln_cross = make(Norm, config, layer)
        self.cross = crossing(class_for(Attention, cross, ATTENTION, layer))(cross, layer)

    def forward(self, x: Tensor, inputs: Inputs) -> Tensor:
        kept = inputs.cache.buffers if inputs.cache else {}  # decoding projects the source once
        if "source_heads" not in kept:
            kept["source_heads"] = self.cross.source_heads(inputs.shared["source"])
        sentence: Any = Sentence(inputs.shared["lengths"])
        heads = {"source_heads": kept["source_heads"]}
        source, p = (
            Inputs(inputs.tokens, None, sentence, heads, None, inputs.backend),
            self.config.dropout,
        )
        x = x + dropout(self.attn(self.ln_1(x, inputs), inputs), p, self)
        x = x + dropout(self.cross(self.ln_cross(x, inputs), source), p, self)
        return x + dropout(self.mlp(self.ln_2(x, inputs), inputs), p, self)


class Translator(GPT):
    """GPT's embedding, head and initial weights. `transformer.h` is the encoder's blocks and then
    the decoder's, so that optimisers, FSDP and checkpoints find them where they find GPT's."""

    config: TranslatorConfig

    def __init__(self, config: TranslatorConfig, *_: Any, **__: Any) -> None:
        super().__init__(config)
        layers = range(config.n_layer)
        self.backends = [dense] * config.n_layer
        blocks = [kind(config, i) for kind in (EncoderBlock, DecoderBlock) for i in layers]
        self.transformer.h = nn.ModuleList(blocks)
        self.transformer.ln_source = make(Norm, config, None)

    def new_cache(self) -> list[LayerCache]:
        return super().new_cache()[self.config.n_layer :]

    def encode(self, source: Tensor) -> dict[str, Tensor]:
        """Tokens (B, S) -> what the decoder reads."""
        lengths = (source != PAD).sum(1).clamp_min(1)  # a row that only fills a batch has none
        inputs: Any = self.inputs_for(source, None, {})
        inputs.mask = Sentence(lengths)
        x = self.embed(source, inputs)
        for i, block in enumerate(self.transformer.h[: self.config.n_layer]):
            x = block(x, inputs.for_layer(None, self.backends[i]))
        return {"source": self.transformer.ln_source(x, inputs), "lengths": lengths}

    def decode(
        self, idx: Tensor, encoded: dict[str, Tensor], cache: list[LayerCache] | None = None
    ) -> Tensor:
        """Tokens (B, T), following those in `cache` -> what the head reads (B, T, C)."""
        inputs = self.inputs_for(idx, cache[0] if cache else None, dict(encoded))
        x = self.embed(idx, inputs)
        for i, block in enumerate(self.transformer.h[self.config.n_layer :]):
            x = block(x, inputs.for_layer(cache[i] if cache else None, self.backends[i]))
        x = self.transformer.ln_f(x, inputs)
        for layer in cache or ():
            layer.advance(idx.size(1))
        return x

    def total_loss(self, source: Tensor, target: Tensor) -> Tensor:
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
        if targets is None:
            return self.logits(self.decode(idx[:, 1], self.encode(trimmed(idx[:, 0])))), None
        target = torch.cat([idx[:, 1, :1], targets.clamp_min(PAD)], dim=1)  # START, and the rest
        total = self.total_loss(trimmed(idx[:, 0]), trimmed(target))
        return None, total / (targets >= 0).sum().clamp_min(1)


def trimmed(tokens: Tensor) -> Tensor:
    """Without the last columns, if they hold nothing but padding."""
    return tokens[:, : max(2, int((tokens != PAD).sum(1).max()))]
