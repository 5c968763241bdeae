"""Which network a configuration means: model.py's GPT, or the encoder-decoder in translation/.

That folder is imported only on demand, since a run's own copy of model.py may be older than it.
"""

from collections.abc import Mapping
from typing import Any

from xsagpt.model import GPT, GPTConfig


def translates(config: GPTConfig) -> bool:
    return bool(getattr(config, "languages", None))


def config_class(settings: Mapping[str, Any]) -> type[GPTConfig]:
    if not settings.get("languages"):
        return GPTConfig
    from xsagpt.translation.model import TranslatorConfig

    return TranslatorConfig


def network_for(config: GPTConfig) -> type[GPT]:
    if not translates(config):
        return GPT
    from xsagpt.translation.model import Translator

    return Translator


def stand_in_for(config: GPTConfig) -> type[GPT]:
    """The same weights and layers, in a class that takes plain rows of tokens as GPT does."""
    if not translates(config):
        return GPT
    from xsagpt.translation.check import StandIn

    return StandIn
