"""One conversation, written in each log format.

The agent looks up an order, answers, and replies to a second message. Its three calls each take
one second, and read 100, 200 and 300 tokens, of which the last two have 80 from the cache.
"""

import json
from datetime import UTC, datetime
from pathlib import Path

from stub import make_tool_call

MODEL = "gpt-4o"
SYSTEM = "You work for a shop."
QUESTION = "Where is order 7?"
ARGUMENTS = {"order_id": 7}
RESULT = {"status": "shipped", "city": "北京"}
RESULT_TEXT = json.dumps(RESULT, ensure_ascii=False)
SCHEMA = {"type": "object", "properties": {"order_id": {"type": "integer"}}}
FUNCTION = {"name": "get_order", "description": "Look up an order.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
MESSAGES = [
    {"role": "system", "content": SYSTEM},
    {"role": "user", "content": QUESTION},
    {"role": "assistant", "content": None, "tool_calls": [make_tool_call("get_order", ARGUMENTS)]},
    {"role": "tool", "tool_call_id": "call_1", "content": RESULT_TEXT},
    {"role": "assistant", "content": "It has shipped."},
    {"role": "user", "content": "Thanks"},
    {"role": "assistant", "content": "Goodbye."},
]
# For each call: the index of its reply, its input and cached tokens, and its start in seconds
CALLS = [(2, 100, 0, 0), (4, 200, 80, 2), (6, 300, 80, 60)]
ORIGIN = 1_790_000_000


def write_rows(rows, name="log.jsonl"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), "utf-8")
    return path


def format_time(seconds):
    return datetime.fromtimestamp(ORIGIN + seconds, UTC).strftime("%Y-%m-%d %H:%M:%S.%f")


def make_call(messages, reply, **columns):
    if isinstance(reply, str):
        reply = {"role": "assistant", "content": reply}
    response = {"choices": [{"message": reply | {"refusal": None, "annotations": []}}]}
    return {"request": {"model": MODEL, "messages": messages}, "response": response, **columns}


def make_chat_rows():
    rows = []
    for index, tokens, cached, start in CALLS:
        row = make_call(MESSAGES[:index], MESSAGES[index], start=format_time(start), latency=1)
        row["request"]["tools"] = TOOLS
        row["response"]["usage"] = {
            "prompt_tokens": tokens,
            "completion_tokens": 10,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
        rows.append(row)
    return rows


ANTHROPIC_MESSAGES = [
    {"role": "user", "content": QUESTION},
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "Look it up.", "signature": "x"},
            {"type": "tool_use", "id": "call_1", "name": "get_order", "input": ARGUMENTS},
        ],
    },
    {
        "role": "user",
        "content": [
            {
                "type": "tool_result",
                "tool_use_id": "call_1",
                "content": [{"type": "text", "text": RESULT_TEXT}],
            }
        ],
    },
    {"role": "assistant", "content": [{"type": "text", "text": "It has shipped."}]},
    {"role": "user", "content": [{"type": "text", "text": "Thanks", "cache_control": {}}]},
    {"role": "assistant", "content": [{"type": "text", "text": "Goodbye."}]},
]


def make_anthropic_rows():
    tool = {"name": "get_order", "description": FUNCTION["description"], "input_schema": SCHEMA}
    request = {"model": MODEL, "system": [{"type": "text", "text": SYSTEM}], "tools": [tool]}
    rows = []
    for index, tokens, cached, start in CALLS:
        usage = {
            "input_tokens": tokens - cached - 5,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 5,
            "output_tokens": 10,
        }
        rows.append(
            {
                "request": request | {"messages": ANTHROPIC_MESSAGES[: index - 1]},
                "response": ANTHROPIC_MESSAGES[index - 1] | {"type": "message", "usage": usage},
                "timestamp": (ORIGIN + start) * 1000,
                "latency_ms": 1000,
            }
        )
    return rows


def make_text_item(text):
    content = [{"type": "output_text", "text": text}]
    return {"type": "message", "role": "assistant", "content": content}


CALL_ITEM = {
    "type": "function_call",
    "id": "fc_1",
    "call_id": "call_1",
    "name": "get_order",
    "arguments": json.dumps(ARGUMENTS),
}
OUTPUT_ITEM = {
    "type": "function_call_output",
    "id": "fco_9",
    "call_id": "call_1",
    "output": [{"type": "input_text", "text": RESULT_TEXT}],
}


def make_responses_rows():
    inputs = [QUESTION, [OUTPUT_ITEM], [{"role": "user", "content": "Thanks"}]]
    outputs = [CALL_ITEM, make_text_item("It has shipped."), make_text_item("Goodbye.")]
    rows = []
    for number, (_, tokens, cached, start) in enumerate(CALLS):
        request = {
            "model": MODEL,
            "instructions": SYSTEM,
            "input": inputs[number],
            "tools": [{"type": "function", **FUNCTION}],
            "previous_response_id": f"resp_{number - 1}" if number else None,
        }
        response = {
            "id": f"resp_{number}",
            "created_at": ORIGIN + start,
            "output": [{"type": "reasoning", "summary": []}, outputs[number]],
            "usage": {
                "input_tokens": tokens,
                "input_tokens_details": {"cached_tokens": cached},
                "output_tokens": 10,
            },
        }
        rows.append({"request": request, "response": response, "latency": 1})
    return rows[::-1]


def make_span(span_id, start, attributes, parent="", seconds=1):
    def encode_value(value):
        return {"intValue": str(value)} if isinstance(value, int) else {"stringValue": value}

    return {
        "traceId": "first" if start < 60 else "second",
        "spanId": span_id,
        "parentSpanId": parent,
        "name": "span",
        "startTimeUnixNano": str((ORIGIN + start) * 10**9),
        "endTimeUnixNano": str((ORIGIN + start + seconds) * 10**9),
        "attributes": [{"key": k, "value": encode_value(v)} for k, v in attributes.items()],
    }


def make_batch(spans):
    return [{"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}]


def convert_to_parts(message):
    if message["role"] == "tool":
        part = {"type": "tool_call_response", "id": "call_1", "response": RESULT}
    elif message.get("tool_calls"):
        part = {"type": "tool_call", "id": "call_1", "name": "get_order", "arguments": ARGUMENTS}
    else:
        part = {"type": "text", "content": message["content"]}
    return {"role": message["role"], "parts": [part]}


def make_genai_rows():
    messages = list(map(convert_to_parts, MESSAGES))
    tool = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "get_order",
        "gen_ai.tool.call.id": "call_1",
    }
    agent = {"gen_ai.operation.name": "invoke_agent", "gen_ai.usage.input_tokens": 300}
    spans = [make_span("tool", 1, tool, "agent"), make_span("agent", 0, agent, seconds=3)]
    for index, tokens, cached, start in CALLS:
        attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.request.model": MODEL,
            "gen_ai.system_instructions": json.dumps(messages[0]["parts"]),
            "gen_ai.input.messages": json.dumps(messages[1:index]),
            "gen_ai.output.messages": json.dumps([messages[index]]),
            "gen_ai.tool.definitions": json.dumps([{"type": "function", **FUNCTION}]),
            "gen_ai.usage.input_tokens": tokens,
            "gen_ai.usage.output_tokens": 10,
            "gen_ai.usage.cache_read.input_tokens": cached,
        }
        spans.append(make_span(f"chat{index}", start, attributes, "agent"))
    return make_batch(spans)


def flatten_messages(messages, prefix, call_prefix, function_prefix):
    attributes = {}
    for number, message in enumerate(messages):
        key = prefix.format(number)
        attributes |= {key + name: v for name, v in message.items() if isinstance(v, str)}
        for call in message.get("tool_calls", ()):
            attributes[f"{key}{call_prefix}id"] = call["id"]
            for name, value in call["function"].items():
                attributes[f"{key}{call_prefix}{function_prefix}{name}"] = value
    return attributes


def make_older_genai_rows():
    spans = []
    for index, tokens, cached, start in CALLS:
        attributes = {
            "gen_ai.system": "openai",
            "gen_ai.request.model": MODEL,
            "gen_ai.usage.prompt_tokens": tokens,
            "gen_ai.usage.completion_tokens": 10,
            "gen_ai.usage.cache_read_input_tokens": cached,
            "llm.request.functions.0.name": "get_order",
            "llm.request.functions.0.description": FUNCTION["description"],
            "llm.request.functions.0.parameters": json.dumps(SCHEMA),
            **flatten_messages(MESSAGES[:index], "gen_ai.prompt.{}.", "tool_calls.0.", ""),
            **flatten_messages([MESSAGES[index]], "gen_ai.completion.{}.", "tool_calls.0.", ""),
        }
        spans.append(make_span(f"chat{index}", start, attributes))
    return make_batch(spans)


def make_openinference_rows():
    tool = {
        "openinference.span.kind": "TOOL",
        "tool.name": "get_order",
        "input.value": json.dumps(ARGUMENTS),
        "output.value": RESULT_TEXT,
    }
    spans = [make_span("tool", 1, tool)]
    prefixes = ("tool_calls.0.tool_call.", "function.")
    for index, tokens, cached, start in CALLS:
        attributes = {
            "openinference.span.kind": "LLM",
            "session.id": "s1",
            "llm.model_name": MODEL,
            "llm.token_count.prompt": tokens,
            "llm.token_count.completion": 10,
            "llm.token_count.prompt_details.cache_read": cached,
            "llm.tools.0.tool.json_schema": json.dumps(TOOLS[0]),
            **flatten_messages(MESSAGES[:index], "llm.input_messages.{}.message.", *prefixes),
            **flatten_messages([MESSAGES[index]], "llm.output_messages.{}.message.", *prefixes),
        }
        spans.append(make_span(f"chat{index}", start, attributes))
    return make_batch(spans)


def make_langfuse_rows():
    def make_observation(kind, start, **fields):
        return {
            "id": f"{kind}{start}",
            "trace_id": "first" if start < 60 else "second",
            "session_id": "s1",
            "parent_observation_id": "",
            "type": kind,
            "start_time": format_time(start),
            "end_time": format_time(start + 1),
            "latency": 1000,
            "level": "DEFAULT",
            "total_cost": 0,
            **fields,
        }

    arguments = json.dumps(ARGUMENTS)
    rows = [make_observation("TOOL", 1, name="get_order", input=arguments, output=RESULT_TEXT)]
    for index, tokens, cached, start in CALLS:
        usage = {"input": tokens - cached, "input_cached_tokens": cached, "output": 10}
        rows.append(
            make_observation(
                "GENERATION",
                start,
                provided_model_name=MODEL,
                input=json.dumps({"messages": MESSAGES[:index], "tools": TOOLS}),
                output=json.dumps(MESSAGES[index]),
                usage_details=usage | {"total": tokens + 10},
            )
        )
    return rows


def serialize_langchain(message):
    names = {"system": "System", "user": "Human", "assistant": "AI", "tool": "Tool"}
    fields = {"content": message["content"] or "", "tool_call_id": message.get("tool_call_id")}
    if message.get("tool_calls"):
        fields["tool_calls"] = [{"id": "call_1", "name": "get_order", "args": ARGUMENTS}]
    path = ["langchain", "schema", "messages", f"{names[message['role']]}Message"]
    return {"lc": 1, "type": "constructor", "id": path, "kwargs": fields}


def make_langsmith_rows():
    def make_run(run_type, start, seconds=1, **fields):
        return {
            "id": f"{run_type}{start}",
            "trace_id": "first" if start < 60 else "second",
            "session_id": "project",
            "run_type": run_type,
            "start_time": format_time(start),
            "end_time": format_time(start + seconds),
            "error": None,
            **fields,
        }

    result = {"output": serialize_langchain(MESSAGES[3])}
    rows = [
        make_run("chain", 0, 3, prompt_tokens=300, completion_tokens=20),
        make_run("tool", 1, name="get_order", inputs=ARGUMENTS, outputs=result),
    ]
    for index, tokens, cached, start in CALLS:
        reply = serialize_langchain(MESSAGES[index])
        reply["kwargs"]["usage_metadata"] = {
            "input_tokens": tokens,
            "output_tokens": 10,
            "input_token_details": {"cache_read": cached},
        }
        rows.append(
            make_run(
                "llm",
                start,
                inputs={"messages": [list(map(serialize_langchain, MESSAGES[:index]))]},
                outputs={"generations": [[{"text": "", "message": reply}]]},
                extra={"invocation_params": {"tools": TOOLS}, "metadata": {"ls_model_name": MODEL}},
            )
        )
    return rows


def make_litellm_rows():
    return [
        {
            "id": f"chatcmpl-{start}",
            "trace_id": f"random-{start}",
            "call_type": "acompletion",
            "status": "success",
            "model": MODEL,
            "prompt_tokens": tokens,
            "completion_tokens": 10,
            "response_cost": 0.0,
            "startTime": ORIGIN + start + 0.5,
            "endTime": ORIGIN + start + 1.5,
            "messages": row["request"]["messages"],
            "response": row["response"],
            "model_parameters": {"tools": TOOLS},
        }
        for row, (_, tokens, _, start) in zip(make_chat_rows(), CALLS, strict=True)
    ]


def make_inspect_sample(epoch=1, grade="C"):
    messages = [dict(message) for message in MESSAGES]
    messages[0]["content"] = "attachment://abc"
    messages[2]["tool_calls"] = [{"id": "call_1", "function": "get_order", "arguments": ARGUMENTS}]

    def make_model_event(index, tokens, cached, start):
        usage = {
            "input_tokens": tokens - cached,
            "input_tokens_cache_read": cached,
            "output_tokens": 10,
        }
        return {
            "event": "model",
            "model": MODEL,
            "timestamp": format_time(start),
            "completed": format_time(start + 1),
            "input": [],
            "input_refs": [[0, index]],
            "tools": [FUNCTION],
            "output": {"choices": [{"message": messages[index]}], "usage": usage},
        }

    scoring = [{"event": "span_begin", "type": "scorers"}, make_model_event(6, 40, 0, 70)]
    return {
        "id": 1,
        "epoch": epoch,
        "target": "shipped",
        "messages": messages,
        "events": [*(make_model_event(*call) for call in CALLS), *scoring],
        "events_data": {"messages": messages},
        "attachments": {"abc": SYSTEM},
        "scores": {"includes": {"value": grade}},
    }


def make_inspect_rows():
    return [{"eval": {"task": "orders", "model": MODEL}, "samples": [make_inspect_sample()]}]


ROW_FACTORIES = {
    "chat": make_chat_rows,
    "anthropic": make_anthropic_rows,
    "responses": make_responses_rows,
    "genai": make_genai_rows,
    "older_genai": make_older_genai_rows,
    "openinference": make_openinference_rows,
    "langfuse": make_langfuse_rows,
    "langsmith": make_langsmith_rows,
    "litellm": make_litellm_rows,
    "inspect": make_inspect_rows,
}
