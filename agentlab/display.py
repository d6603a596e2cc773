"""The one upward import: objects of lower layers display themselves through the views."""

from typing import Any, Literal


def render_object(
    view: Literal["flow", "job", "job_widget", "check", "audit", "line_chart"], *arguments: Any
) -> Any:
    """Return the output of `view` for `arguments`. Only that view's modules are imported."""
    from agentlab.views.dispatch import get_renderer

    return get_renderer(view)(*arguments)
