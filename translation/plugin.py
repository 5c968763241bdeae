"""How train.py comes to train a translator when `languages` is set. See settings/plugins.py."""

from xsagpt.settings.plugins import Plugin

from .check import StandIn
from .model import Translator
from .settings import TranslationSettings
from .task import Translation

PLUGIN = Plugin(TranslationSettings, Translation, Translator, StandIn)
