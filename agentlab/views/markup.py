"""Jinja template rendering with automatic escaping."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from agentlab.views import formatting

_TEMPLATES = Environment(
    loader=PackageLoader("agentlab.views"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters |= {
    "format_block": formatting.format_block,
    "format_count": formatting.format_count,
    "format_line": formatting.format_line,
    "format_plural": formatting.format_plural,
    "format_seconds": formatting.format_seconds,
}


def render_template(template: str, **values: Any) -> Markup:
    """Render the file `template` with the variables `values`."""
    return Markup(formatting.escape_unprintable(_TEMPLATES.get_template(template).render(values)))


def wrap_html(*parts: str) -> Markup:
    """Wrap `parts` in the element that scopes our CSS and disables MathJax."""
    frame = Markup('<div class="agentlab mathjax_ignore tex2jax_ignore">{}</div>')
    return frame.format(Markup().join(parts))


def render_styles(*sheets: str) -> Markup:
    """Return a style element with the stylesheets named in `sheets`."""
    return Markup("<style>{}</style>").format(
        Markup("\n").join(render_template(f"{sheet}.css") for sheet in sheets)
    )
