"""Render a DataFrame as a line chart that is visible without JavaScript."""

import math
from dataclasses import replace
from itertools import cycle, pairwise

import pandas as pd

from agentlab.views.charts import build_linear_axis
from agentlab.views.drawing import (
    BLUE,
    GREEN,
    GREY,
    LINE_HEIGHT,
    ORANGE,
    Axis,
    Drawing,
    Label,
    Point,
    Series,
    estimate_text_width,
)
from agentlab.views.formatting import format_count, format_line
from agentlab.views.notebook import Chart

SERIES_COLOURS = (BLUE, ORANGE, GREEN, "#d1565c", "#9a6fd0", "#2fa8bd", "#b39a2b", GREY)


def line_chart(table: pd.DataFrame, title: str, caption: str, *, log: bool = False) -> Chart:
    """Plot each column of `table` against its index.

    `title` and `caption` appear above the plot; `caption` should name the model. With `log`, the y
    axis is logarithmic.
    """
    values = table.astype("float64")
    if log:
        values = values.where(values > 0).map(math.log10)
    lowest = float(values.min().min())
    highest = float(values.max().max())
    if math.isnan(lowest):
        raise ValueError("The table has no numbers to draw.")
    x = replace(
        build_linear_axis(float(table.index.max()), "{}"), title=format_line(table.index.name or "")
    )
    y = _build_log_axis(lowest, highest) if log else build_linear_axis(highest * 1.05, "{}")
    series = []
    endpoints = []
    for name, colour in zip(values, cycle(SERIES_COLOURS)):
        points = [
            Point(float(position), value)
            for position, value in zip(values.index, values[name], strict=True)
        ]
        if points := [point for point in points if not math.isnan(point.y)]:
            segment_points = [point for pair in pairwise(points) for point in pair]
            series.append(Series("ranges", "", colour, segment_points))
            endpoints.append((points[-1], format_line(str(name), 24)))
    right = 28 + max(estimate_text_width(name) for _, name in endpoints)
    drawing = Drawing(
        title, caption, x, y, max(260, LINE_HEIGHT * len(endpoints)), series, right=right
    )
    labels = []
    label_y = math.inf
    for end, name in sorted(endpoints, key=lambda pair: pair[0].y):  # stacked from the bottom up
        label_y = min(drawing.to_pixel_y(end.y), label_y - LINE_HEIGHT)
        labels.append(
            Label(name, end.x, end.y, 18, round(label_y - drawing.to_pixel_y(end.y)), leader=True)
        )
    return Chart(replace(drawing, labels=labels))


def _build_log_axis(lowest: float, highest: float) -> Axis:
    start = lowest - 0.1
    end = highest + 0.1
    tick_values = [
        n * 10.0**power for power in range(math.floor(start), math.ceil(end)) for n in (1, 3)
    ]
    return Axis(
        start,
        end,
        {
            position: format_count(n)
            for n in tick_values
            if start <= (position := math.log10(n)) <= end
        },
    )
