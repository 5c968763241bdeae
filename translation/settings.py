"""The settings that translation adds to train.py's."""

from dataclasses import dataclass
from typing import Literal

from xsagpt.configurator import Recipe, Settings

from .model import TranslatorConfig


@dataclass(kw_only=True)
class TranslationSettings(Settings):
    languages: tuple[str, ...] = ()  # source and target, such as en,de: trains an encoder-decoder
    attn_place: Literal["encoder", "decoder", "cross"] = "encoder"  # where it has attn_mode
    label_smoothing: Recipe[float] = 0.0  # of its training loss

    @staticmethod
    def config_class() -> type[TranslatorConfig]:
        return TranslatorConfig

    def check(self) -> None:
        super().check()
        if not self.languages:
            name = "label_smoothing" if self.label_smoothing else "attn_place"
            raise ValueError(f"{name}={getattr(self, name)} needs `languages`, such as en,de")
        if not 0 <= self.label_smoothing < 1:
            raise ValueError(f"label_smoothing={self.label_smoothing} must be from 0 to below 1")

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer or "bpe-8000"
