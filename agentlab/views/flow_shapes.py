"""Geometry shared by the flow layouts and the SVG renderer."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

Point = tuple[float, float]
_ARROWHEAD_LENGTH = 7


@dataclass
class Box:
    """The bounding box of a node, in pixels."""

    width: float
    height: float
    x: float = 0  # of its centre
    top: float = 0

    @property
    def left(self) -> float:
        return self.x - self.width / 2

    @property
    def right(self) -> float:
        return self.x + self.width / 2

    @property
    def bottom(self) -> float:
        return self.top + self.height


class Route(NamedTuple):
    """The points of an arrow. A diagonal segment is a curve with vertical end tangents."""

    points: list[Point]

    @property
    def shaft_path(self) -> str:
        """The SVG path data of the shaft."""
        x, y = self.points[-1]
        dx, dy = self._get_end_direction()
        points = [*self.points[:-1], (x - dx * _ARROWHEAD_LENGTH, y - dy * _ARROWHEAD_LENGTH)]
        path = [f"M{points[0][0]:.0f} {points[0][1]:.0f}"]
        for (x0, y0), (x1, y1) in pairwise(points):
            middle = (y0 + y1) / 2
            curve = f"C{x0:.0f} {middle:.0f} {x1:.0f} {middle:.0f} "
            path.append(f"{'L' if x0 == x1 or y0 == y1 else curve}{x1:.0f} {y1:.0f}")
        return "".join(path)

    @property
    def arrowhead_path(self) -> str:
        """The SVG path data of the arrowhead."""
        x, y = self.points[-1]
        dx, dy = self._get_end_direction()
        corner = f"{4 * dy - _ARROWHEAD_LENGTH * dx} {-4 * dx - _ARROWHEAD_LENGTH * dy}"
        return f"M{x:.0f} {y:.0f}l{corner} {-8 * dy} {8 * dx}z"

    def _get_end_direction(self) -> tuple[int, int]:
        (x0, y0), (x1, y1) = self.points[-2:]
        if y0 == y1:
            return (1 if x1 > x0 else -1, 0)
        return (0, 1 if y1 > y0 else -1)


Routes = dict[tuple[int, int], Route]
