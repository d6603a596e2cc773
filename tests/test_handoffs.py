"""No hand-off, machine or wiring accepts a value of an unrelated class."""

import asyncio
from collections import namedtuple
from dataclasses import make_dataclass
from enum import StrEnum

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, create_model

from agentlab import Model, Run, TrialError
from agentlab.flows import Handoff, machine, member, sequential, wire

MODEL = Model("unused", base_url="http://127.0.0.1:1/v1", api_key="unused")
PROPERTY_SETTINGS = settings(max_examples=50, derandomize=True, deadline=None, database=None)


def make_model(name, **config):
    model = create_model(name, amount=(float, ...), __config__=config)
    return model, model(amount=900)


def make_record(name):
    record = make_dataclass(name, [("amount", float)], frozen=True)
    return record, record(900.0)


def make_enum(name):
    enum = StrEnum(name, ["large"])
    return enum, enum.large


def make_tuple(name):
    named_tuple = namedtuple(name, ["amount"])
    return named_tuple, named_tuple(900.0)


FACTORIES = st.sampled_from(
    [
        make_model,
        lambda name: make_model(name, from_attributes=True),
        make_record,
        make_enum,
        make_tuple,
    ]
)
CONTAINERS = st.lists(
    st.sampled_from(
        [
            lambda hint, value: (list[hint], [value]),
            lambda hint, value: (dict[str, hint], {"key": value}),
            lambda hint, value: (tuple[int, hint], (1, value)),
            lambda hint, value: (list[hint | None], [None, value]),
        ]
    ),
    max_size=3,
)


def nest_value(hint, value, containers):
    for container in containers:
        hint, value = container(hint, value)
    return hint, value


def hand_off(hint, value):
    def receive(message: Handoff[hint]):
        return message.data

    team = sequential(member(lambda _: value, name="send", scope=""), member(receive, scope=""))
    return asyncio.run(team(Run(MODEL), ""))


@PROPERTY_SETTINGS
@given(FACTORIES, FACTORIES, CONTAINERS)
def test_an_unrelated_class_is_rejected(make_expected, make_actual, containers):
    hint, value = nest_value(make_expected("Approved")[0], make_actual("Refused")[1], containers)
    with pytest.raises(TrialError) as raised:
        hand_off(hint, value)
    assert raised.value.status == "bad_handoff"

    def review(text: str) -> hint:
        return value

    for flow in (machine(review, start=str, end=hint), wire(review, start=str, goal=hint)):
        with pytest.raises(TypeError, match=r"returned .*Refused"):
            asyncio.run(flow(Run(MODEL), ""))


@PROPERTY_SETTINGS
@given(FACTORIES, CONTAINERS, st.booleans())
def test_the_same_or_a_redefined_class_is_accepted(make_class, containers, is_redefined):
    expected_class, instance = make_class("Approved")
    hint, expected = nest_value(expected_class, instance, containers)
    if is_redefined:
        instance = make_class("Approved")[1]
    value = nest_value(expected_class, instance, containers)[1]
    assert hand_off(hint, value) == expected

    def review(text: str) -> hint:
        return value

    assert asyncio.run(machine(review, start=str, end=hint)(Run(MODEL), "")) is value


def test_a_redefined_class_keeps_its_member_of_a_union():
    refused, expected = make_model("Refused")
    assert hand_off(make_model("Approved")[0] | refused, make_model("Refused")[1]) == expected


def test_built_in_data_is_parsed_unless_information_would_be_lost():
    class Approved(BaseModel):
        amount: float = Field(alias="Amount")

    assert hand_off(list[Approved], [{"Amount": "9"}]) == [Approved(Amount=9)]
    with pytest.raises(TrialError, match="reason"):
        hand_off(Approved, {"Amount": 9, "reason": "fraud"})
    with pytest.raises(TrialError, match="got bool"):
        hand_off(float, False)
