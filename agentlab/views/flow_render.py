"""Render a flow's graph as SVG or as equivalent text."""

import sys
import textwrap
from collections import defaultdict
from typing import NamedTuple

from agentlab.views import drawing as style
from agentlab.views.flow_column import lay_out_column
from agentlab.views.flow_graph import Graph, Node, sort_nodes
from agentlab.views.flow_layers import lay_out_layers
from agentlab.views.flow_shapes import Box, Routes
from agentlab.views.formatting import format_line, format_plural
from agentlab.views.markup import render_template

RED = "#dc5247"
_PADDING = 10
_MARGIN = 6
_MAX_NAME_LENGTH = 36
_MAX_POSITIONS_LENGTH = 16
_CAPTION_COLUMNS = 84
_MAX_LAYERED_WIDTH = 960
_MAX_LAYERED_NODES = 80
_BOLD_WIDTH_FACTOR = 1.15  # relative to regular text


class Card(NamedTuple):
    """A node with its bounding box and display text."""

    node: Node
    box: Box
    name: str
    note: str  # a step's positions in the path, or a state's role
    lines: list[tuple[str, str]]  # (style name, text)
    tooltip: str


def render_flow_svg(graph: Graph) -> str:
    """Return `graph` as an SVG document."""
    cards, routes = _compute_layout(graph)
    title = format_line(graph.title, 60)
    caption = _wrap_text(
        " ".join(format_line(sentence, 300) for sentence in graph.caption), _CAPTION_COLUMNS, 12
    )
    right_edges = [x for route in routes.values() for x, _ in route.points]
    right_edges += [card.box.right for card in cards]
    right_edges += [
        style.estimate_text_width(title) * _BOLD_WIDTH_FACTOR * 14 / 12,
        *map(style.estimate_text_width, caption),
    ]
    top = 40 + style.LINE_HEIGHT * len(caption)
    max_count = max(graph.arrows.values())
    arrows = [
        (
            routes[ends],
            traversal_count,
            1.4 + 1.2 * traversal_count / max_count if traversal_count else 1.2,
            _describe_arrow(graph, *ends),
        )
        for ends, traversal_count in graph.arrows.items()
    ]
    return str(
        render_template(
            "flow.svg",
            graph=graph,
            title=title,
            tooltip=_build_tooltip([graph.title, *graph.caption]),
            caption=caption,
            cards=cards,
            arrows=arrows,
            top=top,
            width=round(max(right_edges)) + 2 * _MARGIN,
            height=round(top + max(card.box.bottom for card in cards)) + _MARGIN,
            margin=_MARGIN,
            padding=_PADDING,
            red=RED,
            style=style,
        )
    )


def render_flow_text(graph: Graph) -> str:
    """Return `graph` as a text listing with one entry per step."""
    sources = defaultdict(list)
    targets = defaultdict(list)
    for (tail, head), traversal_count in graph.arrows.items():
        times = f" ×{traversal_count:,}" if traversal_count else ""
        sources[head].append(format_line(graph.nodes[tail].name) + times)
        targets[tail].append(format_line(graph.nodes[head].name) + times)
    starts, ends = (
        " or ".join(format_line(node.name) for node in graph.nodes if node.role == role)
        for role in ("start", "end")
    )
    lines = [f"Flow {format_line(graph.title)}: from {starts} to {ends}."]
    lines += [format_line(sentence, 300) for sentence in graph.caption]
    for index, node in enumerate(graph.nodes):
        if node.is_step:
            inputs = (" and " if graph.is_wired else " or ").join(sources[index]) or "nothing"
            guard = f" ({format_line(node.guard)})" if node.guard else ""
            lines.append(
                f"{format_line(node.name)}{guard}: {inputs} -> {' or '.join(targets[index])}"
            )
            if graph.has_statistics:
                details = "; ".join(_build_tooltip(_list_details(node)).splitlines())
                lines.append(f"  {details or 'never fired'}")
    return "\n".join(lines)


def _compute_layout(graph: Graph) -> tuple[list[Card], Routes]:
    """Use the layered layout if `graph` fits its size limits, otherwise one column."""
    if not graph.is_list and len(graph.nodes) <= _MAX_LAYERED_NODES:
        cards = [_build_card(node, 36) for node in graph.nodes]
        routes = lay_out_layers(graph, [card.box for card in cards], sort_nodes(graph))
        if max(card.box.right for card in cards) <= _MAX_LAYERED_WIDTH:
            return cards, routes
    cards = [_build_card(node, 64 if graph.is_list else 36) for node in graph.nodes]
    return cards, lay_out_column(graph, [card.box for card in cards], sort_nodes(graph))


def _build_card(node: Node, columns: int) -> Card:
    name = format_line(node.name, _MAX_NAME_LENGTH)
    if not node.is_step:
        note = "" if node.role == node.name else node.role
        width = style.estimate_text_width(f"{name} {note}".strip()) + 3 * _PADDING
        return Card(node, Box(width, 26), name, note, [], _build_tooltip([node.name]))
    parts = {"guard": node.guard, "figures": node.summary, "failures": node.failures}
    lines = [(kind, text) for kind in parts for text in _wrap_text(parts[kind], columns, 3)]
    path_positions = textwrap.shorten(node.path_positions, _MAX_POSITIONS_LENGTH, placeholder=" …")
    heading = style.estimate_text_width(name) * _BOLD_WIDTH_FACTOR + (
        style.estimate_text_width(path_positions) + 18 if path_positions else 0
    )
    content_width = (
        max([heading, *(style.estimate_text_width(text) for _, text in lines)]) + 2 * _PADDING
    )
    box = Box(2 * round(content_width / 2), 30 + style.LINE_HEIGHT * len(lines))
    return Card(
        node,
        box,
        name,
        path_positions,
        lines,
        _build_tooltip([node.name, node.guard, *_list_details(node)]),
    )


def _list_details(node: Node) -> list[str]:
    return [node.path_positions and f"step {node.path_positions}", node.summary, node.failures]


def _describe_arrow(graph: Graph, tail: int, head: int) -> str:
    times = f": {format_plural(graph.arrows[tail, head], 'time')}" if graph.has_statistics else ""
    return f"{format_line(graph.nodes[tail].name)} → {format_line(graph.nodes[head].name)}{times}"


def _wrap_text(text: str, columns: int, max_lines: int) -> list[str]:
    lines = textwrap.wrap(format_line(text, 2 * columns * max_lines), columns)
    if len(lines) > max_lines:
        lines[max_lines - 1 :] = [f"{lines[max_lines - 1][: columns - 1]}…"]
    return lines


def _build_tooltip(parts: list[str]) -> str:
    return "\n".join(format_line(part, sys.maxsize) for part in parts if part)
