"""The two formats in which a model requests tools: native tool calls and JSON actions."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from agentlab.models import json_actions, structured_output
from agentlab.models.messages import Reply, get_message_text
from agentlab.models.model import Model
from agentlab.models.output_schema import OutputSchema, build_response_format, get_output_schema
from agentlab.plain import to_text
from agentlab.tools import ToolCall, Tools
from agentlab.trace import Message

_ONLY_CALLS = re.compile(
    r"(?s).*<tool_call>.*|\s*(?:<think>.*</think>)?\s*(?:```\w*|<[^<>]+>|\[TOOL_CALLS\])?"
    r"\s*[\[{].*[\]}]\s*(?:```|<[^<>]+>)?\s*"
)


@dataclass(frozen=True)
class Turn:
    """A parsed reply: the `message` for the history, and one of `calls`, `answer` or `problem`."""

    message: Message
    calls: list[ToolCall] = field(default_factory=list)
    answer: str = ""
    problem: str | None = None


class NativeToolFormat:
    """Offers `tools` in the API's `tools` field. `output_schema` describes the answer."""

    def __init__(self, tools: Tools, output_schema: OutputSchema | None) -> None:
        self._output_schema = output_schema
        self._tool_names = {tool.name for tool in tools}
        functions = [
            {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
            for tool in tools
        ]
        definitions = [{"type": "function", "function": function} for function in functions]
        self.settings: dict[str, Any] = {"tools": definitions or None}
        self.instruction = (
            f"When you have the answer: {output_schema.build_instruction()}"
            if output_schema
            else None
        )

    def parse_reply(self, reply: Reply, step: int) -> Turn:
        """Parse `reply`. `step` is used to generate the call IDs that are missing."""
        message: Message = reply.message | {"role": "assistant"}
        raw_calls: Any = message.pop("tool_calls", None)
        if not raw_calls and (text_calls := self._find_text_calls(reply)):
            if not _ONLY_CALLS.fullmatch(reply.text):  # "I will not send {...}" is not a call.
                problem = "Your reply quotes a tool call. Make the call, or answer without it."
                return Turn(reply.to_history_message(), problem=problem)
            reply.span.notes.append("read a tool call that was written as text")
            raw_calls = text_calls
            message["content"] = None
        if not raw_calls:
            return _build_answer_turn(reply, reply.text)
        calls: list[ToolCall] = []
        history = []
        for index, call in enumerate(raw_calls):
            function = call.get("function") or {}
            name = str(function.get("name"))
            arguments = function.get("arguments")
            arguments = "" if arguments is None else to_text(arguments)
            if not arguments.strip():
                arguments = "{" if reply.cut_off else "{}"  # Truncated arguments must not parse.
            call_id = call.get("id") or f"call_{step}_{index}"
            while any(earlier.id == call_id for earlier in calls):
                call_id = f"{call_id}_{index}"
            arguments = _unquote_object(arguments)
            calls.append(ToolCall(name, arguments, call_id))
            # Servers reject a history whose arguments are not a JSON object.
            history_arguments = arguments if _is_json_object(arguments) else "{}"
            function = function | {"name": name, "arguments": history_arguments}
            history.append(call | {"id": calls[-1].id, "type": "function", "function": function})
        return Turn(message | {"tool_calls": history}, calls)

    def _find_text_calls(self, reply: Reply) -> list[dict[str, Any]]:
        calls = []
        for data, _ in structured_output.find_json_candidates(reply.text, False, reply.cut_off):
            for item in data if isinstance(data, list) else [data]:
                match item.get("function", item) if isinstance(item, dict) else None:
                    case {"name": str(name), "arguments": arguments} if self._is_call(name):
                        calls.append({"function": {"name": name, "arguments": arguments}})
                    case {"name": str(name), "parameters": arguments} if name in self._tool_names:
                        calls.append({"function": {"name": name, "arguments": arguments}})
        return calls

    def _is_call(self, name: str) -> bool:
        fields = self._output_schema.schema.get("properties", {}) if self._output_schema else {}
        return name in self._tool_names or "arguments" not in fields

    def format_history(self, messages: list[Message]) -> list[Message]:
        """Return the `messages` of a history, which are already in this format."""
        return messages

    def format_call(self, *calls: ToolCall) -> Message:
        """Return the assistant message that requests `calls`."""
        tool_calls = []
        for call in calls:
            arguments = call.arguments if _is_json_object(call.arguments) else "{}"
            function = {"name": call.name, "arguments": arguments}
            tool_calls.append({"id": call.id, "type": "function", "function": function})
        return {"role": "assistant", "content": None, "tool_calls": tool_calls}

    def format_result(self, call: ToolCall, result: str) -> Message:
        """Return the message that reports `result` for `call`."""
        return {"role": "tool", "tool_call_id": call.id, "content": result}

    def format_answer(self, answer: Any) -> Message:
        """Return the assistant message that gives `answer`."""
        text = (
            self._output_schema.format_example(answer) if self._output_schema else to_text(answer)
        )
        return {"role": "assistant", "content": text}


class JsonActionFormat:
    """Offers `tools` in the prompt, for a model that replies with one JSON action per turn.

    `output_schema` describes the answer, and `typed_output` is the model's structured output mode.
    """

    def __init__(self, tools: Tools, output_schema: OutputSchema | None, typed_output: str) -> None:
        self._output_schema = output_schema or get_output_schema(str)
        self._as_text = output_schema is None
        choices = {tool.name: (tool.description, tool.parameters) for tool in tools}
        choices = json_actions.add_answer_action(choices, self._output_schema.schema)
        self.settings = build_response_format(
            json_actions.build_action_schema(choices), typed_output
        )
        self.instruction = json_actions.build_action_instruction(choices)

    def parse_reply(self, reply: Reply, step: int) -> Turn:
        """Parse `reply`. `step` is unused, since actions have no call IDs."""
        match json_actions.parse_action(reply.text, reply.cut_off, self._as_text):
            case (json_actions.FINAL_ANSWER_ACTION, answer):
                return _build_answer_turn(reply, answer)
            case (name, arguments):
                return Turn(reply.to_history_message(), [ToolCall(name, arguments)])
        problem = "was cut off" if reply.cut_off else "is not an action"
        return Turn(
            reply.to_history_message(), problem=f"Your reply {problem}. Send one short JSON action."
        )

    def format_history(self, messages: list[Message]) -> list[Message]:
        """Return the `messages` of a history, with each call and answer written as an action."""
        formatted = []
        calls: dict[str, ToolCall] = {}
        for message in messages:
            if message.get("tool_calls"):
                calls = read_tool_calls(message)
            elif call := calls.get(message.get("tool_call_id", "")):
                formatted += [self.format_call(call), self.format_result(call, message["content"])]
            elif message["role"] == "assistant":
                text = get_message_text(message)
                is_typed = not self._as_text and _is_json_object(text)
                arguments = text if is_typed else to_text({"value": text})
                answer = ToolCall(json_actions.FINAL_ANSWER_ACTION, arguments)
                formatted.append(self.format_call(answer))
            else:
                formatted.append(message)
        return formatted

    def format_call(self, call: ToolCall) -> Message:
        """Return the assistant message that requests `call`."""
        text = json_actions.format_action(call.name, call.data)
        return {"role": "assistant", "content": text}

    def format_result(self, call: ToolCall, result: str) -> Message:
        """Return the message that reports `result` for `call`."""
        return {"role": "user", "content": result}

    def format_answer(self, answer: Any) -> Message:
        """Return the assistant message that gives `answer`."""
        return self.format_call(
            ToolCall(json_actions.FINAL_ANSWER_ACTION, self._output_schema.format_example(answer))
        )


ToolFormat = NativeToolFormat | JsonActionFormat


def select_tool_format(
    model: Model, tools: Tools, output_schema: OutputSchema | None
) -> ToolFormat:
    """Return the format that `model` supports, for `tools` and `output_schema`."""
    return (
        NativeToolFormat(tools, output_schema)
        if model.native_tools
        else JsonActionFormat(tools, output_schema, model.typed_output)
    )


def read_tool_calls(message: Message) -> dict[str, ToolCall]:
    """Return the native tool calls of the assistant `message`, by ID."""
    return {
        call["id"]: ToolCall(call["function"]["name"], to_text(call["function"]["arguments"]))
        for call in message["tool_calls"]
    }


def _build_answer_turn(reply: Reply, answer: str) -> Turn:
    if reply.cut_off:
        return Turn(
            reply.to_history_message(), problem="Your reply was cut off. Send a shorter one."
        )
    if not answer.strip():
        return Turn(
            reply.to_history_message(),
            problem="Your reply was empty. Call a tool or give the answer.",
        )
    return Turn(reply.to_history_message(), answer=answer)


def _unquote_object(text: str) -> str:
    """Return the JSON object that `text` encodes as a JSON string, or else `text`."""
    if text.startswith('"'):
        with suppress(ValueError):
            decoded: str = json.loads(text)
            if _is_json_object(decoded):
                return decoded
    return text


def _is_json_object(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(text), dict)
    return False
