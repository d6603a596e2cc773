"""A chart of each design across models."""

import math
from collections.abc import Iterable
from itertools import cycle
from typing import TYPE_CHECKING, Any

import pandas as pd

from agentlab.views import formatting
from agentlab.views.charts import build_category_axis, build_linear_axis
from agentlab.views.drawing import (
    Drawing,
    Label,
    Point,
    Series,
    estimate_text_width,
    format_row_names,
)
from agentlab.views.lines import SERIES_COLOURS
from agentlab.views.notebook import Chart

if TYPE_CHECKING:
    from agentlab.results.analysis import ResultsAnalysis

# Measure: (title, column of `summary()`, scale, value format, tick format)
_MEASURES = {
    "completion": ("Completion, with its 95% interval", "completion", 100, None, "{}%"),
    "tokens": ("Tokens per case", "tokens", 1, formatting.format_count, "{}"),
    "cost": ("Cost of 1,000 cases", "cost", 1000, formatting.format_money, "${}"),
    "latency": ("Mean latency", "latency_mean", 1, formatting.format_seconds, "{} s"),
}
_INTERVAL_COLOUR = "#59636e"


def render_model_chart(results: Iterable["ResultsAnalysis"], measure: str) -> Chart:
    """Plot `measure` for each variant, with one bar for each of `results`."""
    if measure not in _MEASURES:
        raise ValueError(f"There is no measure {measure!r}. Choose from: {', '.join(_MEASURES)}.")
    title, column, scale, format_value, tick_format = _MEASURES[measure]
    results = list(results)
    _validate_results(results)
    variants = list(dict.fromkeys(name for result in results for name in result.variants))
    thickness = 0.8 / len(results)
    series = []
    labels = []
    interval_ends = []
    for index, (result, colour) in enumerate(zip(results, cycle(SERIES_COLOURS))):
        summary = result.summary()
        bars = []
        for variant in result.variants:
            y = variants.index(variant) + (index - (len(results) - 1) / 2) * thickness
            row = {name: _to_float(value) for name, value in summary.loc[variant].items()}
            value = row[column] * scale
            if math.isnan(value):
                labels.append(Label("unknown", 0, y))
                continue
            if format_value:
                label = Label(format_value(value), value, y)
            else:
                interval = (row["completion_low"], row["completion_high"])
                interval_ends += [Point(end * scale, y) for end in interval]
                text = formatting.format_completion(row[column], *interval)
                label = Label(text, interval[1] * scale, y)
            labels.append(label)
            bars.append(Point(value, y, f"{formatting.format_line(variant)}\n{label.text}"))
        name = result.model + (" (partial)" if result.stopped else "")
        series.append(Series("bars", name, colour, bars, thickness))
    maximum = max(label.x for label in labels) if format_value else 100
    names = format_row_names(variants)
    drawing = Drawing(
        title,
        f"{formatting.format_plural(len(results[0].cases), 'case')} on each model",
        build_linear_axis(maximum, tick_format),
        build_category_axis(names),
        len(names) * (12 + 18 * len(results)),
        [*series, Series("ranges", "", _INTERVAL_COLOUR, interval_ends)],
        labels,
        right=14 + max(estimate_text_width(label.text) for label in labels),
    )
    return Chart(drawing)


def _to_float(value: Any) -> float:
    return math.nan if pd.isna(value) else float(value)


def _validate_results(results: list["ResultsAnalysis"]) -> None:
    if not results:
        raise ValueError("Expected at least one Results; got none.")
    first = results[0]
    case_ids = {case.id for case in first.cases}
    for other in results[1:]:
        if different := sorted(case_ids ^ {case.id for case in other.cases}):
            raise ValueError(
                f"{first.model} and {other.model} ran on different cases, such as "
                f"{different[0]!r}. Compare both models on the same cases."
            )
