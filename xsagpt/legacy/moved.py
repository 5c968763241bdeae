"""Modules that can still be imported by the names that they had."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "xsagpt.runs.backfill": "xsagpt.legacy.backfill",
    "xsagpt.runs.code": "xsagpt.source.code",
    "xsagpt.runs.definitions": "xsagpt.legacy.definitions",
    "xsagpt.runs.fingerprint": "xsagpt.checks.fingerprint",
    "xsagpt.runs.released": "xsagpt.legacy.released",
    "xsagpt.runs.resolve": "xsagpt.resolve",
    "xsagpt.study.progress": "xsagpt.study.status_line",
    "xsagpt.study.stop": "xsagpt.study.stop_file",
    "xsagpt.study.verdict": "xsagpt.verdict.command",
    "xsagpt.training.check": "xsagpt.checks.check",
    "xsagpt.training.data": "xsagpt.tasks.text",
    "xsagpt.training.leaks": "xsagpt.checks.leaks",
    "xsagpt.training.loopback": "xsagpt.loopback",
    "xsagpt.training.miniature": "xsagpt.checks.miniature",
    "xsagpt.training.parallel": "xsagpt.world",
    "xsagpt.training.validation": "xsagpt.tasks.held_out",
}


class Finder:
    """An import hook, which is its own loader."""

    @classmethod
    def find_spec(cls, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        loader: Any = cls
        return ModuleSpec(fullname, loader) if fullname in MOVED else None

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
