import gzip
import json
from pathlib import Path

import log_samples as samples
import pyarrow
import pyarrow.parquet
import pytest
from google.protobuf.json_format import MessageToDict
from helpers import add, asks, make_agent, make_cases
from log_samples import MESSAGES, ROW_FACTORIES, make_batch, make_span, write_rows
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pandas.testing import assert_frame_equal
from stub import make_error, make_tool_reply

from agentlab import Price, compare, load_logs
from agentlab.analysis.logs.archives import zipfile


def assert_sample_messages(logs):
    (trial,) = logs.runs
    assert [span.kind for span in trial.trace.spans if not span.ends_turn] == [
        "model",
        "tool",
        "model",
        "model",
    ]
    assert [turn.reply for turn in trial.trace.split_turns()] == ["It has shipped.", "Goodbye."]
    last = trial.trace.calls[-1]
    assert [(m["role"], m["content"]) for m in last.messages] == [
        (m["role"], m["content"]) for m in MESSAGES[:-1]
    ]
    (tool,) = trial.trace.tool_calls
    assert (tool.name, tool.input, tool.output) == ("get_order", samples.ARGUMENTS, samples.RESULT)
    assert (tool.status, tool.decided_by) == ("ok", "model")
    assert trial.output == "Goodbye."
    assert logs.trials["turn_count"].tolist() == [2]
    assert (logs.cases[0].input, logs.cases[0].user_turns) == (samples.QUESTION, ["Thanks"])


def assert_sample_calls(logs):
    assert_sample_messages(logs)
    row = logs.trials.iloc[0]
    assert (row.input_tokens, row.cached_tokens, row.output_tokens) == (600, 160, 30)
    assert row.cost == pytest.approx((440 * 2.5 + 160 * 1.25 + 30 * 10) / 1e6)
    assert row.latency in (3, 4)  # the tool's second, if it was logged, and not the user's minute
    assert logs.model == "gpt-4o"
    assert all(call.input["tools"] == samples.TOOLS for call in logs.runs[0].trace.calls)


@pytest.mark.parametrize("name", ROW_FACTORIES)
def test_every_format_gives_the_same_trial(name):
    rows = ROW_FACTORIES[name]()
    assert_sample_calls(load_logs(write_rows(rows)))
    assert_sample_calls(load_logs(write_rows(rows[::-1])))
    Path("log.txt").write_text(json.dumps(rows if len(rows) > 1 else rows[0], indent=2))
    assert_sample_calls(load_logs("log.txt"))


def make_legacy_messages():
    call = MESSAGES[2]["tool_calls"][0]["function"]
    return [
        *MESSAGES[:2],
        {"role": "assistant", "content": None, "function_call": call},
        {"role": "function", "name": "get_order", "content": samples.RESULT_TEXT},
        *MESSAGES[4:],
    ]


@pytest.mark.parametrize(
    "rows",
    [
        [{"messages": MESSAGES}],
        [{"messages": json.dumps(MESSAGES)}],
        [{"data": [{"messages": MESSAGES}]}],
        [{"messages": MESSAGES, "response": "Goodbye."}],
        [MESSAGES],
        [[MESSAGES]],
        MESSAGES,
        [{"messages": make_legacy_messages()}],
        [{"system": samples.SYSTEM, "messages": samples.ANTHROPIC_MESSAGES}],
        [{"input": [*MESSAGES[:2], samples.CALL_ITEM, samples.OUTPUT_ITEM, *MESSAGES[4:]]}],
        [{"messages": list(map(samples.serialize_langchain, MESSAGES))}],
        [{"conversation_id": "a", "messages": MESSAGES[:end]} for end in (3, 5, 7)],
    ],
)
def test_every_layout_of_a_conversation_gives_the_same_trial(rows):
    assert_sample_messages(load_logs(write_rows(rows)))


def test_an_anthropic_tool_error_and_the_text_beside_it():
    result = {"type": "tool_result", "tool_use_id": "call_1", "content": "no", "is_error": True}
    mixed = {"role": "user", "content": [result, {"type": "text", "text": "Hurry"}]}
    messages = [*samples.ANTHROPIC_MESSAGES[:2], mixed, samples.ANTHROPIC_MESSAGES[3]]
    logs = load_logs(write_rows([{"messages": messages}]))
    (tool,) = logs.runs[0].trace.tool_calls
    assert (tool.status, tool.error) == ("tool_error", "no")
    assert logs.cases[0].user_turns == ["Hurry"]


def test_responses_do_not_inherit_instructions():
    rows = samples.make_responses_rows()
    rows[0]["request"]["instructions"] = "Be brief."
    last = load_logs(write_rows(rows)).runs[0].trace.calls[-1]
    assert [m["content"] for m in last.messages if m["role"] == "system"] == ["Be brief."]
    assert len(last.messages) == 6


def test_a_missing_previous_response_is_noted():
    logs = load_logs(write_rows(samples.make_responses_rows()[:2]))
    assert logs.trials["calls"].tolist() == [2]
    assert "previous_response_id is not in the log: 1" in logs.log_notes[0]


def test_spans_without_content_have_usage_and_tools():
    chat = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 50}
    tool = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "search"}
    spans = [
        make_span("a", 0, chat | {"gen_ai.usage.output_tokens": 5}),
        make_span("b", 1, tool) | {"status": {"code": 2, "message": "timed out"}},
        make_span("health", 90, {"http.route": "/health"}),
    ]
    (trial,) = load_logs(write_rows(make_batch(spans))).runs
    call, tool = trial.trace.spans
    assert (call.usage.input, call.usage.output, call.usage.estimated) == (50, 5, None)
    assert (tool.name, tool.status, tool.error) == ("search", "tool_error", "timed out")


def test_messages_in_span_events():
    def make_event(name, **fields):
        return {"name": name, "attributes": fields}

    span = make_span("a", 0, {"gen_ai.request.model": "gpt-4o"})
    span["events"] = [
        make_event("gen_ai.user.message", content="Hello"),
        make_event("gen_ai.choice", message=json.dumps({"content": "Hi"})),
    ]
    logs = load_logs(write_rows(make_batch([span])))
    assert (logs.cases[0].input, logs.runs[0].output) == ("Hello", "Hi")


def test_a_truncated_attribute_is_a_damaged_row():
    chat = {"gen_ai.operation.name": "chat", "gen_ai.input.messages": '[{"role": "us'}
    with pytest.raises(ValueError, match=r"line 1, item 1: gen_ai.input.messages is not a JSON"):
        load_logs(write_rows(make_batch([make_span("a", 0, chat)])))


def test_a_call_that_two_layers_logged_counts_once():
    chat = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 50}
    spans = [make_span("outer", 0, chat), make_span("inner", 0, chat, "outer")]
    logs = load_logs(write_rows(make_batch(spans) * 2))
    assert logs.trials["input_tokens"].tolist() == [50]


def test_overlapping_traces_with_equal_messages_stay_separate():
    first, second = samples.make_litellm_rows()[:2]
    rows = [
        row | {"trace_id": trace, "startTime": samples.ORIGIN + start}
        for start, (row, trace) in enumerate(
            zip([first, first, second, second], "abba", strict=True)
        )
    ]
    assert load_logs(write_rows(rows)).trials["calls"].tolist() == [2, 2]


def test_phoenix_columns_hold_nested_messages():
    row = {
        "context.span_id": "a",
        "context.trace_id": "t",
        "span_kind": "LLM",
        "attributes.llm.input_messages": [{"message.role": "user", "message.content": "Hello"}],
        "attributes.llm.output_messages": [{"message": {"role": "assistant", "content": "Hi"}}],
        "attributes.llm.token_count.prompt": 9.0,
        "attributes.llm.token_count.completion": 2.0,
    }
    logs = load_logs(write_rows([row]))
    assert (logs.cases[0].input, logs.runs[0].output) == ("Hello", "Hi")
    assert logs.trials["input_tokens"].tolist() == [9]


def test_a_legacy_langfuse_export_joins_traces_and_scores():
    observations = [row | {"session_id": None} for row in samples.make_langfuse_rows()]
    traces = [{"id": name, "project_id": "p", "session_id": "s1"} for name in ("first", "second")]
    score = {"id": "x", "trace_id": "first", "name": "solved", "value": 1, "data_type": "BOOLEAN"}
    write_rows(traces, "export/traces/1.jsonl")
    write_rows([score], "export/scores/1.jsonl")
    Path("export/observations.jsonl.gz").write_bytes(
        gzip.compress(write_rows(observations).read_bytes())
    )
    logs = load_logs("export", columns={"passed": "solved"})
    assert_sample_calls(logs)
    assert (logs.runs[0].case, logs.runs[0].passed) == ("s1", True)
    assert load_logs("export").runs[0].passed is None


def test_a_langsmith_bulk_export_has_json_text_in_parquet():
    rows = samples.make_langsmith_rows()
    columns = {
        name: [json.dumps(v) if isinstance(v := row.get(name), dict) else v for row in rows]
        for name in {name for row in rows for name in row}
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), "runs.parquet")
    assert_sample_calls(load_logs("runs.parquet"))


def test_a_langsmith_project_is_not_a_conversation():
    first = samples.make_langsmith_rows()[2]
    logs = load_logs(write_rows([first, first | {"id": "other", "trace_id": "other"}]))
    assert len(logs.runs) == 2


def test_litellm_costs_failures_and_embeddings():
    rows = samples.make_litellm_rows()
    for row in rows:
        row["response_cost"] = 0.25
    rows[2]["cache_hit"] = True
    failure = {"id": "f", "status": "failure", "error_str": "429", "response": None}
    failure |= {"prompt_tokens": 0, "completion_tokens": 0, "response_cost": 0}
    rows = [rows[0] | failure, *rows, rows[0] | {"id": "e", "call_type": "aembedding"}]
    logs = load_logs(write_rows(rows))
    assert [call.status for call in logs.runs[0].trace.calls] == ["endpoint_error", *["ok"] * 3]
    assert logs.trials["cost"].tolist() == [0.5]


def test_an_inspect_archive_has_epochs_scores_and_a_judge():
    with zipfile.ZipFile("run.eval", "w", zipfile.ZIP_ZSTANDARD) as archive:
        archive.writestr("header.json", json.dumps({"eval": {"task": "orders", "model": "gpt-4o"}}))
        for epoch, grade in ((1, "C"), (2, "I")):
            sample = samples.make_inspect_sample(epoch, grade)
            archive.writestr(f"samples/1_epoch_{epoch}.json", json.dumps(sample))
    logs = load_logs("run.eval")
    columns = ["variant", "case", "repeat", "passed", "input_tokens", "judge_tokens"]
    assert logs.trials[columns].to_numpy().tolist() == [
        ["gpt-4o", "1", 0, True, 600, 50],
        ["gpt-4o", "1", 1, False, 600, 50],
    ]
    assert logs.cases[0].expected == "shipped"


def export_to_file(results, is_otlp=True):
    exporter = InMemorySpanExporter()
    results.to_otel(exporter, content=True)
    spans = exporter.get_finished_spans()
    if is_otlp:
        return write_rows([MessageToDict(encode_spans(spans))], "spans.json")
    Path("spans.json").write_text("".join(span.to_json() + "\n" for span in spans))
    return "spans.json"


@pytest.mark.parametrize("is_otlp", [True, False])
async def test_exported_spans_load_back(stub, is_otlp):
    def respond(request):
        text = json.dumps(request["messages"])
        if "question 2" in text:
            return make_error(400)
        if "tools" not in request or request["messages"][-1]["role"] == "tool":
            return "ok"
        return make_tool_reply("add", {"a": 1, "b": 2})

    async def no_model(run, question):
        return "wrong"

    async def shares_setup(run, question):
        return await run.shared(asks, "hello")

    stub.script(respond)
    model = stub.model(price=Price(input=1, output=2))
    variants = [make_agent(add), asks, no_model, shares_setup]
    results = await compare(variants, make_cases(3, tags=["t"]), model=model, repeats=2)
    logs = load_logs(export_to_file(results, is_otlp))
    columns = ["variant", "case", "repeat", "status", "passed", "output", "calls", "tool_calls"]
    columns += ["input_tokens", "output_tokens", "cost", "error"]
    assert results.trials["tool_calls"].any()
    assert_frame_equal(logs.trials[columns], results.trials[columns])
    assert logs.cases == results.cases
    for loaded, trial in zip(logs.runs, results.runs, strict=True):
        assert [c.messages for c in loaded.trace.calls] == [c.messages for c in trial.trace.calls]
        assert [(t.input, t.output) for t in loaded.trace.tool_calls] == [
            (t.input, t.output) for t in trial.trace.tool_calls
        ]


def test_estimates_and_missing_times_survive_an_export():
    logs = load_logs(write_rows([{"messages": MESSAGES, "tools": samples.TOOLS}]))
    path = export_to_file(logs)
    assert "gen_ai.usage" not in path.read_text()
    loaded = load_logs(path)
    assert_sample_messages(loaded)
    assert_frame_equal(loaded.trials, logs.trials)
    assert all(call.usage.estimated for call in loaded.runs[0].trace.calls)
