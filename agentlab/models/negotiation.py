"""Inference, from a server's rejection, of how to send a request that it accepts."""

import re
from dataclasses import replace
from typing import Any

from agentlab.models import strict_schema
from agentlab.models.failures import FailureKind, ProviderError
from agentlab.models.presets import Preset, get_preset
from agentlab.models.request_adapter import NO_ADAPTATION, Adaptation, AdaptedRequest

_UNSUPPORTED = (
    r"not? (?:\w+ )?support|unsupported|not available|unrecognized|not permitted"
    r"|unknown (?:variant|field|param|name)"
)
_UNSUPPORTED_FEATURE = re.compile(
    rf"(?i){_UNSUPPORTED}|unavailable|must be (?:one of|either)|input should be|requires --"
    r"|no endpoints found"
)
_UNSUPPORTED_PARAMETER = re.compile(rf"(?i){_UNSUPPORTED}|deprecated|only .{{,20}}(support|allow)")
# One variant's invalid schema must not change the requests of the others.
_ABOUT_THIS_SCHEMA = re.compile(r"(?i)invalid schema|propert(y|ies)|keyword|circular|recursi")
# Parameters without which a request still asks for the same task. `stop` is applied to the reply.
_OPTIONAL_PARAMETERS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "top_logprobs",
    "logprobs",
    "parallel_tool_calls",
    "reasoning_effort",
    "verbosity",
    "prompt_cache_key",
    "safety_identifier",
    "stop",
)
_OUTPUT_LIMIT = re.compile(r"(?i)max_\w*tokens|in the (completion|output)|(output|completion) tok")
_EXCEEDED = re.compile(r"(?i)too large|at most|less than|exceed|range|maximum|<=|>|greater than m")
_CONTEXT_SIZE = re.compile(
    r"(?i)(?:context (?:length|size) (?:is|of)|\+ \S+ (?:must be <=|>)) (\d+)"
)
_PROMPT_SIZE = re.compile(
    r"(?i)(?<!least )\b(\d+) (?:(?:tokens )?(?:in|from) (?:the|your) (?:messages|prompt|input)"
    r"|`?inputs?`? tokens|of text input|\+ \d)"
)
_MAX_OUTPUT_SIZE = re.compile(r"(?i)(?:at most|equal to|<=|\d >|\[1,) ?`?(\d+)")


class AdaptationCache:
    """The adaptations of `preset` that a server has accepted, for reuse by later calls."""

    def __init__(self, preset: Preset) -> None:
        self.preset = preset
        # Support for one parameter can depend on another, such as `reasoning_effort`.
        self._omitted_by_settings: dict[str, tuple[str, ...]] = {}

    def get_initial_adaptation(self, request: dict[str, Any]) -> Adaptation:
        """Return the adaptation for the first attempt at `request`."""
        if not self._omitted_by_settings:
            return NO_ADAPTATION
        return Adaptation(omitted=self._omitted_by_settings.get(_get_settings_key(request), ()))

    def save_adaptation(self, request: dict[str, Any], adaptation: Adaptation) -> None:
        """Keep the parts of the successful `adaptation` that are not specific to `request`."""
        if adaptation.omitted:
            self._omitted_by_settings[_get_settings_key(request)] = adaptation.omitted
        # A rejection of tools together with a format says nothing about either alone.
        if adaptation.preset and not (request.get("tools") and request.get("response_format")):
            self.preset = replace(self.preset, **adaptation.preset)


def _get_settings_key(request: dict[str, Any]) -> str:
    names = ("temperature", "top_p", "reasoning_effort", "reasoning", "thinking", "responses")
    present = [name for name in (*_OPTIONAL_PARAMETERS, "tools") if name in request]
    return repr((present, [request.get(name) for name in names]))


def infer_adaptation(
    error: ProviderError, kind: FailureKind, adapted: AdaptedRequest
) -> Adaptation | None:
    """Return a new adaptation of `adapted` that may avoid `error` of `kind`, or None."""
    if error.http_status not in (200, 400, 404, 422, 500, 501):
        return None
    current = adapted.adaptation
    overrides = None
    if kind in (FailureKind.BAD_REQUEST, FailureKind.TRANSIENT, FailureKind.WRONG_PATH):
        overrides = _infer_preset_overrides(error.message, adapted)
    if overrides and not overrides.keys() <= current.preset.keys() and error.http_status != 200:
        return replace(current, preset=current.preset | overrides)
    if kind not in (FailureKind.BAD_REQUEST, FailureKind.CONTEXT_OVERFLOW):
        return None
    if (limit := _infer_output_limit(error.message, adapted)) is not None:
        return replace(current, output_limit=limit)
    if name := _find_unsupported_parameter(error, adapted):
        return replace(current, omitted=(*current.omitted, name))
    if overrides := _infer_schema_overrides(error.message, adapted):
        return replace(current, schema_preset=current.schema_preset | overrides)
    return None


def _infer_preset_overrides(message: str, adapted: AdaptedRequest) -> dict[str, Any] | None:
    """Return the feature that `message` says the server lacks, as changes to its preset."""
    body = adapted.body
    preset = adapted.preset
    if "v1/responses" in message and adapted.path != "/responses":
        return {"api": "responses"}
    if not _UNSUPPORTED_FEATURE.search(message) or _ABOUT_THIS_SCHEMA.search(message):
        return None
    if "max_completion_tokens" in message and "max_tokens" in body:
        return {"max_tokens_field": "max_completion_tokens"}
    if message.endswith("max_completion_tokens") and preset.max_tokens_field != "max_tokens":
        return {"max_tokens_field": "max_tokens"}
    if "stream_options" in message and "stream_options" in body:
        return {"omit": [*preset.omit, "stream_options"]}
    output_format = body.get("response_format") or body.get("text", {}).get("format")
    if output_format and re.search(
        r"(?i)response.(format|mime)|json.(schema|object|mode)", message
    ):
        is_schema = output_format.get("type") == "json_schema"
        return {"typed_output": "json"} if is_schema else {"json_mode": False}
    tools = body.get("tools")
    if not tools or any(tool.get("type") != "function" for tool in tools):
        return None  # A tool that runs on the server has no substitute.
    if re.search(r"(?i)tool.choice", message):
        is_forced = body.get("tool_choice", "auto") not in ("auto", "none")
        return {"forced_tools" if is_forced else "native_tools": False}
    if re.search(r"(?i)\b(tools|(tool|function) (call|use))", message):
        return {"native_tools": False}
    return None


def _infer_output_limit(message: str, adapted: AdaptedRequest) -> int | None:
    """Return a lower output limit that fits the model, or 0 to let the server choose one."""
    limit = adapted.output_limit
    if not (limit and _OUTPUT_LIMIT.search(message) and _EXCEEDED.search(message)):
        return None
    context_size = _CONTEXT_SIZE.search(message)
    prompt_size = _PROMPT_SIZE.search(message)
    if context_size and prompt_size:
        available = int(context_size[1]) - int(prompt_size[1])
    elif context_size:
        return 0
    elif maximum := _MAX_OUTPUT_SIZE.search(message):
        available = int(maximum[1])
    else:
        return None
    return available if 0 < available < limit else None


def _find_unsupported_parameter(error: ProviderError, adapted: AdaptedRequest) -> str | None:
    if not _UNSUPPORTED_PARAMETER.search(error.message):
        return None
    # Another value of these would be accepted, and their defaults mean something different.
    is_about_value = error.code == "unsupported_value" or "value" in error.message.lower()
    required = ("reasoning_effort", "verbosity") if is_about_value else ()
    for name in _OPTIONAL_PARAMETERS:
        if name not in adapted.request or name in (*adapted.adaptation.omitted, *required):
            continue
        if re.search(rf"\b{name.replace('_', '[_.]')}\b", error.param or error.message):
            return name
    return None


def _infer_schema_overrides(message: str, adapted: AdaptedRequest) -> dict[str, Any] | None:
    """Return preset changes for a rejected schema that has features outside strict mode."""
    output_format = adapted.request.get("response_format") or {}
    schema = (output_format.get("json_schema") or {}).get("schema")
    if not schema or not re.search(r"(?i)schema|response.format", message):
        return None
    if adapted.preset.recursive_schemas and strict_schema.is_recursive(schema):
        return {"recursive_schemas": False}
    if not adapted.preset.schema_formats:
        formats = get_preset("openai").schema_formats
        json_schema = output_format["json_schema"]
        if strict_schema.restrict_schema(json_schema, formats) != json_schema:
            return {"schema_formats": formats}
    return None
