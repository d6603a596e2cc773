import sqlite3
from dataclasses import dataclass

import pandas as pd
import pytest
from pydantic import BaseModel

from agentlab.plain import to_data

LETTERS = list("abcdefghij")


class Tagged(BaseModel):
    tags: set[str]


@dataclass
class Box:
    inside: Tagged


def fetch_sqlite_row():
    db = sqlite3.connect(":memory:")
    db.row_factory = sqlite3.Row
    return db.execute("SELECT 1 AS id").fetchone()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"x": [set(LETTERS)]}, {"x": [LETTERS]}),
        (Box(Tagged(tags=LETTERS)), {"inside": {"tags": LETTERS}}),
        (pd.DataFrame({"n": range(100)}), [{"n": n} for n in range(100)]),
        (
            pd.DataFrame({"n": [None, 1.5]}, index=["a", "b"]),
            [{"index": "a", "n": None}, {"index": "b", "n": 1.5}],
        ),
        (pd.Series(["a", "a", "b"]).value_counts(), {"a": 2, "b": 1}),
        ([fetch_sqlite_row()], [{"id": 1}]),
        ({frozenset([1]): 2}, "{frozenset({1}): 2}"),
    ],
)
def test_to_data_is_complete_and_deterministic(value, expected):
    assert to_data(value) == expected
