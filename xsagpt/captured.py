"""Finding the learned tensors that a function reads, by watching it run."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only


class Captured(TorchFunctionMode):
    """Notes the tensors that need gradients, among those that some code reads without being given
    them: a closure's, or a module's. Later it can run that code on stand-ins for them."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[int, Tensor] = {}
        self.stand_ins: dict[int, Tensor] | None = None

    def swap(self, x: Tensor) -> Tensor:
        if self.stand_ins is not None:
            return self.stand_ins.get(id(x), x)
        if x.requires_grad:
            self.tensors[id(x)] = x
            return x.detach()
        return x

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return function(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, *tree_map_only(Tensor, self.swap, (args, kwargs or {})))
