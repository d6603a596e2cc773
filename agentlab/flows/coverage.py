"""The gaps and overlaps of a decision table, computed from index intervals.

The values of a column are divided into numbered partitions, which no cell splits. A cell is then
a sorted list of half-open intervals of partition indexes.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations, pairwise
from typing import NamedTuple

Intervals = list[tuple[int, int]]
Box = tuple[int, list[Intervals]]  # A row index, and the intervals of each of its cells.
_MAX_PAIRWISE_ROWS = 4


class Column(NamedTuple):
    """One column of a table.

    Args:
        name: The field of the state that it tests.
        labels: The description of each partition.
        cells: The intervals that each row accepts, by row index. An empty cell is absent.
    """

    name: str
    labels: list[str]
    cells: dict[int, Intervals]

    def get_intervals(self, row: int) -> Intervals:
        """Return the intervals that `row` accepts. An empty cell accepts every partition."""
        return self.cells.get(row, [(0, len(self.labels))])


def find_overlaps(columns: list[Column], priorities: list[float]) -> list[tuple[int, int]]:
    """Return the pairs of row numbers, from 1, that have equal `priorities` and share a state."""
    groups: dict[float, list[int]] = defaultdict(list)
    for row, priority in enumerate(priorities):
        groups[priority].append(row)
    pending: list[list[Box]] = []
    for rows in groups.values():
        if not any(_is_disjoint(column, rows) for column in columns):
            boxes = [(row, [column.get_intervals(row) for column in columns]) for row in rows]
            pending.append([box for box in boxes if all(box[1])])
    pairs = set()
    while pending:
        boxes = pending.pop()
        if halves := _split_boxes(boxes):
            pending += halves
            continue
        for (first, first_cells), (second, second_cells) in combinations(boxes, 2):
            if all(map(_have_intersection, first_cells, second_cells)):
                pairs.add((first + 1, second + 1))
    return sorted(pairs)


def _is_disjoint(column: Column, rows: list[int]) -> bool:
    """Return whether no two of `rows` accept the same partition of `column`."""
    intervals = [interval for row in rows for interval in column.get_intervals(row)]
    return not _have_intersection(intervals, [])


def _split_boxes(boxes: list[Box]) -> list[list[Box]]:
    """Return `boxes` divided at the median of one column, or [] if that saves no comparisons."""
    if len(boxes) <= _MAX_PAIRWISE_ROWS:
        return []
    candidates = []
    for index in range(len(boxes[0][1])):
        intervals = [interval for _, cells in boxes for interval in cells[index]]
        edges = sorted({edge for interval in intervals for edge in interval})
        cut = edges[len(edges) // 2]
        lower_count = sum(start < cut for start, _ in intervals)
        upper_count = sum(stop > cut for _, stop in intervals)
        candidates.append(((lower_count**2 + upper_count**2) / len(intervals) ** 2, index, cut))
    relative_cost, index, cut = min(candidates, default=(1.0, 0, 0))
    if relative_cost >= 1:
        return []
    lower: list[Box] = []
    upper: list[Box] = []
    for box in boxes:
        row, cells = box
        if cells[index][-1][1] <= cut:
            lower.append(box)
        elif cells[index][0][0] >= cut:
            upper.append(box)
        else:
            below = [(start, min(stop, cut)) for start, stop in cells[index] if start < cut]
            above = [(max(start, cut), stop) for start, stop in cells[index] if stop > cut]
            lower.append((row, [*cells[:index], below, *cells[index + 1 :]]))
            upper.append((row, [*cells[:index], above, *cells[index + 1 :]]))
    return [lower, upper]


def _have_intersection(first: Intervals, second: Intervals) -> bool:
    return any(start < stop for (_, stop), (start, _) in pairwise(sorted(first + second)))


def find_gaps(columns: list[Column], row_count: int) -> Iterator[dict[str, str]]:
    """Yield the states that no row accepts, each as a description by column name."""
    last_columns = {row: index for index, column in enumerate(columns) for row in column.cells}
    covered: set[tuple[int, frozenset[int]]] = set()

    def search_column(index: int, rows: frozenset[int]) -> Iterator[dict[str, str]]:
        if not rows:
            yield {}
            return
        final_rows = {row for row in rows if last_columns.get(row, -1) <= index}
        if (index, rows) in covered or any(last_columns.get(row, -1) < index for row in final_rows):
            return
        column = columns[index]
        unconstrained = frozenset(row for row in rows if row not in column.cells)
        if next(search_column(index + 1, unconstrained), None) is None:
            covered.add((index, rows))
            return
        groups = _group_partitions(column, rows - unconstrained, final_rows)
        is_covered = True
        for accepting, intervals in groups.items():
            if accepting is None:
                continue
            for gap in search_column(index + 1, accepting | unconstrained):
                is_covered = False
                labels = (label for start, stop in intervals for label in column.labels[start:stop])
                yield gap if len(groups) == 1 else {column.name: " or ".join(labels), **gap}
        if is_covered:
            covered.add((index, rows))

    return search_column(0, frozenset(range(row_count)))


def _group_partitions(
    column: Column, rows: frozenset[int], final_rows: set[int]
) -> dict[frozenset[int] | None, Intervals]:
    """Group the partitions of `column` by the subset of `rows` that accepts them.

    The key is None where one of `final_rows`, which test no later column, accepts the partition.
    """
    toggled: dict[int, list[int]] = {0: [], len(column.labels): []}
    for row in rows:
        for interval in column.cells[row]:
            for edge in interval:
                toggled.setdefault(edge, []).append(row)
    groups: dict[frozenset[int] | None, Intervals] = defaultdict(list)
    active: set[int] = set()
    active_final: set[int] = set()
    for start, stop in pairwise(sorted(toggled)):
        for row in toggled[start]:
            target = active_final if row in final_rows else active
            target ^= {row}
        groups[None if active_final else frozenset(active)].append((start, stop))
    return groups
