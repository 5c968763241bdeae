"""The files that define the network. A run and an export each carry a copy of them."""

from pathlib import Path

from xsagpt import assembly, loss, model, ops, rules


def network_files() -> list[Path]:
    """model.py first. They import one another relatively, and otherwise only torch."""
    return [Path(module.__file__ or "") for module in (model, assembly, loss, ops, rules)]
