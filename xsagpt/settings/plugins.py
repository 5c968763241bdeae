"""Other kinds of run, which plug themselves in.

A folder beside train.py may hold a `plugin.py` that sets `PLUGIN`. A run is that plug-in's if it
gives one of the settings that the plug-in adds. The trainer names no plug-in, and looks for them
only when it meets a setting that is not its own.
"""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache
from typing import Any, get_type_hints

import xsagpt
from xsagpt.configurator import Settings
from xsagpt.model import GPT, GPTConfig
from xsagpt.settings.arguments import build, merge

OWN_NAMES = {field.name for kind in (Settings, GPTConfig) for field in fields(kind)}


@dataclass
class Plugin:
    settings: type[Settings]  # a subclass, with further fields and its own `config_class`
    task: Any  # a subclass of Task
    network: type[GPT]
    stand_in: type[GPT]  # the same layers, called with plain rows of tokens: for the checks


@cache
def plugins() -> list[Plugin]:
    folders = sorted(file.parent.name for file in xsagpt.TOP.glob("*/plugin.py"))
    return [importlib.import_module(f"xsagpt.{folder}.plugin").PLUGIN for folder in folders]


def plugin_of(settings: Settings | GPTConfig) -> Plugin | None:
    if vars(settings).keys() <= OWN_NAMES:
        return None
    kinds = ((plugin, (plugin.settings, plugin.settings.config_class())) for plugin in plugins())
    return next((plugin for plugin, classes in kinds if isinstance(settings, classes)), None)


def network_for(config: GPTConfig) -> type[GPT]:
    return plugin.network if (plugin := plugin_of(config)) else GPT


def stand_in_for(config: GPTConfig) -> type[GPT]:
    return plugin.stand_in if (plugin := plugin_of(config)) else GPT


def claimed(given: Mapping[str, Any]) -> tuple[type[Settings], dict[str, Any]]:
    """The class that these settings belong to, and the settings with a plug-in's converted.
    A plug-in whose settings all have their defaults is not in use, and they are left out."""
    rest = dict(given)
    for plugin in plugins() if rest.keys() - OWN_NAMES else ():
        kinds = get_type_hints(plugin.settings)
        added = {field.name for field in fields(plugin.settings)} - OWN_NAMES
        own = merge([("", {name: rest.pop(name) for name in added & rest.keys()})], kinds)
        if any(value != getattr(plugin.settings, name) for name, value in own.items()):
            return plugin.settings, rest | own
    return Settings, rest


def build_settings(given: Mapping[str, Any]) -> Settings:
    """Of the class that they belong to, and checked."""
    return build(*claimed(given))
