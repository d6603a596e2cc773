"""Render a drawing as static SVG, for pages without JavaScript."""

from itertools import accumulate

from markupsafe import Markup

from agentlab.views import drawing as style
from agentlab.views.markup import render_template


def render_svg(drawing: style.Drawing) -> Markup:
    """Return `drawing` as an SVG element."""
    widths = [style.estimate_text_width(series.name) + 32 for series in drawing.legend]
    start = min(drawing.left, style.WIDTH - sum(widths))
    legend = zip(drawing.legend, accumulate(widths, initial=start), strict=False)
    return render_template("chart.svg", drawing=drawing, style=style, legend=legend)
