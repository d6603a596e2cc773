"""Conversion of a decision table to rules, with a report of its gaps and overlaps."""

import copy
import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from typing import Any

from agentlab.flows.coverage import find_gaps, find_overlaps
from agentlab.flows.engine import Rule
from agentlab.flows.table_conditions import (
    Between,
    Cell,
    ColumnType,
    describe_cell,
    is_empty,
    partition_column,
)
from agentlab.garbage_collection import pause_garbage_collector
from agentlab.tools.wrappers import get_function_name

_MAX_REPORTED = 20
Row = dict[str, Cell]


def between(low: Any = None, high: Any = None) -> Between:
    """Return the range from `low`, inclusive, to `high`, exclusive. None is unbounded."""
    return Between(low, high, True, False)


@dataclass(repr=False)
class Table:
    """A compiled decision table. Use it as `rules(*table)`.

    Args:
        rules: One rule per row.
        gaps: The first 20 states that no row matches. An omitted column can have any value.
        overlaps: The pairs of row numbers, from 1, that match the same state.
    """

    rules: list[Rule]
    gaps: list[dict[str, str]]
    overlaps: list[tuple[int, int]]

    def __iter__(self) -> Iterator[Rule]:
        return iter(self.rules)

    def __repr__(self) -> str:
        gaps = [" and ".join(f"{k} is {v}" for k, v in gap.items()) for gap in self.gaps]
        findings = [f"No row for: {gap}." for gap in gaps]
        findings += [
            f"Rows {a} and {b} overlap; row {a} wins." for a, b in self.overlaps[:_MAX_REPORTED]
        ]
        return "\n".join([f"{len(self.rules)} rows.", *(findings or ["No gaps and no overlaps."])])


@pause_garbage_collector()
def decision_table(rows: Any, *, state: type | None = None, final: bool = True) -> Table:
    """Compile dicts or a DataFrame to rules. Columns are state fields; `then` is the action.

    Args:
        rows: A cell is a value, a list of values, `between(low, high)`, or empty to match any
            value. `then` is a step or the flow's output. A `priority` resolves an overlap.
        state: The state's class, whose type hints define the domain of each column.
        final: Whether a step's result ends the flow. If false, it is the next state.
    """
    records = [dict(row) for row in (rows.to_dict("records") if hasattr(rows, "iloc") else rows)]
    if not records:
        raise ValueError("The table has no rows.")
    get_column_type = cache(lambda name: ColumnType(name, state))
    cells_by_column: dict[str, dict[int, Cell]] = {}
    row_rules = []
    for number, record in enumerate(records, 1):
        if "then" not in record or (then := record.pop("then")) != then:
            raise ValueError(f"Row {number} has no `then`.")
        priority = record.pop("priority", None)
        row: Row = {}
        for name, value in record.items():
            if (cell := get_column_type(name).parse_cell(value, number)) is not None:
                row[name] = cell
                cells_by_column.setdefault(name, {})[number - 1] = cell
        if is_empty(priority):
            priority = 0 if row else -math.inf
        row_rules.append(_create_rule(number, row, then, priority, final))
    columns = [
        partition_column(get_column_type(name), cells) for name, cells in cells_by_column.items()
    ]
    gaps = list(islice(find_gaps(columns, len(row_rules)), _MAX_REPORTED))
    table = Table(row_rules, gaps, find_overlaps(columns, [rule.priority for rule in row_rules]))
    if table.gaps or table.overlaps:
        warnings.warn(f"The decision table has {table!r}", stacklevel=3)
    return table


def _create_rule(number: int, row: Row, then: Any, priority: float, final: bool) -> Rule:
    def matches_row(state: Any) -> bool:
        get_field = state.__getitem__ if isinstance(state, Mapping) else partial(getattr, state)
        return all(get_field(key) in cell for key, cell in row.items())

    matches_row.__name__ = " and ".join(
        f"{key} is {describe_cell(cell)}" for key, cell in row.items()
    )
    name = f"row {number}"
    if callable(then) and get_function_name(then) != "<lambda>":
        name = get_function_name(then)
    action = then if callable(then) else lambda _: copy.deepcopy(then)
    is_final = final or not callable(then)
    return Rule(matches_row if row else None, action, priority, name=name, final=is_final)
