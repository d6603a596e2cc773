"""Adaptation of a request to what its server accepts.

This happens as the request is sent, so a recording's key is that of the original request.
"""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from agentlab.models import json_actions, output_schema, responses_api, strict_schema
from agentlab.models.messages import build_conversation, get_answer_text, get_message_text
from agentlab.models.presets import Preset
from agentlab.plain import compute_digest, to_data
from agentlab.trace import Message, Usage

# A request field that is never sent: how far `max_tokens` may be raised to allow for reasoning.
OUTPUT_TOKEN_CEILING = "output_token_ceiling"
_REASONING_MODEL = re.compile(r"gpt-[5-9]|o\d")
_REASONING_FIELDS = (
    "reasoning_content",
    "reasoning",
    "reasoning_details",
    responses_api.ITEMS_FIELD,
)


@dataclass(frozen=True)
class Adaptation:
    """The changes to one request that the server's responses have required.

    Args:
        preset: Preset overrides that hold for every request to the server.
        schema_preset: Preset overrides that hold for this request's schema only.
        omitted: The names of unsupported parameters.
        output_limit: A replacement for `max_tokens`. With 0, no limit is sent.
    """

    preset: dict[str, Any] = field(default_factory=dict)
    schema_preset: dict[str, Any] = field(default_factory=dict)
    omitted: tuple[str, ...] = ()
    output_limit: int | None = None


NO_ADAPTATION = Adaptation()


class AdaptedRequest:
    """`request`, converted for a server with `preset` and `adaptation`.

    `body` is sent to `path`, and `notes` describe how it differs from `request`.
    """

    def __init__(
        self, request: dict[str, Any], preset: Preset, adaptation: Adaptation = NO_ADAPTATION
    ) -> None:
        if adaptation.preset or adaptation.schema_preset:
            preset = replace(preset, **adaptation.preset | adaptation.schema_preset)
        self.request = request
        self.preset = preset
        self.adaptation = adaptation
        self.notes: list[str] = []
        self._has_answer_action = False
        self._answer_is_text = False
        self.body = preset.fields | request
        self._output_ceiling: int = self.body.pop(OUTPUT_TOKEN_CEILING, 0)
        self.output_limit: int = self.body.pop("max_tokens", 0)
        if adaptation.output_limit is not None:
            self._replace_output_limit(adaptation.output_limit)
        for name in (*preset.omit, *adaptation.omitted):
            if self.body.pop(name, None) is not None:
                self.notes.append(f"left out {name}, which this server refuses")
        self.body["messages"] = _make_call_ids_unique(self.body["messages"])
        if self.body.get("tools"):
            self._adapt_tools()
        if "response_format" in self.body:
            self._adapt_response_format()
        if self._needs_responses_api():
            self.path = "/responses"
            self.body = responses_api.to_responses_request(self.body, self.output_limit)
        else:
            self.path = "/chat/completions"
            self._adapt_chat_fields()

    def _replace_output_limit(self, limit: int) -> None:
        if limit > self.output_limit:
            note = f"reasoning used all of max_tokens={self.output_limit}: asked again with {limit}"
        else:
            replacement = limit or "the server's default"
            note = f"max_tokens={self.output_limit} does not fit this model: used {replacement}"
        self.notes.append(note)
        self.output_limit = limit

    def _needs_responses_api(self) -> bool:
        if self.preset.api == "responses":
            return True
        if not (self.preset.responses and self.body.get("tools")):
            return False
        pattern = self.preset.tools_need_responses
        has_built_in_tool = any(
            tool.get("type") not in ("function", "custom") for tool in self.body["tools"]
        )
        return has_built_in_tool or bool(pattern and re.match(pattern, self.body["model"]))

    def _adapt_chat_fields(self) -> None:
        body = self.body
        body.pop(responses_api.RESPONSES_ONLY_FIELD, None)
        if any(responses_api.ITEMS_FIELD in message for message in body["messages"]):
            body["messages"] = [
                {key: value for key, value in message.items() if key != responses_api.ITEMS_FIELD}
                for message in body["messages"]
            ]
        is_reasoning_model = _REASONING_MODEL.match(body["model"])
        limit_field = (
            "max_completion_tokens" if is_reasoning_model else self.preset.max_tokens_field
        )
        if self.output_limit:
            body[limit_field] = self.output_limit
        if body.get("stream") and "stream_options" not in self.preset.omit:
            body.setdefault("stream_options", {"include_usage": True})

    def _adapt_tools(self) -> None:
        choice = self.body.get("tool_choice", "auto")
        is_forced = choice not in ("auto", "none")
        forced_name = choice.get("function", {}).get("name") if isinstance(choice, dict) else None
        if not self.preset.native_tools and all("function" in tool for tool in self.body["tools"]):
            self._convert_tools_to_actions(is_forced, forced_name)
        elif is_forced and not self.preset.forced_tools:
            self.body["tool_choice"] = "auto"
            self._add_instruction(f"Reply with a call to {forced_name or 'one of the tools'}.")
            self.notes.append("this server cannot force a tool call: asked for one in the prompt")

    def _convert_tools_to_actions(self, is_forced: bool, forced_name: str | None) -> None:
        body = self.body
        functions = [tool["function"] for tool in body.pop("tools")]
        is_disabled = body.pop("tool_choice", None) == "none"
        body.pop("parallel_tool_calls", None)
        action_specs = {
            function["name"]: (
                function.get("description") or "",
                function.get("parameters") or {"type": "object"},
            )
            for function in functions
            if not is_disabled and forced_name in (None, function["name"])
        }
        answer_schema = body.get("response_format", {}).get("json_schema", {}).get("schema")
        self._has_answer_action = json_actions.FINAL_ANSWER_ACTION not in action_specs
        self._answer_is_text = answer_schema is None
        if self._has_answer_action and not is_forced:
            action_specs = json_actions.add_answer_action(
                action_specs, answer_schema or output_schema.get_output_schema(str).schema
            )
        body["messages"] = list(map(_convert_calls_to_actions, body["messages"]))
        self._add_instruction(json_actions.build_action_instruction(action_specs))
        body |= output_schema.build_response_format(
            json_actions.build_action_schema(action_specs), "schema"
        )
        self.notes.append("this server has no tool calls: asked for one JSON action")

    def _adapt_response_format(self) -> None:
        preset = self.preset
        output_format = self.body["response_format"]
        spec = output_format.get("json_schema") or {}
        mode = preset.typed_output
        if mode == "schema" and (not spec or (preset.strict_only and not spec.get("strict"))):
            mode = "json"
        if mode == "schema" and preset.schema_formats:
            spec = strict_schema.restrict_schema(spec, preset.schema_formats)
            self.body["response_format"] = output_format | {"json_schema": spec}
            if preset.strict_only and not spec.get("strict"):
                mode = "json"
        rejects_recursion = mode == "schema" and not preset.recursive_schemas
        if rejects_recursion and strict_schema.is_recursive(spec.get("schema", {})):
            mode = "json"
        if mode == "json" and not preset.json_mode:
            mode = "prompt"
        if mode == "schema" and spec and preset.schema_omit:
            spec = to_data(spec)
            for part in output_schema.iter_subschemas(spec.get("schema")):
                for keyword in preset.schema_omit:
                    part.pop(keyword, None)
            self.body["response_format"] = output_format | {"json_schema": spec}
        if mode == "schema" or (mode == "json" and not spec) or output_format.get("type") == "text":
            return
        del self.body["response_format"]
        self.body |= output_schema.build_response_format({}, mode)
        first_text = get_message_text(self.body["messages"][0])
        if output_schema.SCHEMA_INSTRUCTION_PREFIX not in first_text:
            instruction = "Reply with only a JSON object."
            if "schema" in spec:
                instruction = output_schema.build_schema_instruction(spec["schema"])
            self._add_instruction(instruction)
        mechanism = "JSON mode" if mode == "json" else "the prompt"
        self.notes.append(
            f"this server takes no such {output_format.get('type')}: asked through {mechanism}"
        )

    def _add_instruction(self, text: str) -> None:
        self.body["messages"] = build_conversation([text], [], self.body["messages"])

    def extend_for_reasoning(
        self, choice: dict[str, Any], usage: Usage | None
    ) -> Adaptation | None:
        """Return an adaptation with a higher output limit, or None if none is needed.

        It is needed if `choice` and `usage` show that reasoning consumed all output tokens.
        """
        can_extend = (
            self.adaptation.output_limit is None and self.output_limit < self._output_ceiling
        )
        if can_extend and _is_cut_off_in_reasoning(choice, usage):
            return replace(self.adaptation, output_limit=self._output_ceiling)
        return None

    def restore_choice(self, choice: dict[str, Any], usage: Usage | None) -> dict[str, Any]:
        """Return `choice`, whose call had `usage`, in the format of the original request."""
        if _is_cut_off_in_reasoning(choice, usage):
            self.notes.append("reasoning used all of the output tokens")
        if "stop" in self.adaptation.omitted:
            _apply_stop_sequences(choice, self.request["stop"])
        if self.request.get("tools") and "tools" not in self.body:
            message = choice["message"]
            cut_off = choice.get("finish_reason") == "length"
            match json_actions.parse_action(
                get_answer_text(message, cut_off),
                cut_off,
                self._has_answer_action and self._answer_is_text,
            ):
                case (json_actions.FINAL_ANSWER_ACTION, answer) if self._has_answer_action:
                    choice["message"] = message | {"content": answer}
                case (name, arguments):
                    call_id = compute_digest([len(self.request["messages"]), name, arguments], 9)
                    function = {"name": name, "arguments": arguments}
                    calls = [{"id": call_id, "type": "function", "function": function}]
                    choice["message"] = message | {"content": None, "tool_calls": calls}
                    choice["finish_reason"] = "tool_calls"
        return choice | {"adapted": self.notes} if self.notes else choice


def _is_cut_off_in_reasoning(choice: dict[str, Any], usage: Usage | None) -> bool:
    if choice.get("finish_reason") != "length":
        return False
    message = choice["message"]
    if message.get("tool_calls") or get_answer_text(message, cut_off=True).strip():
        return False
    has_reasoning = get_message_text(message).strip() or any(map(message.get, _REASONING_FIELDS))
    # Hidden reasoning that is not itemised shows only as output tokens with no text.
    return bool(has_reasoning or (usage and usage.output and not message.get("content")))


def _apply_stop_sequences(choice: dict[str, Any], stop: str | list[str]) -> None:
    text = get_message_text(choice["message"])
    sequences = [stop] if isinstance(stop, str) else stop
    positions = [text.index(sequence) for sequence in sequences if sequence and sequence in text]
    if positions:
        choice["message"] = choice["message"] | {"content": text[: min(positions)]}
        choice["finish_reason"] = "stop"


def _make_call_ids_unique(messages: list[Message]) -> list[Message]:
    """Rename each repeated tool call id, in its call and its result. Strict servers reject one."""
    ids = [call.get("id") for message in messages for call in message.get("tool_calls") or ()]
    if len(set(ids)) == len(ids):
        return messages
    seen_ids = set()
    unanswered_ids: dict[Any, list[Any]] = {}
    renamed = []
    for index, original in enumerate(messages):
        message = dict(original)
        if calls := message.get("tool_calls"):
            unanswered_ids = {}
            message["tool_calls"] = []
            for position, call in enumerate(calls):
                call_id = call.get("id")
                unique_id = compute_digest([index, position], 9) if call_id in seen_ids else call_id
                seen_ids.add(call_id)
                unanswered_ids.setdefault(call_id, []).append(unique_id)
                message["tool_calls"].append(call | {"id": unique_id})
        elif candidates := unanswered_ids.get(message.get("tool_call_id", "")):
            message["tool_call_id"] = candidates.pop(0)
        renamed.append(message)
    return renamed


def _convert_calls_to_actions(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": message.get("content") or ""}
    lines = []
    for _, name, arguments in responses_api.normalize_message(message)[1]:
        with suppress(ValueError, TypeError):
            arguments = json.loads(arguments)
        lines.append(json_actions.format_action(name, arguments))
    return {"role": "assistant", "content": "\n".join(lines)} if lines else message
