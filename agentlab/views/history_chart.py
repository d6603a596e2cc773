"""A chart of one measure across the saved results of `load_history`."""

import math
from dataclasses import replace
from itertools import cycle, pairwise
from typing import TYPE_CHECKING, Any

from agentlab.analysis.history import find_changes
from agentlab.views.drawing import GREY, Axis, Drawing, Label, Point, Series
from agentlab.views.formatting import format_count, format_line, format_percent, format_plural

if TYPE_CHECKING:
    import pandas as pd

    from agentlab.views.notebook import Chart

# Measure: (title, column, scale, value format)
_MEASURES = {
    "completion": ("Completion, with its 95% interval", "completion", 100, "{}%"),
    "tokens": ("Tokens per case", "tokens", 1, "{}"),
    "cost": ("Cost of 1,000 cases", "cost", 1000, "${}"),
    "latency": ("Mean latency", "latency_mean", 1, "{} s"),
}
_MAX_TICKS = 6
_GROUP_WIDTH = 0.4  # of the points of one file, as a fraction of the distance between files


def chart_history(history: "pd.DataFrame", measure: str = "completion") -> "Chart":
    """Plot `measure` for each variant, with one position on the x axis for each saved file.

    Args:
        history: The result of `load_history`, or a selection of its rows.
        measure: "completion", "tokens", "cost", "latency", or the name of a score's metric.
    """
    from agentlab.views.lines import SERIES_COLOURS
    from agentlab.views.notebook import Chart

    title, column, scale, value_format = _get_measure(history, measure)
    # The flags are computed again, since a selection can omit the row in which a digest changed.
    table = history.sort_values("time", kind="stable", ignore_index=True)
    table = table.assign(
        **{name: flags.fillna(False) for name, flags in find_changes(table).items()},
        x=table["file"].factorize()[0],
        y=table[column] * scale,
    )
    if table["y"].isna().all():
        raise ValueError(f"The history has no values of {measure!r} to plot.")
    table["is_changed"] = table["cases_changed"] | table["graders_changed"]
    y_axis = _build_value_axis(table["y"], value_format)
    series, labels = _build_change_markers(table, y_axis)
    groups = table.groupby("variant", sort=False)
    for index, ((variant, group), colour) in enumerate(zip(groups, cycle(SERIES_COLOURS))):
        offset = _GROUP_WIDTH * ((index + 0.5) / len(groups) - 0.5)  # Equal values stay visible.
        rows = group.assign(segment=group["is_changed"].cumsum()).dropna(subset="y")
        records = rows.to_dict("records")
        points = [
            Point(row["x"] + offset, row["y"], _describe_row(row, value_format)) for row in records
        ]
        line_ends = []
        for (start, start_segment), (end, end_segment) in pairwise(
            zip(points, rows["segment"], strict=True)
        ):
            if start_segment == end_segment:
                line_ends += [start, end]
        if column == "completion":
            for point, row in zip(points, records, strict=True):
                line_ends += [
                    Point(point.x, row[f"{column}_{end}"] * scale) for end in ("low", "high")
                ]
        series.append(Series("ranges", "", colour, line_ends))
        series.append(Series("dots", format_line(variant, 24), colour, points))
    x_axis = _build_file_axis(table)
    if len(labels) > 1 and x_axis.end > _MAX_TICKS:
        labels = [replace(label, text=label.text[0].upper()) for label in labels]
    return Chart(Drawing(title, _build_caption(table), x_axis, y_axis, 240, series, labels))


def _get_measure(history: "pd.DataFrame", measure: str) -> tuple[str, str, int, str]:
    scores = {
        name.removeprefix("score_"): (format_line(name, 60), name, 1, "{}")
        for name in history.columns
        if name.startswith("score") and not name.endswith(("_low", "_high"))
    }
    measures = scores | {entry[1]: entry for entry in scores.values()} | _MEASURES
    if measure not in measures:
        raise ValueError(
            f"There is no measure {measure!r}. Choose from: {', '.join([*_MEASURES, *scores])}."
        )
    return measures[measure]


def _build_value_axis(values: "pd.Series[float]", value_format: str) -> Axis:
    from agentlab.views.charts import build_linear_axis

    lowest = min(0.0, values.min())
    highest = 100 if value_format.endswith("%") else max(0.0, values.max())
    axis = build_linear_axis(max(highest, -lowest), value_format)
    highest = highest or (0.0 if lowest else axis.end)
    ticks = {-y: f"-{text}" for y, text in axis.ticks.items() if y} | axis.ticks
    padding = 0.04 * (highest - lowest)
    visible_ticks = {y: text for y, text in ticks.items() if lowest <= y <= highest + padding}
    return Axis(lowest - padding, highest + 3 * padding, visible_ticks)


def _build_file_axis(table: "pd.DataFrame") -> Axis:
    files = table.drop_duplicates("x").fillna({"commit": ""}).to_dict("records")
    step = math.ceil(len(files) / _MAX_TICKS)
    ticks = {
        row["x"]: f"{row['time']:%Y-%m-%d}\n{row['commit'][:7] or format_line(row['file'], 12)}"
        for row in files[::step]
    }
    return Axis(-step / 2, len(files) - 1 + step / 2, ticks, grid=False)


def _build_change_markers(table: "pd.DataFrame", y_axis: Axis) -> tuple[list[Series], list[Label]]:
    """Return a dashed line and its label before each file in which the cases or graders changed."""
    lines = []
    labels = []
    changes = table[table["is_changed"]].groupby("x")[["cases_changed", "graders_changed"]].any()
    for index, has_new_cases, has_new_graders in changes.itertuples():
        x = index - 0.5
        text = "cases" if has_new_cases else "graders"
        if has_new_cases and has_new_graders:
            text = "both"
        lines.append(Series("line", "", GREY, [Point(x, y_axis.start), Point(x, y_axis.end)]))
        labels.append(Label(text, x, y_axis.end, offset_x=4, offset_y=6))
    return lines, labels


def _describe_row(row: dict[Any, Any], value_format: str) -> str:
    value = value_format.format(format_count(row["y"]))
    if value_format.endswith("%"):
        value = format_percent(row["completion"])
    lines = [
        f"{row['variant']}: {value}",
        f"{row['model']}, {format_plural(row['cases'], 'case')}",
        f"{row['file']}, {row['time']:%Y-%m-%d %H:%M} UTC",
    ]
    if row["partial"] or row["excluded"]:
        lines.append("Some trials are missing.")
    return "\n".join(map(format_line, lines))


def _build_caption(table: "pd.DataFrame") -> str:
    models = format_line(", ".join(table["model"].unique()), 120)
    parts = [f"{models}, {format_plural(table['file'].nunique(), 'saved file')} in time order."]
    if partial_count := table.loc[table["partial"] | (table["excluded"] > 0), "file"].nunique():
        parts.append(f"Trials are missing from {format_plural(partial_count, 'file')}.")
    if table["is_changed"].any():
        parts.append("A dashed line marks a change in the cases (C), the graders (G) or both (B).")
    return " ".join(parts)
