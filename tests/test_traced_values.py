"""Tracing changes no value, and digests and equality use all of a value's state."""

import copy
import io
import itertools
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import partial
from types import MappingProxyType
from typing import Any

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, SecretStr, computed_field

from agentlab import Run
from agentlab.callables import takes_run
from agentlab.plain import are_equal, compute_digest, digest_value, to_data, to_json

PROPERTY_SETTINGS = settings(max_examples=60, derandomize=True, deadline=None, database=None)


class Plain:
    def __init__(self, content):
        self.content = content


class PartialRepr(Plain):
    def __repr__(self):
        return "PartialRepr(12)"


class FullRepr(Plain):
    def __repr__(self):
        return f"FullRepr({self.content!r})"


class Slotted:
    __slots__ = ("content",)

    def __init__(self, content):
        self.content = content


@dataclass
class Record:
    content: Any


class Wrapper(BaseModel):
    content: Any


class Excluded(BaseModel):
    content: Any = Field(exclude=True)


class Stream(BaseModel):
    numbers: Iterable[int]

    @computed_field
    def total(self) -> int:
        return sum(self.numbers)


WRAPPERS = [
    lambda item: [item],
    lambda item: (0, item),
    lambda item: {"key": item},
    lambda item: deque([item]),
    lambda item: Wrapper(content=item),
    lambda item: Excluded(content=item),
    lambda item: pd.Series([item, "text"], dtype=object),
    Plain,
    PartialRepr,
    Slotted,
    Record,
]
NESTINGS = st.lists(st.sampled_from(WRAPPERS), max_size=4)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("aé北\n", max_size=5),
    lambda items: st.lists(items, max_size=3) | st.dictionaries(st.text("ab", max_size=3), items),
    max_leaves=8,
)


def wrap_value(value, wrappers):
    for wrapper in wrappers:
        value = wrapper(value)
    return value


@PROPERTY_SETTINGS
@given(NESTINGS)
def test_no_iterator_is_consumed_at_any_depth(wrappers):
    for iterator in (iter("ab"), (letter for letter in "ab"), io.StringIO("a\nb")):
        value = MappingProxyType({"value": wrap_value(iterator, wrappers)})
        to_json(to_data(value))
        digest_value(value)
        are_equal(value, {"value": wrap_value(iter("ab"), wrappers)})
        assert [item.strip() for item in iterator] == ["a", "b"]


def test_an_endless_iterator_is_not_read():
    stream = Stream(numbers=itertools.count())
    assert list(to_data(stream)) == ["numbers"]
    assert next(stream.numbers) == 0


def test_consume_reads_a_finite_iterator_and_rejects_an_endless_one():
    assert to_data({"numbers": map(int, "12")}, consume=True) == {"numbers": [1, 2]}
    with pytest.raises(ValueError, match="at most 1,000,000 items"):
        to_data(itertools.repeat(0), consume=True)


DIFFERENT_PAIRS = [
    (1, 2),
    (SecretStr("a"), SecretStr("b")),
    (b"\xff", b"\xfe"),
    (b"a", "a"),
    (np.zeros((0, 2)), np.zeros((0, 3))),
    (np.arange(2000), np.where(np.arange(2000) == 999, 0, np.arange(2000))),
    (pd.DataFrame({"a": [1]}, index=[1]), pd.DataFrame({"a": [1]}, index=[2])),
    ({1: "a", "1": "c"}, {1: "b", "1": "c"}),
    ({Plain(1)}, {Plain(2)}),
]


@PROPERTY_SETTINGS
@given(st.sampled_from(DIFFERENT_PAIRS), NESTINGS)
def test_a_difference_at_any_depth_changes_the_digest_and_equality(pair, wrappers):
    first, second = (wrap_value(item, wrappers) for item in pair)
    duplicate = copy.deepcopy(first)
    assert digest_value(first) == digest_value(duplicate) != digest_value(second)
    assert are_equal(first, duplicate)
    assert not are_equal(first, second)


@PROPERTY_SETTINGS
@given(JSON_VALUES)
def test_json_data_is_unchanged_and_keeps_its_released_digest(value):
    assert to_json(to_data(value)) == to_json(value)
    assert digest_value(value) == compute_digest(value)
    assert are_equal(value, copy.deepcopy(value))


@pytest.mark.parametrize(
    "value",
    [
        Wrapper(content=[date(2026, 1, 2), Decimal("1.50"), {"b", "a"}]),
        Record((1, 2)),
        FullRepr("a"),
        np.arange(3),
        pd.DataFrame({"a": [1.5, None], "b": ["x", "y"]}),
    ],
)
def test_a_lossless_value_keeps_its_released_digest(value):
    assert digest_value(value) == compute_digest(to_data(value))


def test_circular_deep_and_opaque_values_have_digests():
    circular = Plain(None)
    circular.content = [circular]
    deep = [wrap_value(number, [Plain] * 2000) for number in (1, 2)]
    values = [circular, *deep, threading.Lock(), 10**5000]
    assert len(set(map(digest_value, values))) == len(values)
    assert are_equal(circular, copy.deepcopy(circular))
    assert not are_equal(*deep)


def test_equality_respects_classes_and_numeric_values():
    assert are_equal({"a": (1, Decimal("2.0")), "b": np.nan}, {"b": float("nan"), "a": [1.0, 2]})
    assert not are_equal(Record(1), Wrapper(content=1))
    assert not are_equal(date(2026, 1, 2), "2026-01-02")


def test_a_digest_is_the_same_in_another_process():
    expression = "[{'a', 'b', b'c'}, types.SimpleNamespace(x=frozenset('xyz')), object()]"
    code = f"import types, agentlab.plain as plain; print(plain.digest_value({expression}))"
    digests = {
        subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(digests) == 1


def test_the_run_parameter_is_identified_by_its_annotation_and_then_its_name():
    def annotated(r: Run, x): ...
    def quoted(r: "Run | None", x): ...
    def numbered(run: int): ...

    assert all(map(takes_run, [annotated, quoted, partial(quoted, x=1), lambda run, x: x]))
    assert not any(map(takes_run, [numbered, int, lambda x, run: x]))
