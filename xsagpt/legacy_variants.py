"""What variants written for earlier releases expect of model.py. A new idea needs none of it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from .rules import Rules

MOVED_TO_IDEAS = {
    "GatedAttention": "gate",
    "SinkLogitAttention": "sink_logit",
    "ForgettingAttention": "forget",
    "ShawAttention": "shaw",
    "DifferentialAttention2": "diff2",
}


def keep_old_variants_working(network: dict[str, Any]) -> None:
    """`network` is model.py's namespace."""
    attention, inputs = network["Attention"], network["Inputs"]
    plain_softmax = attention.softmax

    def softmax(self: Any, q: Tensor, k: Tensor, v: Tensor, *gaussian: Tensor) -> Tensor:
        """Also takes the centre and width of a Gaussian. That path follows no mask and no hook."""
        if not gaussian:
            return plain_softmax(self, q, k, v)
        p = self.config.dropout if self.training else 0.0
        return self.softmax_backend(q, k, v, self.softmax_rules or Rules(), p, *gaussian)

    def as_five(self: Any) -> Iterator[Any]:
        return iter((self.x, self.q, self.k, self.rope, self.cache))

    def moved_class(name: str) -> Any:
        if name not in MOVED_TO_IDEAS:
            raise AttributeError(f"model.py has no {name!r}")
        return network["ATTENTION"][MOVED_TO_IDEAS[name]]

    attention.softmax = softmax
    inputs.__iter__, inputs._replace = as_five, replace  # to serve as a named tuple
    network["__getattr__"] = moved_class
