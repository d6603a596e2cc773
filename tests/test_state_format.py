"""A saved state of format 1, which every later version must load."""

from datetime import date
from typing import ClassVar

from helpers import ROOT
from pydantic import BaseModel

from agentlab.flows import load_state


class Line(BaseModel):
    item: str
    price: float


class Basket(BaseModel):
    state_version: ClassVar[int] = 2
    owner: str
    due: date
    lines: list[Line]
    note: str | None


BASKET = Basket(
    owner="北京 Ann", due=date(2027, 1, 4), lines=[Line(item="tea", price=2.5)], note=None
)


def test_format_1_loads_all_fields():
    assert load_state(ROOT / "tests/formats/state-1.json", Basket) == BASKET
