"""Collision-free placement of point labels."""

from agentlab.views.drawing import (
    LINE_HEIGHT,
    WIDTH,
    Anchor,
    Drawing,
    Label,
    Point,
    estimate_text_width,
)

Box = tuple[float, float, float, float]
_SIDES: list[tuple[int, Anchor]] = [(1, "start"), (-1, "end")]
_DOT_RADIUS = 6


def position_labels(drawing: Drawing, named_points: list[tuple[str, Point]]) -> list[Label]:
    """Label each of `named_points` in `drawing` at the nearest unoccupied position."""
    centres = [
        (drawing.to_pixel_x(point.x), drawing.to_pixel_y(point.y)) for _, point in named_points
    ]
    occupied: list[Box] = [
        (x - _DOT_RADIUS, y - _DOT_RADIUS, x + _DOT_RADIUS, y + _DOT_RADIUS) for x, y in centres
    ]
    rows = sorted(range(-20, 21), key=lambda row: (abs(row), -row))
    labels = []
    for text, point in named_points:
        candidates = (
            Label(text, point.x, point.y, side * (18 if row else 9), row * 16, anchor, bool(row))
            for row in rows
            for side, anchor in _SIDES
        )
        available = (
            label
            for label in candidates
            if _is_available(drawing, _compute_bounds(drawing, label), occupied)
        )
        labels.append(next(available, Label(text, point.x, point.y)))
        occupied.append(_compute_bounds(drawing, labels[-1]))
    return labels


def are_legible(drawing: Drawing, labels: list[Label]) -> bool:
    """Return whether `labels` are all inside `drawing`, and none overlaps another."""
    boxes = [_compute_bounds(drawing, label) for label in labels]
    return all(_is_available(drawing, box, boxes[:index]) for index, box in enumerate(boxes))


def _compute_bounds(drawing: Drawing, label: Label) -> Box:
    width = estimate_text_width(label.text)
    left = drawing.to_pixel_x(label.x) + label.offset_x - (width if label.anchor == "end" else 0)
    middle = drawing.to_pixel_y(label.y) + label.offset_y
    return left, middle - LINE_HEIGHT / 2, left + width, middle + LINE_HEIGHT / 2


def _is_available(drawing: Drawing, box: Box, occupied: list[Box]) -> bool:
    left, top, right, bottom = box
    fits_horizontally = drawing.left <= left and right <= WIDTH
    fits_vertically = drawing.top <= top and bottom <= drawing.top + drawing.plot_height
    overlaps = any(left < r and x < right and top < b and y < bottom for x, y, r, b in occupied)
    return fits_horizontally and fits_vertically and not overlaps
