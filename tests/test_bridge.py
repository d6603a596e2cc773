"""The run's OpenAI client, used by real third-party agent frameworks."""

import asyncio
import json
from uuid import uuid4

import agents
import instructor
import openai
import pydantic_ai
import pytest
from helpers import Sum, add, make_cases, run_single_trial
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider
from stub import make_error, make_reply, make_responses_reply, make_tool_call, make_tool_reply

from agentlab import Budget, ReplayMiss, Run, compare

agents.set_tracing_disabled(True)
TERMS = {"a": 2, "b": 3}
REASONING_ITEM = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "opaque"}
CALL = {"type": "function_call", "call_id": "c1", "name": "add", "arguments": json.dumps(TERMS)}


def make_user_messages(text):
    return [{"role": "user", "content": text}]


async def run_sdk(run, question):
    labels = {"user": uuid4().hex, "metadata": {"trace": uuid4().hex}}
    reply = await run.client().chat.completions.create(
        model="x", messages=make_user_messages(question), **labels
    )
    return reply.choices[0].message.content


def run_sdk_sync(run, question):
    return run.client(sync=True).responses.create(model="x", input=question).output_text


async def run_sdk_streamed(run, question):
    async with run.client().chat.completions.stream(
        model="x", messages=make_user_messages(question)
    ) as chunks:
        return (await chunks.get_final_completion()).choices[0].message.content


def run_sdk_sync_streamed(run, question):
    with run.client(sync=True).responses.stream(model="x", input=question) as events:
        return "".join(e.delta for e in events if e.type == "response.output_text.delta")


def create_pydantic_agent(run, model_class=OpenAIChatModel):
    model = model_class(run.model.name, provider=OpenAIProvider(openai_client=run.client()))
    return pydantic_ai.Agent(model, tools=[add])


async def run_pydantic(run, question):
    return (await create_pydantic_agent(run).run(question)).output


def run_pydantic_sync(run, question):
    return create_pydantic_agent(run, OpenAIResponsesModel).run_sync(question).output


async def run_pydantic_streamed(run, question):
    async with create_pydantic_agent(run).run_stream(question) as result:
        return await result.get_output()


async def run_pydantic_responses_streamed(run, question):
    async with create_pydantic_agent(run, OpenAIResponsesModel).run_stream(question) as result:
        return await result.get_output()


def create_graph(run, **options):
    return create_agent(ChatOpenAI(**run.for_langchain(), **options), [add])


async def run_langgraph(run, question):
    return (await create_graph(run).ainvoke({"messages": question}))["messages"][-1].text


def run_langgraph_sync(run, question):
    return (
        create_graph(run, use_responses_api=True)
        .invoke({"messages": question})["messages"][-1]
        .text
    )


async def run_langgraph_streamed(run, question):
    chunks = create_graph(run).astream({"messages": question}, stream_mode="messages")
    return "".join([chunk.text async for chunk, _ in chunks if chunk.type == "AIMessageChunk"])


def create_openai_agent(run, model_class=agents.OpenAIResponsesModel):
    model = model_class(run.model.name, run.client())
    return agents.Agent("adder", "Add.", model=model, tools=[agents.function_tool(add)])


async def run_agents_sdk(run, question):
    return (await agents.Runner.run(create_openai_agent(run), question)).final_output


def run_agents_sdk_sync(run, question):
    agent = create_openai_agent(run, agents.OpenAIChatCompletionsModel)
    return agents.Runner.run_sync(agent, question).final_output


async def run_agents_sdk_streamed(run, question):
    result = agents.Runner.run_streamed(create_openai_agent(run), question)
    async for _ in result.stream_events():
        pass
    return result.final_output


async def run_instructor(run, question):
    client = instructor.from_openai(run.client())
    terms = await client.create(
        model="x", messages=make_user_messages(question), response_model=Sum
    )
    return terms.a + terms.b


def run_instructor_sync_streamed(run, question):
    client = instructor.from_openai(run.client(sync=True))
    *_, terms = client.create_partial(
        model="x", messages=make_user_messages(question), response_model=Sum
    )
    return terms.a + terms.b


TEXT_VARIANTS = [run_sdk, run_sdk_sync, run_sdk_streamed, run_sdk_sync_streamed]
TYPED_VARIANTS = [run_instructor, run_instructor_sync_streamed]
LOOP_VARIANTS = [
    *(run_pydantic, run_pydantic_sync, run_pydantic_streamed, run_pydantic_responses_streamed),
    *(run_langgraph, run_langgraph_sync, run_langgraph_streamed),
    *(run_agents_sdk, run_agents_sdk_sync, run_agents_sdk_streamed),
]


def respond_with_add_call(request):
    if not request.get("tools") or request["messages"][-1]["role"] == "tool":
        return make_reply("5")
    return make_tool_reply(request["tools"][0]["function"]["name"], TERMS)


@pytest.mark.parametrize("variant", TEXT_VARIANTS + TYPED_VARIANTS + LOOP_VARIANTS)
async def test_an_agent_is_metered_traced_and_replayed(stub, variant):
    stub.script(respond_with_add_call)
    live = await compare([variant], make_cases(3, 5), model=stub.model())
    calls = 2 if variant in LOOP_VARIANTS else 1
    assert live.trials.passed.all(), live.trials.error[0]
    assert live.trials[["calls", "input_tokens"]].values.tolist() == [[calls, 90 * calls]] * 3
    assert "question 0" in str(live.runs[0].trace.calls[0].messages)
    assert {request["model"] for request in stub.requests} == {"scripted"}
    replayed = await compare([variant], make_cases(3, 5), model=stub.model(), mode="replay")
    assert replayed.trials.equals(live.trials) and len(stub.requests) == 3 * calls


@pytest.mark.parametrize("variant", LOOP_VARIANTS)
async def test_a_loop_is_stopped_by_its_budget(stub, variant):
    stub.script(
        lambda request: make_reply(None, tool_calls=[make_tool_call("add", TERMS, id=uuid4().hex)])
    )
    row = await run_single_trial(variant, stub.model(), budget=Budget(calls=3))
    assert (row.status, len(stub.requests)) == ("call_limit", 3)


@pytest.mark.parametrize("variant", TEXT_VARIANTS + TYPED_VARIANTS + LOOP_VARIANTS)
async def test_rejection_keeps_its_status_and_a_replay_miss_propagates(stub, variant):
    with pytest.raises(ReplayMiss):
        await run_single_trial(variant, stub.model(), mode="replay")
    stub.script(make_error(400))
    row = await run_single_trial(variant, stub.model())
    assert (row.status, row.error) == ("bad_request", "HTTP 400: no")


@pytest.mark.parametrize(
    "variant", [run_pydantic, run_langgraph, run_agents_sdk, run_langgraph_sync]
)
async def test_reasoning_items_are_resent_to_a_responses_server(stub, variant):
    stub.script(make_responses_reply(REASONING_ITEM, CALL), make_responses_reply("5"))
    assert (await run_single_trial(variant, stub.model(api="responses"), 5)).passed
    assert stub.requests[1]["input"][-3:-1] == [REASONING_ITEM, CALL]


async def test_vendor_fields_are_preserved_across_api_conversion(stub):
    stub.script(
        make_reply(
            None, reasoning_content="hm", tool_calls=[make_tool_call("add", TERMS, extra=1)]
        ),
        "5",
    )
    assert (await run_single_trial(run_agents_sdk, stub.model(), 5)).passed
    assistant_message = stub.requests[1]["messages"][-2]
    assert (
        assistant_message["reasoning_content"],
        assistant_message["tool_calls"][0]["extra"],
    ) == ("hm", 1)


async def test_random_ids_do_not_change_the_recording_key(stub):
    async def send_example(run, question):
        call_id = uuid4().hex
        example = {
            "role": "assistant",
            "id": uuid4().hex,
            "tool_calls": [make_tool_call("add", TERMS, call_id)],
        }
        messages = [
            example,
            {"role": "tool", "tool_call_id": call_id, "content": "5"},
            *make_user_messages(question),
        ]
        await run.client().chat.completions.create(model="x", messages=messages, user=call_id)
        return "ok"

    for mode in ("record", "replay"):
        assert (await run_single_trial(send_example, stub.model(), mode=mode)).passed
    ((example, result, _),) = [request["messages"] for request in stub.requests]
    assert example["tool_calls"][0]["id"] == result["tool_call_id"] and stub.requests[0]["user"]


async def test_a_previous_response_is_continued_without_its_instructions(stub):
    async def continue_response(run, question):
        responses = run.client().responses
        first = await responses.create(model="x", input=question, instructions="Old.")
        await responses.create(model="x", input="And?", previous_response_id=first.id)

    await run_single_trial(continue_response, stub.model())
    assert [m["content"] for m in stub.requests[1]["messages"]] == ["question 0", "ok", "And?"]


async def test_agent_can_catch_openai_sdk_errors(stub):
    async def catch_bad_request(run, question):
        try:
            return await run_sdk(run, question)
        except openai.BadRequestError:
            return "ok"

    stub.script(make_error(400))
    assert (await run_single_trial(catch_bad_request, stub.model())).passed


async def test_usage_errors_name_their_cause(stub):
    async def call_sync_client(run, question):
        return run_sdk_sync(run, question)

    async def request_embedding(run, question):
        return await run.client().embeddings.create(model="x", input=question)

    assert "plain `def`" in (await run_single_trial(call_sync_client, stub.model())).error
    assert "not /v1/embeddings" in (await run_single_trial(request_embedding, stub.model())).error
    assert not stub.requests


async def test_standalone_run_provides_clients(stub):
    run = Run(stub.model())
    assert [await run_sdk(run, "?"), run_sdk_sync(run, "?"), await run_sdk(run, "?")] == ["ok"] * 3
    assert len(run.trace.calls) == 3


async def test_thread_sends_no_requests_after_its_trial_ends(stub):
    def retry_forever(run, question):
        while True:
            try:
                run_sdk_sync(run, question)
            except Exception:
                continue

    stub.script(make_reply("ok", delay=0.2))
    assert (
        await run_single_trial(retry_forever, stub.model(), budget=Budget(seconds=0.5))
    ).status == "timeout"
    await asyncio.sleep(0.3)
    request_count = len(stub.requests)
    await asyncio.sleep(0.5)
    assert len(stub.requests) == request_count


async def test_replies_of_different_trials_have_different_ids_that_replay(stub):
    async def get_response_id(run, question):
        return (await run.client().responses.create(model="x", input=question)).id

    live, replayed = [
        await compare([get_response_id], make_cases(2), model=stub.model()) for _ in range(2)
    ]
    assert live.trials.output.nunique() == 2 and live.trials.output.equals(replayed.trials.output)


async def test_rate_limit_wait_does_not_time_out_an_agent_in_a_thread(stub):
    async def run_in_thread(run, question):
        return await asyncio.to_thread(run_sdk_sync, run, question)

    model = stub.model(requests_per_minute=120)
    results = await compare([run_in_thread], make_cases(5), model=model, budget=Budget(seconds=1.5))
    assert results.trials.passed.all()
