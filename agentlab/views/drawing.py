"""A renderer-independent chart description, used by the Plotly and SVG renderers."""

import math
import textwrap
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from agentlab.views.formatting import abbreviate_names, format_line

WIDTH = 640
# "agentlab" is a marker, not a font: table.css selects charts by it to apply the theme's colour.
FONT = "agentlab, system-ui, -apple-system, Segoe UI, Helvetica, Arial, sans-serif"
FONT_SIZE = 12
LINE_HEIGHT = 15
# A saved chart cannot know the page's theme, so these colours are legible on white and black.
TEXT_COLOUR = "#757b85"
GRID = "rgba(128,134,144,0.22)"
BLUE = "#3b7dd8"
PALE_BLUE = "#9cc0ee"
ORANGE = "#e8923a"
GREEN = "#2fa579"
GREY = "#9aa0a9"
PALE_GREEN = "rgba(47,165,121,0.4)"
_NAME_COLUMNS = 32
Anchor = Literal["start", "middle", "end"]


def estimate_text_width(text: str) -> int:
    """Return an upper estimate of the pixel width of `text`, since the font is unknown."""
    return max(
        round(sum(12 if unicodedata.east_asian_width(c) in "WF" else 7.2 for c in line))
        for line in text.split("\n")
    )


def format_row_names(names: Iterable[str]) -> list[str]:
    """Return `names` as distinct tick labels of one or two lines."""
    return [_split_name(name) for name in abbreviate_names(names, 2 * _NAME_COLUMNS)]


def _split_name(name: str) -> str:
    if len(name) <= _NAME_COLUMNS:
        return name
    index = max(
        range(len(name) - _NAME_COLUMNS, _NAME_COLUMNS + 1),
        key=lambda n: (name[n - 1] == " ", name[n - 1] in "_-/,=", -abs(2 * n - len(name))),
    )
    return f"{name[:index].rstrip()}\n{name[index:]}"


@dataclass(frozen=True)
class Axis:
    """An axis range with tick labels. `start` is at the left or at the bottom."""

    start: float
    end: float
    ticks: dict[float, str]
    title: str = ""
    grid: bool = True

    def normalize_value(self, value: float) -> float:
        """Return the position of `value` as a fraction of the axis range."""
        return (value - self.start) / (self.end - self.start)


@dataclass(frozen=True)
class Point:
    """A data point with its hover text."""

    x: float
    y: float
    hover: str = ""
    base: float = 0.0  # a bar runs from `base` to `base + x`


@dataclass(frozen=True)
class Series:
    """Points that share a mark type and a colour."""

    kind: Literal["bars", "dots", "line", "ranges"]  # ranges join their points in pairs
    name: str  # for the legend; may be empty
    colour: str
    points: list[Point]
    thickness: float = 0.62  # of a bar, as a share of its row


@dataclass(frozen=True)
class Label:
    """Text at the data point (`x`, `y`), shifted right and down by pixel offsets."""

    text: str
    x: float
    y: float
    offset_x: int = 6
    offset_y: int = 0
    anchor: Anchor = "start"
    leader: bool = False


@dataclass(frozen=True)
class Drawing:
    """A chart. `left`, `right`, `top` and `bottom` are margins in pixels.

    `key` has the names that the chart shows as the numbers 1, 2 and so on.
    """

    title: str
    caption: str
    x: Axis
    y: Axis
    plot_height: int
    series: list[Series]
    labels: list[Label] = field(default_factory=list)
    right: int = 24
    key: list[str] = field(default_factory=list)

    @property
    def key_entries(self) -> list[tuple[int, int, str]]:
        """The text of each entry of `key`, after its pixel offsets from the top left of the key."""
        entries = [f"{n}: {name}" for n, name in enumerate(abbreviate_names(self.key, 80), 1)]
        column_width = 12 + max(map(estimate_text_width, entries), default=0)
        row_count = math.ceil(len(entries) / max(1, WIDTH // column_width))
        return [
            (4 + index // row_count * column_width, index % row_count * LINE_HEIGHT, entry)
            for index, entry in enumerate(entries)
        ]

    @property
    def key_offset(self) -> int:
        """The pixels from the bottom of the plot area to the top of the key."""
        tick_lines = max((text.count("\n") + 1 for text in self.x.ticks.values()), default=1)
        title_height = 20 if self.x.title else 0
        return 13 + LINE_HEIGHT * tick_lines + title_height

    @property
    def caption_lines(self) -> list[str]:
        return textwrap.wrap(format_line(self.caption, 400), 92)

    @property
    def legend(self) -> list[Series]:
        return [series for series in self.series if series.name and series.points]

    @property
    def left(self) -> int:
        return 16 + max(map(estimate_text_width, self.y.ticks.values()), default=0)

    @property
    def top(self) -> int:
        return 40 + LINE_HEIGHT * len(self.caption_lines)

    @property
    def bottom(self) -> int:
        key_height = max((y + LINE_HEIGHT + 4 for _, y, _ in self.key_entries), default=0)
        legend_height = 24 if self.legend else 0
        return self.key_offset + key_height + legend_height

    @property
    def height(self) -> int:
        return self.top + self.plot_height + self.bottom

    def to_pixel_x(self, x: float) -> float:
        """Convert the data coordinate `x` to pixels."""
        return round(self.left + self.x.normalize_value(x) * (WIDTH - self.left - self.right), 1)

    def to_pixel_y(self, y: float) -> float:
        """Convert the data coordinate `y` to pixels."""
        return round(self.top + (1 - self.y.normalize_value(y)) * self.plot_height, 1)
