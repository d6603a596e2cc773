import json
from datetime import date
from typing import Annotated, Literal

import pytest
from helpers import Sum, run_single_trial
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field
from stub import get_last_message, make_reply

from agentlab import Clamp, Run, TrialError
from agentlab.models import structured_output
from agentlab.models.output_schema import get_output_schema

VALID_TERMS = {"a": 2, "b": 3}


async def ask_sum(run, question):
    terms = await run.ask(question, Sum)
    return terms.a + terms.b


@pytest.mark.parametrize(
    "text",
    [
        '```json\n{"a": 2, "b": 3}\n```',
        'Sure! {"a": 2, "b": 3} Anything {else}?',
        'Using {a, b}, I get:\n```\n{"a": 2, "b": 3}\n```\nDone.',
        '<think>{"a": 9, "b": 9}?</think>{"a": 2, "b": 3}',
        '{"a": "2", "b": 3.0}',
    ],
)
async def test_wrappers_and_simple_types_are_repaired_without_a_retry(stub, text):
    stub.script(text)
    row = await run_single_trial(ask_sum, stub.model(), 5)
    assert (row.passed, row.calls) == (True, 1)


@pytest.mark.parametrize(
    ("reply", "calls"),
    [
        ("no idea", 3),
        (make_reply('{"a": 2, "b": 3', finish="length"), 3),
        ('{"wrapper": {"a": 2, "b": 3}, ', 3),
        ('{"a": 2, "b": 3} or {"a": 1, "b": 1}', 3),
        ({"a": 2}, 2),
        ({"a": 2, "b": "many"}, 2),
    ],
)
async def test_each_parse_error_has_its_retry_limit_and_every_call_is_billed(stub, reply, calls):
    stub.script(reply)
    row = await run_single_trial(ask_sum, stub.model(), 5)
    assert (row.status, row.calls) == ("invalid_output", calls)
    assert row.input_tokens + row.output_tokens == 100 * calls


async def test_missing_field_is_named_in_the_retry_prompt(stub):
    stub.script({"a": 2}, VALID_TERMS)
    row = await run_single_trial(ask_sum, stub.model(), 5)
    assert row.passed and row.input_tokens + row.output_tokens == 200
    assert get_last_message(stub.requests[1]).startswith("b: Field required")


async def test_coercion_is_traced(stub):
    class Order(BaseModel):
        id: str
        total: float
        tags: list[str]
        size: Literal["small", "large"]

    stub.script({"id": 7, "total": "$1,234.50", "tags": "gift", "size": "Large"})
    run = Run(stub.model())
    assert await run.ask("?", Order) == Order(id="7", total=1234.5, tags=["gift"], size="large")
    assert len(run.trace.calls) == 1 and len(run.trace.calls[0].notes) == 4


async def test_ambiguous_number_is_not_coerced(stub):
    stub.script({"value": "1,23"})
    with pytest.raises(TrialError, match="invalid value"):
        await Run(stub.model()).ask("?", float)


async def test_only_a_field_that_opts_in_is_clamped(stub):
    class Review(BaseModel):
        stars: Annotated[int, Field(ge=1, le=5), Clamp]
        mood: Annotated[float, Clamp] = Field(ge=0, le=1)
        age: int = Field(le=120)

    stub.script({"stars": 9, "mood": -2, "age": 500}, {"stars": 9, "mood": -2, "age": 50})
    run = Run(stub.model())
    assert (await run.ask("?", Review)).model_dump() == {"stars": 5, "mood": 0, "age": 50}
    assert get_last_message(stub.requests[1]).startswith("age:")
    assert run.trace.calls[1].notes[0] == "clamped stars from 9 to 5"


async def test_fields_and_examples_keep_the_declared_order(stub):
    class Verdict(BaseModel):
        why: str = "none"
        title: str
        day: date | None

    stub.script({"why": "x", "title": "y", "day": "2026-01-02"})
    example = ("q", {"day": None, "title": "北京", "why": "so"})
    verdict = await Run(stub.model()).ask("real", Verdict, system="Judge.", examples=[example])
    assert verdict.day == date(2026, 1, 2)
    request = stub.requests[0]
    json_schema = request["response_format"]["json_schema"]
    assert (
        list(json_schema["schema"]["properties"])
        == json_schema["schema"]["required"]
        == ["why", "title", "day"]
    )
    assert json_schema["strict"] and json_schema["schema"]["additionalProperties"] is False
    contents = [message["content"] for message in request["messages"]]
    assert contents == ["Judge.", "q", '{"why": "so", "title": "北京", "day": null}', "real"]


async def test_dict_field_and_nullable_object_are_parsed(stub):
    class Tally(BaseModel):
        counts: dict[str, int]
        terms: Sum | None

    stub.script({"counts": {"x": 1}, "terms": None})
    assert await Run(stub.model()).ask("?", Tally) == Tally(counts={"x": 1}, terms=None)
    assert stub.requests[0]["response_format"]["json_schema"]["strict"] is False


@pytest.mark.parametrize(
    ("output", "reply", "value"),
    [
        (int, "5", 5),
        (int, {"value": 5}, 5),
        (list[Sum], [VALID_TERMS], [Sum(**VALID_TERMS)]),
        (bool, "true", True),
    ],
)
async def test_non_object_output_types_are_parsed(stub, output, reply, value):
    stub.script(reply)
    assert await Run(stub.model()).ask("?", output) == value


async def test_json_mode_puts_the_schema_in_the_prompt(stub):
    stub.script(VALID_TERMS)
    await Run(stub.model(typed_output="json")).ask("?", Sum, examples=[("q", VALID_TERMS)])
    assert stub.requests[0]["response_format"] == {"type": "json_object"}
    assert '"properties"' in stub.requests[0]["messages"][0]["content"]


async def test_a_refusal_has_its_own_status(stub):
    stub.script(make_reply(None, refusal="I will not."))
    assert (await run_single_trial(ask_sum, stub.model())).status == "refused"


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(),
    lambda children: (
        st.lists(children) | st.dictionaries(st.sampled_from(["a", "b", "value"]), children)
    ),
)


@given(
    st.text('{}[]":,ab12 \\`\n') | JSON_VALUES.map(json.dumps), st.sampled_from([Sum, list[Sum]])
)
def test_any_reply_is_parsed_or_raises_output_parse_error(text, output):
    try:
        value = structured_output.parse_output(text, get_output_schema(output), [])
    except structured_output.OutputParseError as error:
        assert error.kind in structured_output.MAX_RETRIES_BY_ERROR
    else:
        assert get_output_schema(output).adapter.validate_python(value) == value


async def test_list_under_another_key_is_unwrapped(stub):
    class Item(BaseModel):
        name: str | None = None

    stub.script({"items": [{"name": "a"}, {"name": "b"}]})
    assert await Run(stub.model()).ask("?", list[Item]) == [Item(name="a"), Item(name="b")]


async def test_truncated_reply_error_names_the_budget_limit(stub):
    stub.script(make_reply("", finish="length"))
    with pytest.raises(TrialError, match="call_output_tokens=4096"):
        await Run(stub.model()).ask("?")


async def test_values_written_into_a_copy_of_the_schema_are_unwrapped(stub):
    stub.script({"properties": {"a": 2, "b": 3}, "required": ["a", "b"], "type": "object"})
    assert await Run(stub.model()).ask("?", Sum) == Sum(a=2, b=3) and len(stub.requests) == 1
