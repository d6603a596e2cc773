"""Static notebook outputs, which remain visible when saved and are identical on replay."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from agentlab.views import table
from agentlab.views.charts import CHARTS, build_charts
from agentlab.views.diagnosis import render_pair_html, render_pair_text
from agentlab.views.drawing import Drawing
from agentlab.views.figure import render_plotly
from agentlab.views.markup import render_styles, wrap_html
from agentlab.views.svg import render_svg
from agentlab.views.trace import render_trace_html, render_trace_text

if TYPE_CHECKING:
    from agentlab.results.analysis import ResultsAnalysis
    from agentlab.results.data import Trial


@dataclass(repr=False)
class Output:
    """A MIME `bundle` that Jupyter displays."""

    bundle: dict[str, Any]

    def __repr__(self) -> str:
        return str(self.bundle["text/plain"])

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return self.bundle


class Chart(Output):
    """The Plotly, SVG and text representations of `drawing`."""

    def __init__(self, drawing: Drawing) -> None:
        self.bundle = {
            "application/vnd.plotly.v1+json": render_plotly(drawing),
            "image/svg+xml": str(render_svg(drawing)),
            "text/plain": f"{drawing.title} ({' '.join(drawing.caption_lines)})",
        }

    def figure(self) -> Any:
        """Return a Plotly `Figure`, for modification or export."""
        from plotly.graph_objects import Figure

        plot = self.bundle["application/vnd.plotly.v1+json"]
        return Figure(plot["data"], plot["layout"] | {"template": "none"})


def display_results(results: "ResultsAnalysis") -> None:
    """Display the summary table and the standard charts of `results`."""
    from IPython.display import display

    display(render_summary(results), *map(Chart, build_charts(results)))  # type: ignore[no-untyped-call]


def render_summary(results: "ResultsAnalysis") -> Output:
    """Return the table and notes of `results`, without the charts."""
    html = wrap_html(render_styles("table"), table.render_html(results))
    return Output({"text/html": str(html), "text/plain": table.render_text(results)})


def render_chart(results: "ResultsAnalysis", name: str) -> Chart:
    """Return the chart `name` of `results`."""
    metrics = results.metrics
    if name not in (*CHARTS, *metrics, *(metric.column for metric in metrics.values())):
        names = ", ".join(dict.fromkeys([*CHARTS, *metrics]))
        raise ValueError(f"There is no chart {name!r}. Choose from: {names}.")
    return Chart(*build_charts(results, [name]))


def render_side_by_side(results: "ResultsAnalysis", first: "Trial", second: "Trial") -> Output:
    """Return the traces of the trials `first` and `second` of `results`, side by side."""
    cases = {case.id: case for case in results.cases}
    html = render_pair_html(first, second, cases, stable=True)
    return Output(
        {
            "text/html": str(wrap_html(render_styles("trace"), html)),
            "text/plain": render_pair_text(first, second, cases),
        }
    )


def render_trace(results: "ResultsAnalysis", variant: str, case: str, repeat: int = 0) -> Output:
    """Return the trace of `variant` on `case` and `repeat` in `results`, with stable timings."""
    trial = results.trial(variant, case, repeat)
    matching_case = next(candidate for candidate in results.cases if candidate.id == case)
    html = wrap_html(render_styles("trace"), render_trace_html(trial, matching_case, stable=True))
    return Output({"text/html": str(html), "text/plain": render_trace_text(trial, matching_case)})
