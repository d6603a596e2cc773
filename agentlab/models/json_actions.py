"""Emulation of tool calls: each reply is one JSON action, constrained by a schema."""

from typing import Any

from agentlab.models import structured_output
from agentlab.models.output_schema import Schema, build_object_schema
from agentlab.plain import to_data, to_text

FINAL_ANSWER_ACTION = "final_answer"
ActionSpecs = dict[str, tuple[str, Schema]]  # Action name: (description, parameter schema)


def add_answer_action(tools: ActionSpecs, answer_schema: Schema) -> ActionSpecs:
    """Return `tools` and the final answer action, whose arguments match `answer_schema`."""
    if FINAL_ANSWER_ACTION in tools:
        raise ValueError(
            f"A tool cannot be named {FINAL_ANSWER_ACTION!r}: that action ends the loop."
        )
    return tools | {FINAL_ANSWER_ACTION: ("Give the final answer.", answer_schema)}


def build_action_schema(action_specs: ActionSpecs) -> Schema:
    """Return the schema of a reply that selects one of `action_specs`."""
    actions, definitions = build_call_schemas(
        {name: schema for name, (_, schema) in action_specs.items()}
    )
    return build_object_schema({"action": {"anyOf": actions, "$defs": definitions}})


def build_action_instruction(action_specs: ActionSpecs) -> str:
    """Return the system instruction that lists `action_specs` and the reply format."""
    introduction = (
        'Reply with one action at a time, as JSON: {"action": {"tool": ..., "arguments": '
        "{...}}}. You will be shown its result. The tools:"
    )
    return "\n".join(
        [
            introduction,
            *(format_tool_description(name, *spec) for name, spec in action_specs.items()),
        ]
    )


def format_action(name: str, arguments: Any) -> str:
    """Return the JSON action that calls the tool `name` with `arguments`."""
    return to_text({"action": {"tool": name, "arguments": arguments}})


def parse_action(text: str, cut_off: bool, answer_is_text: bool) -> tuple[str, str] | None:
    """Return the name and the arguments or answer of the action in `text`, or None.

    `cut_off` is whether `text` is incomplete. With `answer_is_text`, a final answer is unwrapped
    from its "value" field.
    """
    for data, _ in structured_output.find_json_candidates(text, False, cut_off):
        match data:
            case {"action": {"tool": str(name)} as action} | ({"tool": str(name)} as action):
                arguments = action.get("arguments", {})
                if name == FINAL_ANSWER_ACTION and answer_is_text and isinstance(arguments, dict):
                    arguments = arguments.get("value", arguments)
                return name, to_text(arguments)
    return None


def build_call_schemas(parameters: dict[str, Schema]) -> tuple[list[Schema], Schema]:
    """Return a call schema for each tool in `parameters`, and their combined `$defs`."""
    calls = [
        build_object_schema({"tool": {"type": "string", "const": name}, "arguments": schema})
        for name, schema in parameters.items()
    ]
    return calls, {
        definition_name: definition
        for call in calls
        for definition_name, definition in call.pop("$defs", {}).items()
    }


def format_tool_description(name: str, description: str, schema: Schema) -> str:
    """Return the prompt line for the tool `name`, with its `description` and `schema`."""
    properties = to_data(schema.get("properties", {}))
    definitions_text = f" where $defs is {to_text(schema['$defs'])}" if "$defs" in schema else ""
    return f"- {name}: {description} Arguments: {to_text(properties)}{definitions_text}"
