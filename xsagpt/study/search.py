"""Which values tuning tries, and which it chooses. It trains nothing: tuning.py does that."""

import itertools
import math
from collections.abc import Callable

Point = tuple[float, ...]  # a value of each tuned setting
TrialLosses = dict[Point, float]  # one arm's losses; infinite where it diverged


def beyond(edge: float, inner: float) -> float:
    """The next value outward: by the same ratio, or by the same step where one of them is 0."""
    value = edge * edge / inner if edge * inner > 0 else 2 * edge - inner
    return round(value) if isinstance(edge, int) else float(f"{value:.4g}")


class Search:
    """The values that the arms of one condition try. All try the same, so that none is favoured."""

    def __init__(self, values: dict[str, list[float]], extensions: int) -> None:
        self.values = {name: sorted(listed) for name, listed in values.items()}
        self.given = dict(self.values)
        self.extensions_left = dict.fromkeys(values, extensions)

    def points(self) -> list[Point]:
        return list(itertools.product(*self.values.values()))

    def best(self, table: TrialLosses) -> Point:
        """A tie goes to the middle: a setting that does nothing must not extend the range."""

        def off_centre(point: Point) -> float:
            return sum(
                abs(given.index(value) - (len(given) - 1) / 2) if value in given else len(given)
                for value, given in zip(point, self.given.values(), strict=True)
            )

        return min(table, key=lambda point: (table[point], off_centre(point), point))

    def edges(self, table: TrialLosses) -> dict[str, str]:
        """The settings whose best value is the lowest or the highest tried."""
        best = self.best(table)
        if math.isinf(table[best]):  # every value diverged, so try lower ones
            return dict.fromkeys(self.values, "lowest")
        found = {}
        for i, (name, values) in enumerate(self.values.items()):
            along = {table[(*best[:i], value, *best[i + 1 :])] for value in values}
            if len(along) > 1 and best[i] in (values[0], values[-1]):
                found[name] = "lowest" if best[i] == values[0] else "highest"
        return found

    def extend(self, tables: list[TrialLosses], allowed: Callable[[str, float], bool]) -> bool:
        """Add a value past each edge at which some arm is best. False if there is none to add."""
        before = len(self.points())
        for name, side in sorted({edge for table in tables for edge in self.edges(table).items()}):
            values = self.values[name]
            value = beyond(*values[:2]) if side == "lowest" else beyond(values[-1], values[-2])
            outside = not values[0] <= value <= values[-1]
            if self.extensions_left[name] and outside and allowed(name, value):
                self.values[name] = sorted([*values, value])
                self.extensions_left[name] -= 1
        return len(self.points()) > before
