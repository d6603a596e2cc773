"""Layered flow layout. An arrow that crosses a layer gets a zero-size slot in it."""

from collections import defaultdict
from itertools import accumulate, pairwise
from statistics import fmean

from agentlab.views.flow_graph import Graph
from agentlab.views.flow_shapes import Box, Point, Route, Routes

_NODE_SPACING = 22
_LAYER_GAP = 34
_PORT_SPACING = 16
_SWEEP_COUNT = 4
Link = tuple[int, int, bool]  # the upper slot, the lower slot, and whether the arrow points up
Neighbours = dict[int, list[int]]


def lay_out_layers(graph: Graph, boxes: list[Box], order: list[int]) -> Routes:
    """Position `boxes` in layers ranked by `order`, and return the routes of `graph`."""
    ranks = _assign_ranks(graph, order)
    slots = list(boxes)
    virtual_slots: dict[tuple[int, bool, int], int] = {}
    chains: dict[tuple[int, int], list[Link]] = {}
    for tail, head in graph.arrows:
        upper, lower = sorted((tail, head), key=ranks.__getitem__)
        state = head if graph.nodes[tail].is_step else tail
        chain = [upper]
        for rank in range(ranks[upper] + 1, ranks[lower]):
            # Arrows with the same state and direction share a slot.
            if (key := (state, state == head, rank)) not in virtual_slots:
                virtual_slots[key] = len(slots)
                slots.append(Box(0, 0))
                ranks.append(rank)
            chain.append(virtual_slots[key])
        chains[tail, head] = [(a, b, upper == head) for a, b in pairwise([*chain, lower])]
    links = list(dict.fromkeys(link for chain in chains.values() for link in chain))
    layers = [
        [index for index, node_rank in enumerate(ranks) if node_rank == rank]
        for rank in sorted(set(ranks))
    ]
    _assign_x_positions(layers, slots, links)
    _assign_y_positions(layers, slots, links)
    starts = _compute_port_positions(slots, links, 0)
    ends = _compute_port_positions(slots, links, 1)
    routes = {}
    for arrow, segments in chains.items():
        points: list[Point] = []
        for link in segments:
            points += [(starts[link], slots[link[0]].bottom), (ends[link], slots[link[1]].top)]
        routes[arrow] = Route(points[::-1] if segments[0][2] else points)
    return routes


def _assign_ranks(graph: Graph, order: list[int]) -> list[int]:
    index_by_node = {node: index for index, node in enumerate(order)}
    ranks = [int(node.is_step) for node in graph.nodes]
    for upper, lower in sorted(
        sorted((index_by_node[tail], index_by_node[head])) for tail, head in graph.arrows
    ):
        ranks[order[lower]] = max(ranks[order[lower]], ranks[order[upper]] + 1)
    return ranks


def _assign_x_positions(layers: list[list[int]], slots: list[Box], links: list[Link]) -> None:
    above: Neighbours = defaultdict(list)
    below: Neighbours = defaultdict(list)
    for upper, lower, _ in links:
        above[lower].append(upper)
        below[upper].append(lower)

    def compute_mean_x(slot: int, neighbours: Neighbours) -> float:
        return fmean(slots[other].x for other in neighbours[slot] or [slot])

    # Sort only in the downward pass, so that a state's steps keep their evaluation order.
    for layer in layers:
        layer.sort(key=lambda slot: compute_mean_x(slot, above))
        _resolve_overlaps(
            [slots[slot] for slot in layer], [compute_mean_x(slot, above) for slot in layer]
        )
    for neighbours, sweep in [(below, layers[::-1]), (above, layers)] * _SWEEP_COUNT:
        for layer in sweep:
            _resolve_overlaps(
                [slots[slot] for slot in layer],
                [compute_mean_x(slot, neighbours) for slot in layer],
            )
    left = min(slot.left for slot in slots)
    for slot in slots:
        slot.x = round(slot.x - left)


def _resolve_overlaps(row: list[Box], targets: list[float]) -> None:
    """Center the boxes of `row` near `targets`, in order, merging groups that overlap."""
    steps = ((a.width + b.width) / 2 + _NODE_SPACING for a, b in pairwise(row))
    offsets = list(accumulate(steps, initial=0.0))
    groups: list[list[float]] = []
    for target, offset in zip(targets, offsets, strict=True):
        groups.append([target - offset])
        while len(groups) > 1 and fmean(groups[-2]) > fmean(groups[-1]):
            groups[-2:] = [groups[-2] + groups[-1]]
    origins = [fmean(group) for group in groups for _ in group]
    for box, origin, offset in zip(row, origins, offsets, strict=True):
        box.x = origin + offset


def _assign_y_positions(layers: list[list[int]], slots: list[Box], links: list[Link]) -> None:
    top = 0.0
    for layer in layers:
        height = max(slots[slot].height for slot in layer)
        for slot in layer:
            slots[slot].top = top
            slots[slot].height = height
        max_x_distance = max(
            (abs(slots[a].x - slots[b].x) for a, b, _ in links if a in layer), default=0
        )
        top += height + _LAYER_GAP + min(max_x_distance // 10, _LAYER_GAP)


def _compute_port_positions(slots: list[Box], links: list[Link], end: int) -> dict[Link, float]:
    """Return the x at which each link meets its upper (`end=0`) or lower (`end=1`) slot."""
    links_by_slot = defaultdict(list)
    for link in sorted(links, key=lambda link: (slots[link[1 - end]].x, link[2])):
        links_by_slot[link[end]].append(link)
    ports = {}
    for slot, slot_links in links_by_slot.items():
        spacing = min(_PORT_SPACING, max(0, slots[slot].width - _PORT_SPACING) / len(slot_links))
        for index, link in enumerate(slot_links):
            ports[link] = slots[slot].x + spacing * (index - (len(slot_links) - 1) / 2)
    return ports
