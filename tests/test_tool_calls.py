"""Irregular tool calls, misuse of the loops, and what the trace holds about both."""

import json

import pytest
from helpers import Sum, add, make_agent, run_single_trial
from stub import get_last_message, make_error, make_reply, make_tool_call, make_tool_reply

from agentlab import Guards, Model, Run, Tools, one_step, plan_execute, react, tool
from agentlab.errors import UsageError

LOCAL = Model("local")


async def test_duplicate_call_ids_become_unique(stub):
    calls = [make_tool_call("add", {"a": number, "b": 0}, id="same") for number in range(3)]
    stub.script(make_reply(None, tool_calls=calls), "ok")
    run = Run(stub.model())
    await react(run, "Add.", Tools(add))
    request, *results = run.trace.calls[-1].messages[-4:]
    call_ids = [item["id"] for item in request["tool_calls"]]
    assert call_ids == [result["tool_call_id"] for result in results]
    assert len(set(call_ids)) == 3


async def test_json_text_is_decoded_only_where_text_is_invalid():
    def echo(terms: list[Sum] | None, label: str):
        return [terms, label]

    arguments = {"terms": json.dumps(['{"a": 1, "b": 2}']), "label": "[1]"}
    result = await Tools(echo).call(Run(LOCAL), "echo", arguments)
    assert result.data == [[Sum(a=1, b=2)], "[1]"]
    result = await Tools(echo).call(Run(LOCAL), "echo", arguments | {"terms": "[1]"})
    assert result.status == "bad_arguments"


def test_keyword_sections_describe_parameters():
    def search(query: str, *, limit: int = 5):
        """Search.

        Args:
            query: The terms.

        Keyword Arguments:
            limit (int): The most results.
        """

    properties = tool(search).parameters["properties"].values()
    assert [item["description"] for item in properties] == ["The terms.", "The most results."]


async def test_iterator_inside_a_result_is_shown_as_a_list():
    def get_rows():
        return {"rows": iter([1, 2])}

    result = await Tools(get_rows).call(Run(LOCAL), "get_rows")
    assert json.loads(result.text())["data"] == {"rows": [1, 2]}


@pytest.mark.parametrize(("max_chars", "is_default"), [(100, False), (8000, True), (20000, False)])
async def test_span_holds_the_shown_text_unless_it_is_the_default(max_chars, is_default):
    run = Run(LOCAL)
    tools = Tools(tool(lambda: "x" * 9000, name="read", max_chars=max_chars))
    result = await tools.call(run, "read")
    assert run.trace.tool_calls[0].shown == (None if is_default else result.text())


async def test_endpoint_failure_inside_a_tool_keeps_its_status(stub):
    async def research(run: Run):
        return await run.ask("Look it up.")

    stub.script(make_tool_reply("research", {}), make_error(503), "ok")
    row = await run_single_trial(make_agent(research), stub.model(retries=0))
    assert (row.status, len(stub.requests)) == ("endpoint_error", 2)


async def test_guard_message_is_not_a_span_name(stub):
    def reject_digits(answer):
        return f"Remove {answer}." if answer.isdigit() else None

    stub.script("4111", "ok")
    run = Run(stub.model())
    await react(run, "Card?", Tools(add), guards=Guards(checks=[reject_digits]))
    (step,) = [span for span in run.trace.spans if span.kind == "step"]
    assert (step.name, step.notes) == ("reject_digits objected", ["Remove 4111."])
    assert "Remove 4111." in get_last_message(stub.requests[-1])


@pytest.mark.parametrize("loop", [react, plan_execute, one_step])
async def test_loop_without_the_run_ends_the_comparison(loop):
    async def variant(run, question):
        return await loop(question, Tools(add))

    with pytest.raises(UsageError, match=rf"await {loop.__name__}\(run, task"):
        await run_single_trial(variant, LOCAL)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda run: react(run, "question"),
        lambda run: react(run, "question", [add]),
        lambda run: react(run, "question", Tools(add), guards=[len]),
        lambda run: Tools(add).call("add", {}),
        lambda run: Tools(add).call(run, add),
    ],
)
async def test_wrong_arguments_raise_a_usage_error(misuse):
    with pytest.raises(UsageError):
        await misuse(Run(LOCAL))
