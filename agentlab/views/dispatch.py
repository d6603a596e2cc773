"""The views that `agentlab.display.render_object` can request."""

from collections.abc import Callable
from typing import Any


def get_renderer(view: str) -> Callable[..., Any]:
    """Import and return the function that renders `view`."""
    if view == "flow":
        from agentlab.views.flow import draw_flow

        return draw_flow
    if view == "job":
        from agentlab.views.job import build_job_bundle

        return build_job_bundle
    if view == "job_widget":
        from agentlab.views.job import display_job

        return display_job
    if view == "check":
        from agentlab.views.gate import render_markdown

        return render_markdown
    if view == "audit":
        from agentlab.views.audit import AuditView

        return AuditView
    from agentlab.views.lines import line_chart

    return line_chart
