"""The Chat Completions API of the run's OpenAI client."""

from collections.abc import Iterator
from typing import Any

from agentlab.errors import TrialError
from agentlab.models.messages import Reply
from agentlab.models.responses_api import ITEMS_FIELD, NormalizedMessage, normalize_message
from agentlab.run.context import RunContext
from agentlab.run.model_call import call_model
from agentlab.trace import Message, Usage

# Frameworks fill these with random ids. They are sent, but a recording does not depend on them.
_LABEL_FIELDS = ("user", "metadata", "prompt_cache_key", "safety_identifier", "session_id", "trace")


async def send_request(run: RunContext, body: dict[str, Any]) -> Reply:
    """Send the Chat Completions request `body` as a model call of `run`."""
    fields = {name: value for name, value in body.items() if value is not None}
    fields.pop("model", None)
    fields.pop("stream_options", None)
    if fields.pop("n", 1) != 1:
        raise TrialError("error", "A call gets one reply: drop n.")
    if not fields.get("stream"):
        fields.pop("stream", None)
    labels = {name: fields.pop(name) for name in _LABEL_FIELDS if name in fields}
    messages = _normalize_ids(fields.pop("messages"), index_model_messages(run))
    reply = await call_model(run.with_options(labels=labels), messages, "client", fields)
    for index, call in enumerate(reply.message.get("tool_calls") or ()):
        call["id"] = call.get("id") or f"call_{get_reply_id(reply)}_{index}"
        call.setdefault("type", "function")
    return reply


def index_model_messages(run: RunContext) -> dict[NormalizedMessage, Message]:
    """Return the assistant messages in the trace of `run`, keyed by their normalized form."""
    messages = (span.output["message"] for span in run.state.trace.calls if span.output)
    return {normalize_message(message): message for message in messages}


def _normalize_ids(
    messages: list[Message], model_messages: dict[NormalizedMessage, Message]
) -> list[Message]:
    """Return `messages` with deterministic ids, so that a replay has the same recording key.

    Tool call ids that are not in `model_messages` are numbered. Output items are restored.
    """
    ids = {call_id: call_id for _, calls in model_messages for call_id, _, _ in calls}
    model_id_count = len(ids)

    def get_stable_id(call_id: object) -> object:
        return ids.setdefault(call_id, f"call{len(ids) - model_id_count:05}")

    normalized = []
    for original in messages:
        message = {key: value for key, value in original.items() if key != "id"}
        if message.get("role") == "assistant":
            model_message = model_messages.get(normalize_message(message), {})
            if ITEMS_FIELD in model_message:
                message[ITEMS_FIELD] = model_message[ITEMS_FIELD]
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [call | {"id": get_stable_id(call.get("id"))} for call in calls]
        if "tool_call_id" in message:
            message["tool_call_id"] = get_stable_id(message["tool_call_id"])
        normalized.append(message)
    return normalized


async def create_response(run: RunContext, body: dict[str, Any]) -> dict[str, Any]:
    """Send the request `body` through `run`, and return a chat completion object."""
    reply = await send_request(run, body)
    message = {key: value for key, value in reply.message.items() if key != ITEMS_FIELD}
    default_finish_reason = "tool_calls" if message.get("tool_calls") else "stop"
    choice = {
        "index": 0,
        "message": {"content": None} | message | {"role": "assistant"},
        "finish_reason": reply.span.output.get("finish_reason", default_finish_reason),
        "logprobs": reply.span.output.get("logprobs"),
    }
    return {
        "id": f"chatcmpl-{get_reply_id(reply)}",
        "object": "chat.completion",
        "created": get_timestamp(reply),
        "model": run.options.model.name,
        "choices": [choice],
        "usage": reply.span.usage and format_usage(reply.span.usage),
    }


def get_reply_id(reply: Reply) -> str:
    """Return an id for `reply` that is stable on replay and unique across trials.

    Frameworks use it as a storage key.
    """
    return f"{reply.span.at:%Y%m%d%H%M%S%f}_{reply.span.id}"


def get_timestamp(reply: Reply) -> int:
    """Return the Unix time of the call that produced `reply`, or 0 if it is unknown."""
    return int(reply.span.at.timestamp()) if reply.span.at else 0


def format_usage(usage: Usage) -> dict[str, Any]:
    """Return `usage` as a Chat Completions usage object."""
    return {
        "prompt_tokens": usage.input,
        "completion_tokens": usage.output,
        "total_tokens": usage.input + usage.output,
        "prompt_tokens_details": {
            "cached_tokens": usage.cached or 0,
            "cache_write_tokens": usage.cache_write or 0,
        },
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning or 0},
    }


def iter_stream_events(reply: dict[str, Any], body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the chat completion `reply` as the stream chunks for the request `body`."""
    chunk = reply | {"object": "chat.completion.chunk", "usage": None}
    choice = dict(reply["choices"][0])
    delta = dict(choice.pop("message"))
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
    yield chunk | {"choices": [{"index": 0, "delta": {"role": "assistant"}}]}
    del delta["role"]
    yield chunk | {"choices": [choice | {"delta": delta, "finish_reason": None}]}
    yield chunk | {"choices": [choice | {"delta": {}, "logprobs": None}]}
    if (body.get("stream_options") or {}).get("include_usage"):
        yield chunk | {"choices": [], "usage": reply["usage"]}
