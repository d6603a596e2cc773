"""Tools built from methods, partials, decorators, generators and mutable defaults."""

import asyncio
import inspect
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, wraps
from typing import Annotated

import pytest
from pydantic import Field

from agentlab import Model, Run, Tools, authorised, rate_limited, tool


async def call_single_tool(tools, **arguments):
    (single_tool,) = tools
    return await tools.call(Run(Model("local"), human=lambda _: True), single_tool.name, arguments)


def refund(order: int, customer: str):
    """Pay back.

    Args:
        order: Its number.

    Not for shipped orders.
    """
    return customer


@pytest.mark.parametrize(
    "wrap",
    [
        lambda bound: Tools(bound).wrapped(rate_limited(5)),
        lambda bound: Tools(tool(tool(bound), timeout=3)),
        lambda bound: Tools(authorised(lambda name, _: name == "refund")(bound)),
    ],
)
async def test_bound_keywords_stay_hidden_under_wrappers(wrap):
    tools = wrap(partial(refund, customer="mine"))
    assert list(tools["refund"].parameters["properties"]) == ["order"]
    assert tools["refund"].description == "Pay back.\n\nNot for shipped orders."
    assert (await call_single_tool(tools, order=1)).data == "mine"
    assert (await call_single_tool(tools, order=1, customer="other")).status == "bad_arguments"


class Account:
    cash = 5

    @tool(confirm=True)
    def add_cash(self, amount: int):
        return self.cash + amount

    @rate_limited(5)
    @tool(confirm=True)
    def add_cash_rate_limited(self, amount: int):
        return self.cash + amount


@pytest.mark.parametrize("name", ["add_cash", "add_cash_rate_limited"])
async def test_a_decorated_method_is_a_tool(name):
    tools = Tools(getattr(Account(), name))
    assert tools[name].confirm and (await call_single_tool(tools, amount=1)).data == 6


def test_a_callable_object_is_described_by_its_call():
    @dataclass
    class Lookup:
        db: dict

        def __call__(self, key: str):
            """Look it up."""

    assert tool(Lookup({})).description == "Look it up."


async def test_decorator_detects_an_async_tool():
    def report_is_async(function):
        @wraps(function)
        async def wrapper():
            return inspect.iscoroutinefunction(function)

        return wrapper

    async def do_nothing():
        pass

    assert (await call_single_tool(Tools(do_nothing).wrapped(report_is_async))).data is True


async def test_mutable_default_is_not_copied_or_exposed():
    notes = ["private"]

    def add_note(text: str, notes=notes):
        notes.append(text)

    await call_single_tool(Tools(add_note), text="new")
    assert notes == ["private", "new"] and "private" not in str(tool(add_note).parameters)


def generate_letters():
    yield from "ab"


async def generate_letters_async():
    for letter in "ab":
        yield letter


def list_letters() -> Iterable[str]:
    return ["a", "b"]


@pytest.mark.parametrize("function", [generate_letters, generate_letters_async, list_letters])
async def test_iterator_result_is_sent_as_a_list(function):
    assert (
        await call_single_tool(Tools(function))
    ).text() == '{"success": true, "data": ["a", "b"]}'


async def test_tool_that_ignores_cancellation_times_out():
    released = asyncio.Event()

    async def ignore_cancellation():
        while not released.is_set():
            with suppress(asyncio.CancelledError):
                await released.wait()

    assert (
        await call_single_tool(Tools(tool(ignore_cancellation, timeout=0.05)))
    ).status == "tool_timeout"
    released.set()


def test_dynamic_schema_is_not_cached():
    names = ["orders"]

    def query(table: Annotated[str, Field(json_schema_extra=lambda s: s.update(enum=names[:]))]):
        pass

    assert tool(query).parameters["properties"]["table"]["enum"] == ["orders"]
    names[0] = "users"
    assert tool(query).parameters["properties"]["table"]["enum"] == ["users"]
