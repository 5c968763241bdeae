"""What a layer remembers from one step of decoding to the next."""

from torch import Tensor


class LayerCache:
    """What one layer remembers of earlier positions, in named buffers that are allocated once."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self.buffers: dict[str, Tensor] = {}
        self.used: list[str] = []  # the names asked for in this step

    def advance(self, positions: int) -> None:
        """At the end of a step."""
        self.length += positions
        self.used.clear()

    def unused(self, name: str) -> str:
        """A block's two norms are of one class, so they ask for one name. Each gets its own."""
        self.used.append(name)
        return name + "'" * (self.used.count(name) - 1)

    def extend(self, name: str, new: Tensor) -> Tensor:
        """(B, H, T, D) in, (B, H, S, D) out."""
        B, H, T, D = new.shape
        if name not in self.buffers:
            self.buffers[name] = new.new_empty(B, H, self.capacity, D)
        self.buffers[name][:, :, self.length : self.length + T] = new
        return self.buffers[name][:, :, : self.length + T]

    def history(self, name: str, new: Tensor) -> Tensor:
        """(B, T, ...) in, (B, S, ...) out."""
        B, T, *rest = new.shape
        return self.extend(self.unused(f"history of {name}"), new.reshape(B, 1, T, -1)).reshape(
            B, -1, *rest
        )
