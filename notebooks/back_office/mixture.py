"""Estimates for any share of unanticipated questions, by reweighting the two strata."""

from collections.abc import Mapping
from itertools import cycle

import numpy as np
import pandas as pd

from agentlab.views.charts import build_linear_axis
from agentlab.views.drawing import BLUE, GREEN, GREY, ORANGE, Axis, Drawing, Point, Series
from agentlab.views.notebook import Chart

Estimate = tuple[float, float, float]  # a value, and the low and high bounds of its interval
_PERCENTAGES = np.arange(101)
_TICKS = range(0, 101, 25)
_ERROR_BAR_SPACING = 1.2  # in percentage points, so that the bars of two curves do not overlap


def reweight_strata(anticipated: Estimate, unanticipated: Estimate) -> pd.DataFrame:
    """Return `value`, `low` and `high` for each whole percentage of unanticipated questions.

    `anticipated` and `unanticipated` are independent estimates. Their weighted distances to each
    bound add in quadrature (the method of variance estimates recovery).
    """
    share = _PERCENTAGES / 100
    first = np.outer(anticipated, 1 - share)
    second = np.outer(unanticipated, share)
    value = first[0] + second[0]
    below, above = np.hypot(first[1:] - first[0], second[1:] - second[0])
    columns = {"value": value, "low": value - below, "high": value + above}
    return pd.DataFrame(columns, index=_PERCENTAGES).round(9)


def describe_shares(is_selected: "pd.Series[bool]") -> str:
    """Return the ranges of percentages at which `is_selected` is true, as text."""
    run_numbers = (is_selected != is_selected.shift()).cumsum()[is_selected]
    ranges = [run.index for _, run in run_numbers.groupby(run_numbers)]
    return ", ".join(f"{shares[0]}% to {shares[-1]}%" for shares in ranges) or "none"


def plot_curves(
    curves: Mapping[str, pd.DataFrame], title: str, caption: str, tick_format: str
) -> Chart:
    """Plot `curves` from `reweight_strata` with error bars, under `title` and `caption`.

    `tick_format` formats the y axis, as in "{}%".
    """
    series = []
    colours = cycle((BLUE, GREY, ORANGE, GREEN))
    for index, (name, curve) in enumerate(curves.items()):
        colour = next(colours)
        offset = (index - (len(curves) - 1) / 2) * _ERROR_BAR_SPACING
        ends = [Point(x, curve["value"][x]) for x in (0, 100)]
        bars = [Point(x + offset, curve[bound][x]) for x in _TICKS for bound in ("low", "high")]
        series += [Series("ranges", name, colour, ends), Series("ranges", "", colour, bars)]
    x_axis = Axis(-4, 104, {x: f"{x}%" for x in _TICKS}, "share of unanticipated questions", False)
    highest = max(curve["high"].max() for curve in curves.values())
    y_axis = build_linear_axis(highest * 1.03, tick_format)
    return Chart(Drawing(title, caption, x_axis, y_axis, 280, series))
