"""Few-shot examples, in one representation that every loop accepts."""

from collections.abc import Iterable, Sequence
from typing import Any

from agentlab.loops.plan import resolve_references
from agentlab.loops.tool_formats import ToolFormat
from agentlab.models.messages import to_messages
from agentlab.plain import to_data, to_text
from agentlab.tools import ToolCall, ToolResult
from agentlab.trace import Message

ExampleStep = tuple[str, dict[str, Any], Any]
Example = tuple[Any, Sequence[ExampleStep], Any]


def to_tool_result(data: Any) -> ToolResult:
    """Return `data` if it is a ToolResult, or else a successful result that holds it."""
    return data if isinstance(data, ToolResult) else ToolResult(True, data)


def format_examples(tool_format: ToolFormat, examples: Iterable[Example]) -> list[Message]:
    """Return `examples` as chat messages, with tool calls written in `tool_format`."""
    messages = []
    for task, steps, answer in examples:
        messages += to_messages(task)
        results: dict[int, ToolResult] = {}
        for number, (name, arguments, data) in enumerate(steps, 1):
            text = to_text(resolve_references(to_data(arguments), results))
            call = ToolCall(name, text, f"example_{len(messages)}")
            results[number] = to_tool_result(data)
            messages += [
                tool_format.format_call(call),
                tool_format.format_result(call, results[number].text()),
            ]
        messages.append(tool_format.format_answer(answer))
    return messages
