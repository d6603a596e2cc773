"""Render a drawing as Plotly JSON. Plain dicts avoid importing Plotly and its template."""

import html
from typing import Any

from agentlab.views.drawing import (
    FONT,
    FONT_SIZE,
    GRID,
    TEXT_COLOUR,
    WIDTH,
    Axis,
    Drawing,
    Label,
    Series,
)

_TRANSPARENT = "rgba(0,0,0,0)"


def render_plotly(drawing: Drawing) -> dict[str, Any]:
    """Return the Plotly data, layout and config for `drawing`."""
    caption = {"xref": "paper", "yref": "paper", "x": 0, "y": 1, "align": "left"}
    layout = {
        "title": {
            "text": f"<b>{_escape_text(drawing.title)}</b>",
            "font": {"size": 14},
            "x": 4 / WIDTH,
            "y": 1,
            "yanchor": "top",
            "pad": {"t": 9},
        },
        "width": WIDTH,
        "height": drawing.height,
        "margin": {
            "l": drawing.left,
            "r": drawing.right,
            "t": drawing.top,
            "b": drawing.bottom,
            "autoexpand": False,
        },
        "font": {"family": FONT, "size": FONT_SIZE, "color": TEXT_COLOUR},
        "paper_bgcolor": _TRANSPARENT,
        "plot_bgcolor": _TRANSPARENT,
        "xaxis": _build_axis(drawing.x),
        "yaxis": _build_axis(drawing.y),
        "barmode": "overlay",
        "hovermode": "closest",
        "showlegend": bool(drawing.legend),
        "legend": {
            "orientation": "h",
            "traceorder": "normal",
            "x": 0,
            "y": 0,
            "yref": "container",
            "yanchor": "bottom",
        },
        "modebar": {
            "remove": ["sendChartToCloud", "select", "lasso"],
            "bgcolor": _TRANSPARENT,
            "color": TEXT_COLOUR,
            "activecolor": TEXT_COLOUR,
        },
        "annotations": [
            _build_annotation(Label("\n".join(drawing.caption_lines), 0, 1, 3 - drawing.left))
            | caption
            | {"yanchor": "top", "yshift": drawing.top - 27},
            *map(_build_annotation, drawing.labels),
            *(
                _build_annotation(Label(text, 0, 0, x - drawing.left, drawing.key_offset + y))
                | {"xref": "paper", "yref": "paper", "yanchor": "top"}
                for x, y, text in drawing.key_entries
            ),
        ],
    }
    return {
        "data": [_build_trace(series) for series in drawing.series if series.points],
        "layout": layout,
        "config": {"displaylogo": False, "typesetMath": False},
    }


def _escape_text(text: str) -> str:
    """Escape `text`, because Plotly interprets tags, entities and TeX between dollar signs."""
    return html.escape(text, quote=False).replace("$", "&#36;").replace("\n", "<br>")


def _round_value(value: float) -> float:
    """Round `value` to 5 significant digits, because nbval compares the JSON exactly."""
    return float(f"{value:.5g}")


def _build_axis(axis: Axis) -> dict[str, Any]:
    return {
        "range": [_round_value(axis.start), _round_value(axis.end)],
        "tickvals": list(map(_round_value, axis.ticks)),
        "ticktext": list(map(_escape_text, axis.ticks.values())),
        "tickangle": 0,
        "ticklabelstandoff": 5,
        "title": {"text": _escape_text(axis.title), "font": {"size": FONT_SIZE}, "standoff": 8},
        "showgrid": axis.grid,
        "gridcolor": GRID,
        "zeroline": False,
        "fixedrange": True,
    }


def _build_trace(series: Series) -> dict[str, Any]:
    points = series.points
    colour = {"color": series.colour}
    trace: dict[str, Any] = {
        "type": "scatter",
        "name": _escape_text(series.name),
        "showlegend": bool(series.name),
        "x": [_round_value(point.x) for point in points],
        "y": [_round_value(point.y) for point in points],
    }
    hover = {"hovertext": [_escape_text(point.hover) for point in points], "hoverinfo": "text"}
    if series.kind == "bars":
        base = [_round_value(point.base) for point in points]
        shape = {
            "type": "bar",
            "orientation": "h",
            "base": base,
            "width": _round_value(series.thickness),
        }
        return trace | hover | shape | {"marker": colour | {"line": {"width": 0}}}
    if series.kind == "dots":
        return trace | hover | {"mode": "markers", "marker": colour | {"size": 11}}
    if series.kind == "ranges":
        for axis in "xy":
            pairs = zip(trace[axis][::2], trace[axis][1::2], strict=True)
            trace[axis] = [value for pair in pairs for value in (*pair, None)]
    stroke = colour | {"width": 2, "dash": "4px,4px" if series.kind == "line" else "solid"}
    return trace | {"mode": "lines", "line": stroke, "hoverinfo": "skip"}


def _build_annotation(label: Label) -> dict[str, Any]:
    if label.leader:
        line = {"arrowcolor": TEXT_COLOUR, "arrowwidth": 0.7, "standoff": 6}
        offset = {"ax": label.offset_x, "ay": label.offset_y, **line}
    else:
        offset = {"showarrow": False, "xshift": label.offset_x, "yshift": -label.offset_y}
    return {
        "text": _escape_text(label.text),
        "x": _round_value(label.x),
        "y": _round_value(label.y),
        "xanchor": {"start": "left", "middle": "center", "end": "right"}[label.anchor],
        "borderpad": 0,
        **offset,
    }
