"""Single-column flow layout. Outgoing arrows of states use left lanes, incoming ones right."""

from collections import defaultdict

from agentlab.views.flow_graph import Graph
from agentlab.views.flow_shapes import Box, Route, Routes

_GAP = 10
_ARROW_GAP = 24
_MARGIN = 24
_LANE_WIDTH = 14
_PORT_SPACING = 12
Bundles = dict[int, list[int]]  # for each state, the steps at the other end of its arrows


def lay_out_column(graph: Graph, boxes: list[Box], order: list[int]) -> Routes:
    """Position `boxes` in one column, in `order`, and return the arrow routes of `graph`."""
    row_by_node = {node: index for index, node in enumerate(order)}
    outgoing: Bundles = defaultdict(list)
    incoming: Bundles = defaultdict(list)
    for tail, head in graph.arrows:
        if graph.nodes[tail].is_step:
            incoming[head].append(tail)
        else:
            outgoing[tail].append(head)
    straight = {
        s: steps[0]
        for s, steps in outgoing.items()
        if _get_row_indices(steps, row_by_node) == [row_by_node[s] + 1]
    }
    outgoing = {state: steps for state, steps in outgoing.items() if state not in straight}
    above = {
        steps[0]: s
        for s, steps in incoming.items()
        if _get_row_indices(steps, row_by_node) == [row_by_node[s] - 1]
    }
    incoming = {state: steps for state, steps in incoming.items() if above.get(steps[0]) != state}
    straight |= above
    left = _assign_lanes(outgoing, row_by_node)
    right = _assign_lanes(incoming, row_by_node)
    width = max(box.width for box in boxes)
    centre = _MARGIN + _LANE_WIDTH * max(left.values(), default=0) + width / 2
    top = 0.0
    for node in order:
        box = boxes[node]
        box.x = centre
        box.top = top
        box.width = width if graph.nodes[node].is_step else box.width
        top = box.bottom + (_ARROW_GAP if node in straight else _GAP)
    routes = {
        (tail, head): Route([(centre, boxes[tail].bottom), (centre, boxes[head].top)])
        for tail, head in straight.items()
    }
    for bundles, lanes, side in ((outgoing, left, -1), (incoming, right, 1)):
        states = defaultdict(list)
        for state in sorted(bundles, key=row_by_node.__getitem__):
            for step in bundles[state]:
                states[step].append(state)
        for step, linked in states.items():
            for state, y in zip(
                linked, _compute_port_positions(boxes[step], len(linked)), strict=True
            ):
                state_box = boxes[state]
                x = centre + side * (width / 2 + _MARGIN + _LANE_WIDTH * lanes[state])
                state_y = state_box.top + state_box.height / 2
                points = [(centre + side * state_box.width / 2, state_y), (x, state_y), (x, y)]
                points.append((centre + side * width / 2, y))
                tail, head = (state, step) if side < 0 else (step, state)
                routes[tail, head] = Route(points[::-side])
    return routes


def _get_row_indices(nodes: list[int], row_by_node: dict[int, int]) -> list[int]:
    return [row_by_node[node] for node in nodes]


def _assign_lanes(bundles: Bundles, row_by_node: dict[int, int]) -> dict[int, int]:
    """Assign each bundle a lane, shortest first. Bundles with disjoint rows share a lane."""
    rows = {
        state: _get_row_indices([state, *steps], row_by_node) for state, steps in bundles.items()
    }
    occupied_rows: dict[int, set[int]] = defaultdict(set)
    lanes = {}
    for state in sorted(rows, key=lambda state: max(rows[state]) - min(rows[state])):
        row_range = range(min(rows[state]), max(rows[state]) + 1)
        lane = 0
        while not occupied_rows[lane].isdisjoint(row_range):
            lane += 1
        occupied_rows[lane].update(row_range)
        lanes[state] = lane
    return lanes


def _compute_port_positions(box: Box, count: int) -> list[float]:
    spacing = min(_PORT_SPACING, box.height / (count + 1))
    return [
        box.top + box.height / 2 + spacing * (index - (count - 1) / 2) for index in range(count)
    ]
