"""Display a widget together with a static snapshot, which a saved notebook shows in its place.

JupyterLab prefers a widget to the other representations of the same output, even when no kernel
holds the widget. So the snapshot is a second output, and its stylesheet hides one of the two.
"""

from typing import Any

from markupsafe import Markup

from agentlab.views.markup import render_styles

Bundle = dict[str, Any]
_WIDGET_TYPE = "application/vnd.jupyter.widget-view+json"


def display_widget(widget: Any, snapshot: Bundle, is_updatable: bool = False) -> Any:
    """Display `widget` and `snapshot`. If `is_updatable`, return the snapshot's display handle."""
    from IPython.display import display

    widget.add_class("agentlab-live")
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    display({_WIDGET_TYPE: view}, raw=True)  # type: ignore[no-untyped-call]
    return display(wrap_snapshot(snapshot), raw=True, display_id=is_updatable or None)  # type: ignore[no-untyped-call]


def wrap_snapshot(snapshot: Bundle) -> Bundle:
    """Return `snapshot` with HTML that is hidden while the widget before it is live."""
    frame = Markup('<div class="agentlab-snapshot">{}{}</div>')
    html = frame.format(render_styles("snapshot"), Markup(snapshot["text/html"]))
    return snapshot | {"text/html": str(html)}


class SnapshotMixin:
    """For a widget class: displays the result of `render_snapshot` when there is no kernel."""

    def render_snapshot(self) -> Markup:
        """Return static HTML that is the same on every replay."""
        raise NotImplementedError

    def _build_snapshot(self) -> Bundle:
        return {"text/plain": repr(self), "text/html": str(self.render_snapshot())}

    def _ipython_display_(self) -> None:
        display_widget(self, self._build_snapshot())
