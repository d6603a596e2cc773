"""The boundaries of decision tables, and the growth of their analysis."""

import itertools
import sys
from dataclasses import make_dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentlab.flows import between, decision_table

PROPERTY_SETTINGS = settings(max_examples=80, derandomize=True, deadline=None, database=None)
NUMBER_TYPES = st.sampled_from([float, Decimal, Fraction])
pytestmark = pytest.mark.filterwarnings("ignore:The decision table")


def find_matches(table, state):
    return [index for index, rule in enumerate(table) if not rule.when or rule.when(state)]


@PROPERTY_SETTINGS
@given(st.integers(-99999, 99999), NUMBER_TYPES, NUMBER_TYPES, NUMBER_TYPES, st.booleans())
def test_a_boundary_is_the_same_in_every_numeric_type(cents, first, second, field, is_typed):
    text = str(Decimal(cents) / 100)
    state = make_dataclass("Claim", [("amount", field)])
    range_rows = [between(high=first(text)), between(second(text))]
    text_rows = [f"<{text}", first(text), f">{text}"]
    for cells, expected in ((range_rows, [[0], [1], [1]]), (text_rows, [[0], [1], [2]])):
        rows = [{"amount": cell, "then": 0} for cell in cells]
        table = decision_table(rows, state=state if is_typed else None)
        assert table.gaps == table.overlaps == []
        amounts = [field(str(Decimal(cents + offset) / 100)) for offset in (-1, 0, 1)]
        assert [find_matches(table, state(amount)) for amount in amounts] == expected


@PROPERTY_SETTINGS
@given(st.dates(date(2000, 1, 1), date(2100, 1, 1)))
def test_a_date_boundary_is_its_midnight(day):
    table = decision_table([{"at": between(high=day), "then": 0}, {"at": between(day), "then": 1}])
    assert table.gaps == table.overlaps == []
    midnight = datetime(day.year, day.month, day.day)
    values = [
        day - timedelta(1),
        midnight - timedelta(seconds=1),
        day,
        midnight.replace(tzinfo=UTC),
    ]
    assert [find_matches(table, {"at": value}) for value in values] == [[0], [0], [1], [1]]


def test_consecutive_dates_leave_no_gap():
    cells = [between(high=date(2026, 1, 1)), date(2026, 1, 1), between(date(2026, 1, 2))]
    rows = [{"day": cell, "then": 0} for cell in cells]
    assert decision_table(rows, state=make_dataclass("Order", [("day", date)])).gaps == []


def test_numpy_and_missing_values_are_compared_by_their_decimal_value():
    table = decision_table([{"n": between(0.7, float("inf")), "then": 0}])
    values = [np.float32(0.7), np.float64(0.7), np.int64(1), float("nan"), Decimal("NaN"), None]
    assert [bool(find_matches(table, {"n": n})) for n in values] == [True] * 3 + [False] * 3


CELLS = st.one_of(
    st.none(),
    st.lists(st.integers(0, 4), min_size=1, max_size=3),
    st.builds(lambda low, width: between(low, low + width), st.integers(0, 4), st.integers(0, 3)),
    st.builds(between, st.integers(0, 4)),
    st.builds(between, st.none(), st.integers(0, 4)),
)


@PROPERTY_SETTINGS
@given(st.lists(st.fixed_dictionaries({"x": CELLS, "y": CELLS}), min_size=1, max_size=14))
def test_gaps_and_overlaps_agree_with_enumeration(rows):
    point = make_dataclass("Point", [("x", int), ("y", int)])
    table = decision_table([row | {"then": 0, "priority": 0} for row in rows], state=point)
    matches = [find_matches(table, point(x, y)) for x in range(-1, 8) for y in range(-1, 8)]
    assert bool(table.gaps) == ([] in matches)
    pairs = {(a + 1, b + 1) for found in matches for a, b in itertools.combinations(found, 2)}
    assert table.overlaps == sorted(pairs)


@pytest.mark.parametrize(
    "make_row",
    [
        lambda n: {"sku": f"sku-{n}"},
        lambda n: {"amount": between(n), "priority": n},
        lambda n: {"region": n % 7, "amount": between(n // 7, n // 7 + 1)},
    ],
)
def test_table_construction_is_linear_in_row_count(make_row):
    def count_calls(row_count):
        rows = [make_row(index) | {"then": index} for index in range(row_count)]
        counter = itertools.count()
        previous = sys.getprofile()
        sys.setprofile(lambda *_: next(counter))
        try:
            decision_table(rows)
        finally:
            sys.setprofile(previous)
        return next(counter)

    assert count_calls(1000) < 15 * count_calls(100)
