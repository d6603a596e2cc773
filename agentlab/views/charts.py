"""Build the drawing of each comparison chart."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import pandas as pd

from agentlab.results.metrics import select_metric
from agentlab.results.score_statistics import compute_mean_interval
from agentlab.statuses import INFRASTRUCTURE
from agentlab.views import formatting
from agentlab.views.drawing import (
    BLUE,
    GREEN,
    GREY,
    GRID,
    ORANGE,
    PALE_BLUE,
    PALE_GREEN,
    WIDTH,
    Axis,
    Drawing,
    Label,
    Point,
    Series,
    estimate_text_width,
    format_row_names,
)
from agentlab.views.formatting import (
    COST_CASE_COUNT,
    abbreviate_names,
    format_count,
    format_line,
    format_money,
    format_percent,
    format_plural,
    format_seconds,
)
from agentlab.views.label_layout import are_legible, position_labels

if TYPE_CHECKING:
    from agentlab.results.analysis import ResultsAnalysis

_Formatter = Callable[[float], str]
Measure = tuple[str, str, "pd.Series[float]"]  # name, colour, and a value for each variant
_MAX_LABEL_CHARACTERS = 200  # of all names on the frontier, above which points are numbered
_INTERVAL_COLOUR = "rgba(128,134,144,0.6)"
_MAX_TAGS = 30
_PERCENT_TICKS = {rate / 4: format_percent(rate / 4) for rate in range(5)}


def build_charts(results: "ResultsAnalysis", names: Iterable[str] | None = None) -> list[Drawing]:
    """Return the charts `names` of `results`, or by default the standard charts with data."""
    summary = results.summary()
    summary = summary[summary["trials"] > 0]
    if names is None:
        required_columns = {"tokens": "tokens", "cost": "cost", "latency": "latency_mean"}
        known = [name for name, column in required_columns.items() if summary[column].notna().any()]
        if "cost" in known and _select_callers(summary)["cost"].isna().all():
            known.remove("cost")
        columns = [metric.column for metric in results.metrics.values()]
        metrics = [column for column in columns if summary[column].notna().any()]
        names = [*metrics, *known]
        if summary["cases"].any():
            names = ["completion", *names, "frontier"]
    return [
        CHARTS[name](results, summary)
        if name in CHARTS
        else _build_metric_chart(results, summary, name)
        for name in names
    ]


def build_subtitle(results: "ResultsAnalysis") -> str:
    """Return `results.label`, preceded by what the figures omit, since a long line is clipped."""
    unscored = results.trials.loc[results.trials["passed"].isna(), "status"]
    parts = ["Partial run"] if results.stopped else []
    if excluded_count := int(unscored.isin(INFRASTRUCTURE).sum()):
        parts.append(f"{format_plural(excluded_count, 'trial')} excluded")
    summary = results.summary()
    if unscored_variants := list(summary.index[summary["trials"] == 0]):
        parts.append(f"Not scored: {format_line(', '.join(unscored_variants), 60)}")
    return ". ".join([*parts, results.label])


def _build_completion_chart(results: "ResultsAnalysis", summary: pd.DataFrame) -> Drawing:
    rows = summary[["completion", "completion_low", "completion_high"]].to_numpy().tolist()
    drawing = _build_bar_chart(
        results, "Completion", [("", PALE_GREEN, summary["completion"])], format_percent
    )
    ends = [Point(x, y) for y, row in enumerate(rows) for x in row[1:] if not math.isnan(x)]
    positions = summary["completion_high"].fillna(0).tolist()
    return replace(
        drawing,
        title="Completion, with its 95% interval",
        x=Axis(0, 1, _PERCENT_TICKS),
        series=[*drawing.series, Series("ranges", "", GREEN, ends)],
        labels=[
            Label(formatting.format_completion(*row), positions[y], y) for y, row in enumerate(rows)
        ],
        right=108,
    )


def _build_metric_chart(results: "ResultsAnalysis", summary: pd.DataFrame, name: str) -> Drawing:
    metric = select_metric(results.metrics, name)
    table = summary[[metric.column + suffix for suffix in ("", "_low", "_high")]]
    bars = []
    ends = []
    labels = []
    for y, (variant, mean, low, high) in enumerate(table.itertuples(name=None)):
        text = formatting.format_metric(metric.kind, mean, low, high)
        if math.isnan(mean):
            labels.append(Label(text, 0, y))
            continue
        bars.append(Point(abs(mean), y, f"{format_line(variant)}\n{text}", min(mean, 0)))
        if math.isfinite(high):
            ends += [Point(low, y), Point(high, y)]
        labels.append(Label(text, max(0, high if math.isfinite(high) else mean), y))
    if metric.kind == "check":
        x_axis = Axis(0, 1, _PERCENT_TICKS)
    else:
        shown = [0.0, *(point.x for point in ends), *table[metric.column].dropna()]
        maximum = metric.maximum if metric.kind == "score" else max(shown)
        x_axis = build_linear_axis(maximum, "{}", min(shown))
    y_axis = build_category_axis(format_row_names(table.index))
    bar_colour, range_colour = (
        (PALE_BLUE, BLUE) if metric.kind == "measurement" else (PALE_GREEN, GREEN)
    )
    return Drawing(
        f"Mean {format_line(metric.name, 40)}, with its 95% interval",
        build_subtitle(results),
        x_axis,
        y_axis,
        _compute_plot_height(y_axis, 28),
        [Series("bars", "", bar_colour, bars), Series("ranges", "", range_colour, ends)],
        labels,
        right=14 + max((estimate_text_width(label.text) for label in labels), default=0),
    )


def _build_tokens_chart(results: "ResultsAnalysis", summary: pd.DataFrame) -> Drawing:
    cached = summary["cached_tokens"].fillna(0).clip(upper=summary["input_tokens"])
    parts = [
        ("cached input", PALE_BLUE, cached.where(summary["tokens"].notna())),
        ("new input", BLUE, summary["input_tokens"] - cached),
        ("output", ORANGE, summary["output_tokens"]),
    ]
    return _build_bar_chart(results, "Tokens per case", parts, format_count, stacked=True)


def _build_cost_chart(results: "ResultsAnalysis", summary: pd.DataFrame) -> Drawing:
    measures = [
        ("with the prompt cache", BLUE, summary["cost"] * COST_CASE_COUNT),
        ("without it", GREY, summary["cost_no_cache"] * COST_CASE_COUNT),
    ]
    return _build_bar_chart(
        results, f"Cost of {COST_CASE_COUNT:,} cases", measures, format_money, tick_format="${}"
    )


def _build_latency_chart(results: "ResultsAnalysis", summary: pd.DataFrame) -> Drawing:
    colours = {"mean": BLUE, "median": PALE_BLUE, "p95": GREY}
    measures = [(name, colour, summary[f"latency_{name}"]) for name, colour in colours.items()]
    return _build_bar_chart(
        results, "Latency per case", measures, format_seconds, tick_format="{} s"
    )


def _select_callers(summary: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of variants that call a model, or all rows if none does."""
    calls_model = summary["calls"] > 0
    return summary[calls_model] if calls_model.any() else summary


def _build_frontier_chart(results: "ResultsAnalysis", summary: pd.DataFrame) -> Drawing:
    callers = _select_callers(summary)
    column = next((name for name in ("cost", "tokens") if callers[name].notna().any()), "calls")
    is_priced = column == "cost"
    scale = COST_CASE_COUNT if is_priced else 1
    amounts = (summary[column] * scale).dropna()
    amounts = amounts[summary["completion"].notna()]
    unit = f"cost of {COST_CASE_COUNT:,} cases" if is_priced else f"{column} per case"
    format_amount = format_money if is_priced else format_count
    points = {}
    interval_ends = []
    for name, x in zip(amounts.index, amounts, strict=True):
        y, y_low, y_high = summary.loc[name, ["completion", "completion_low", "completion_high"]]
        interval_ends += [Point(x, y_low), Point(x, y_high)]
        amount = format_amount(x)
        values = results.measures_by_case[column][name].dropna().to_numpy()
        if len(values) > 1:
            x_low, x_high = (max(0, end * scale) for end in compute_mean_interval(values, None))
            interval_ends += [Point(x_low, y), Point(x_high, y)]
            amount += f" ({format_amount(x_low)} to {format_amount(x_high)})"
        completion = formatting.format_completion(y, y_low, y_high)
        points[name] = Point(x, y, f"{format_line(name)}\n{completion} completed\n{unit}: {amount}")
    frontier = sorted(
        (p for p in points.values() if not any(_dominates(other, p) for other in points.values())),
        key=lambda point: point.x,
    )
    maximum = max([amounts.max(), *(point.x for point in interval_ends)])
    x_axis = build_linear_axis(maximum, "${}" if is_priced else "{}")
    omitted = ", ".join(summary.index.difference(amounts.index))
    drawing = Drawing(
        f"Completion against {column}",
        build_subtitle(results) + (f". Left out as unknown: {omitted}" if omitted else ""),
        replace(x_axis, start=-0.03 * x_axis.end, end=1.04 * x_axis.end, title=unit),
        Axis(-0.06, 1.06, _PERCENT_TICKS),
        230,
        [
            Series("ranges", "95% intervals", _INTERVAL_COLOUR, interval_ends),
            Series("line", "", GREEN, frontier),
            Series("dots", "on the frontier", GREEN, frontier),
            Series(
                "dots", "beaten by another", GREY, [p for p in points.values() if p not in frontier]
            ),
        ],
    )
    return _label_points(drawing, points)


def _label_points(drawing: Drawing, points: dict[str, Point]) -> Drawing:
    """Label `points` with their names, or with numbers and a key if the names do not fit."""

    def place_labels(texts: Iterable[str]) -> list[Label]:
        named = zip(texts, points.values(), strict=True)
        return position_labels(drawing, sorted(named, key=lambda pair: -pair[1].y))

    if sum(map(len, points)) <= _MAX_LABEL_CHARACTERS:
        labels = place_labels(map(format_line, points))
        if are_legible(drawing, labels):
            return replace(drawing, labels=labels)
    drawing = replace(drawing, plot_height=300, key=list(points))
    return replace(drawing, labels=place_labels(str(n + 1) for n in range(len(points))))


def _dominates(point: Point, other: Point) -> bool:
    return point.x <= other.x and point.y >= other.y and (point.x, point.y) != (other.x, other.y)


def _build_tags_chart(results: "ResultsAnalysis", summary: pd.DataFrame) -> Drawing:
    """Draw a grid of completion bars, with a row per tag and a column per variant."""
    scored = results.trials.dropna(subset="passed").astype({"passed": float})
    by_case = scored.groupby(["case", "variant"], as_index=False)[["passed"]].mean()
    pairs = [(case.id, tag) for case in results.cases for tag in set(case.tags or ["no tag"])]
    tagged = by_case.merge(pd.DataFrame(pairs, columns=["case", "tag"], dtype="str"))
    sizes = tagged.groupby("tag")["case"].nunique().sort_values(ascending=False, kind="stable")
    rates = tagged.groupby(["tag", "variant"])["passed"].mean().to_dict()
    shown = sizes.head(_MAX_TAGS)
    rows = [
        f"{tag} ({format_plural(size, 'case')})"
        for tag, size in zip(abbreviate_names(shown.index, 24), shown, strict=True)
    ]
    column = (WIDTH - 24 - max(map(estimate_text_width, rows), default=0)) / max(len(summary), 1)
    has_labels = column > 60  # pixels; narrower columns show the value on hover only
    bar_width = 1 - 46 / column if has_labels else 0.9
    cells = [
        (
            Point(
                rate * bar_width,
                y,
                f"{format_line(name)}\n{format_line(tag)}: {format_percent(rate)}",
                x,
            ),
            rate,
        )
        for y, tag in enumerate(shown.index)
        for x, name in enumerate(summary.index)
        if (rate := rates.get((tag, name))) is not None
    ]
    suffix = f": the {len(shown)} commonest of {len(sizes):,}" if len(shown) < len(sizes) else ""
    drawing = Drawing(
        f"Completion by tag{suffix}",
        build_subtitle(results),
        Axis(0, len(summary) or 1, {}),
        build_category_axis(rows),
        26 * max(len(shown), 1),
        [
            Series("bars", "", GRID, [replace(point, x=bar_width) for point, _ in cells]),
            Series("bars", "", GREEN, [point for point, _ in cells]),
        ],
        [
            Label(format_percent(rate), p.base + bar_width, p.y, offset_x=3)
            for p, rate in cells
            if has_labels
        ],
        right=8,
    )
    headings = [_wrap_heading(name, int(column // 7.2) - 1) for name in summary.index]
    if not all(headings):
        headings = [str(n + 1) for n in range(len(summary))]
        drawing = replace(drawing, key=list(summary.index))
    ticks = {x + bar_width / 2: heading for x, heading in enumerate(headings)}
    return replace(drawing, x=replace(drawing.x, ticks=ticks, grid=False))


def _wrap_heading(name: str, max_columns: int) -> str:
    """Wrap `name` between words to three lines of `max_columns`, or return "" if it is too long."""
    lines = [""]
    for word in re.split("(?<=[_ -])", format_line(name)):
        if lines[-1] and len(lines[-1] + word.rstrip()) > max_columns:
            lines.append("")
        lines[-1] += word
    heading = "\n".join(line.rstrip() for line in lines)
    fits = len(lines) <= 3 and estimate_text_width(heading) <= 7.2 * (max_columns + 1)
    return heading if fits else ""


def _build_bar_chart(
    results: "ResultsAnalysis",
    title: str,
    measures: list[Measure],
    format_value: _Formatter,
    tick_format: str = "{}",
    stacked: bool = False,
) -> Drawing:
    variants = measures[0][2].index
    bars_per_row = 1 if stacked else len(measures)
    thickness = 0.62 if bars_per_row == 1 else 0.8 / bars_per_row
    series = []
    ends = dict[float, float]()
    for bar_index, (name, colour, values) in enumerate(measures):
        points = []
        for row, (variant, value) in enumerate(values.items()):
            y = row if stacked else row + (bar_index - (bars_per_row - 1) / 2) * thickness
            base = ends.get(y, 0.0)
            ends[y] = base + value
            if not math.isnan(value):
                points.append(
                    Point(
                        value,
                        y,
                        f"{format_line(variant)}\n{name or title}: {format_value(value)}",
                        base,
                    )
                )
        series.append(Series("bars", name, colour, points, thickness))
    labels = [Label(format_value(end), 0 if math.isnan(end) else end, y) for y, end in ends.items()]
    known = [end for end in ends.values() if not math.isnan(end)]
    y_axis = build_category_axis(format_row_names(variants))
    return Drawing(
        title,
        build_subtitle(results),
        build_linear_axis(max(known), tick_format) if known else Axis(0, 1, {}),
        y_axis,
        _compute_plot_height(y_axis, max(28, 12 + 14 * bars_per_row)),
        series,
        labels,
        right=14 + max((estimate_text_width(label.text) for label in labels), default=0),
    )


def build_category_axis(names: list[str]) -> Axis:
    """Return a vertical axis with one row for each of `names`, from the top down."""
    return Axis(max(len(names), 1) - 0.5, -0.5, dict(enumerate(names)), grid=False)


def _compute_plot_height(y_axis: Axis, row_height: int) -> int:
    if any("\n" in name for name in y_axis.ticks.values()):
        row_height = max(row_height, 38)
    return max(len(y_axis.ticks), 1) * row_height


def build_linear_axis(maximum: float, tick_format: str, minimum: float = 0) -> Axis:
    """Return an axis from `minimum` (at most 0) to `maximum`, with ticks in `tick_format`."""
    maximum = float(f"{maximum:.5g}") if maximum > minimum else minimum + 1.0
    minimum = minimum and float(f"{minimum:.5g}")
    width = maximum - minimum
    power = 10.0 ** math.floor(math.log10(width / 5))
    step = next(power * size for size in (1, 2, 5, 10) if width / (power * size) <= 5)
    ticks = [step * n for n in range(int(minimum / step - 1e-9), int(maximum / step + 1e-9) + 1)]
    decimals = max(0, -math.floor(math.log10(step) + 1e-9))
    labels = {x: tick_format.format(f"{x:,.{decimals}f}" if x else 0) for x in ticks}
    return Axis(minimum, maximum, labels)


CHARTS: dict[str, Callable[["ResultsAnalysis", pd.DataFrame], Drawing]] = {
    "completion": _build_completion_chart,
    "tokens": _build_tokens_chart,
    "cost": _build_cost_chart,
    "latency": _build_latency_chart,
    "frontier": _build_frontier_chart,
    "tags": _build_tags_chart,
}
