"""Parsing of a typed value from a reply, with the repairs that need no further model call."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import ValidationError, ValidationInfo, ValidatorFunctionWrapHandler, WrapValidator
from pydantic_core import ErrorDetails

from agentlab.models.messages import strip_reasoning
from agentlab.models.output_schema import OutputSchema

# The maximum number of repeated requests for each `OutputParseError.kind`.
MAX_RETRIES_BY_ERROR = {"bad JSON": 2, "missing field": 1, "invalid value": 1}


class OutputParseError(Exception):
    """An invalid reply. `kind` is a key of `MAX_RETRIES_BY_ERROR`; its message is for the model."""

    def __init__(self, kind: str, problem: str, instruction: str) -> None:
        super().__init__(f"{problem}. {instruction}")
        self.kind = kind
        self.problem = problem


def _clamp_value(value: Any, validate: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
    try:
        return validate(value)
    except ValidationError as error:
        bounds = error.errors()[0].get("ctx", {})
        if (bound := bounds.get("ge", bounds.get("le"))) is None:
            raise
        if isinstance(info.context, list):
            info.context.append(f"clamped {info.field_name or 'value'} from {value} to {bound}")
        return validate(bound)


Clamp = WrapValidator(_clamp_value)
"""Opts a field in to clamping: `Annotated[int, Field(ge=1, le=5), Clamp]`."""


def parse_output(
    text: str, output_schema: OutputSchema, notes: list[str], cut_off: bool = False
) -> Any:
    """Return the value in `text` that matches `output_schema`, or raise OutputParseError.

    Repairs are appended to `notes`. `cut_off` is whether `text` is incomplete.
    """
    valid_results: list[tuple[Any, list[str]]] = []
    parse_errors = []
    for data, repairs in find_json_candidates(text, output_schema.wrapped, cut_off):
        try:
            value = validate_output(_unwrap_value(data, output_schema), output_schema, repairs)
        except OutputParseError as parse_error:
            parse_errors.append(parse_error)
        else:
            if all(value != other for other, _ in valid_results):
                valid_results.append((value, repairs))
    if len(valid_results) == 1:
        notes += valid_results[0][1]
        return valid_results[0][0]
    if valid_results:
        raise OutputParseError(
            "bad JSON", "Your reply holds several answers", "Send one JSON object."
        )
    if parse_errors:
        raise parse_errors[-1]
    problem = "was cut off. Be brief" if cut_off else "is not valid JSON"
    raise OutputParseError("bad JSON", f"Your reply {problem}", "Send only the JSON object.")


def _reject_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_reject_constant, strict=False)
_FENCE = re.compile(r"\A```\w*\s*\n|\s*```\Z")
_FENCE_LINE = re.compile(r"^[ \t]*```\w*[ \t]*\r?$|```json\b", re.MULTILINE)
# The start of JSON, valid or not: also with single quotes, unquoted keys or a comment.
_JSON_START = re.compile(
    r"""\{\s*(?:["'“](?!\s)|[{}\[/#]|\.\.\.|[\w-]+(?: [\w-]+)?"?\s*[:=])"""
    r"""|\[\s*(?:["'“{}\[\]\d/#.-]|\w+\s*[,\]])"""
)
_BRACKET_OR_STRING = re.compile(r'[{}\[\]]|"(?:[^"\\]|\\.)*+"', re.DOTALL)


def find_json_candidates(
    text: str, allow_arrays: bool, cut_off: bool
) -> Iterator[tuple[Any, list[str]]]:
    """Yield `text` decoded as JSON, or else each outermost JSON value in it, with repair notes.

    `allow_arrays` is whether to search for arrays of any type, in addition to objects and arrays of
    objects. `cut_off` is whether `text` is incomplete.
    """
    text = text.strip()
    answer = strip_reasoning(text, cut_off=True)
    unfenced = _FENCE.sub("", answer)
    # A number that was cut off is still valid JSON.
    if not cut_off or unfenced.endswith(("}", "]")):
        with suppress(ValueError, RecursionError):
            yield _DECODER.decode(unfenced), [] if unfenced == text else ["unwrapped the JSON"]
            return
    if cut_off:
        return
    start_pattern = re.compile(r"[{\[]" if allow_arrays else r"\{|\[\s*\{")
    # A fence delimits its content, whatever brackets and quotes the surrounding prose has.
    candidates = list(_scan_json(unfenced, start_pattern))
    if not candidates:
        for block in _FENCE_LINE.split(answer)[1::2]:
            candidates += _scan_json(block, start_pattern)
    yield from candidates


def _scan_json(text: str, start_pattern: re.Pattern[str]) -> Iterator[tuple[Any, list[str]]]:
    position = 0
    while start := start_pattern.search(text, position):
        if not _JSON_START.match(text, start.start()):  # A bracket in prose.
            position = start.start() + 1
            continue
        # Skip the whole value, so that a part of invalid JSON is never taken for the answer.
        depth = 0
        position = len(text)
        for token in _BRACKET_OR_STRING.finditer(text, start.start()):
            depth += {"{": 1, "[": 1, "}": -1, "]": -1}.get(token[0], 0)
            if not depth:
                position = token.end()
                break
        with suppress(ValueError, RecursionError):
            yield _DECODER.decode(text[start.start() : position]), ["unwrapped the JSON"]


def _unwrap_value(data: Any, output_schema: OutputSchema) -> Any:
    fields = output_schema.schema.get("properties", {})
    match data:  # a model that was shown the schema may write its values into a copy of it
        case {"properties": dict(inner)} if fields and not data.keys() & fields.keys():
            if all(value != fields.get(name) for name, value in inner.items()):
                data = inner
    if output_schema.wrapped and isinstance(data, dict):
        if "value" in data:
            return data["value"]
        if len(data) == 1:
            ((key, single_value),) = data.items()
            expects_list = output_schema.schema["properties"]["value"].get("type") == "array"
            if key in ("answer", "result", "output") or (
                expects_list and isinstance(single_value, list)
            ):
                return single_value
    return data


def validate_output(data: Any, output_schema: OutputSchema, notes: list[str]) -> Any:
    """Return `data` validated against `output_schema`, or raise OutputParseError.

    Each coerced or clamped value is reported in `notes`.
    """
    root = [data]
    for is_last_attempt in (False, False, True):
        clamped: list[str] = []
        try:
            value = output_schema.adapter.validate_json(json.dumps(root[0]), context=clamped)
        except ValidationError as error:
            errors = error.errors()
            if is_last_attempt:
                break
            coerced = [_coerce_value(root, error_details, notes) for error_details in errors]
            if not any(coerced):
                break
        else:
            notes += clamped
            return value
    raise OutputParseError(
        "missing field"
        if any(error_details["type"] == "missing" for error_details in errors)
        else "invalid value",
        format_validation_errors(errors),
        "Send the whole JSON object again.",
    )


def format_validation_errors(errors: list[ErrorDetails]) -> str:
    """Return the first eight pydantic `errors` as "location: message" pairs."""
    return "; ".join(
        f"{_format_location(error_details)}: {error_details['msg']}" for error_details in errors[:8]
    )


def _format_location(error_details: ErrorDetails) -> str:
    return ".".join(map(str, error_details["loc"])) or "value"


def _coerce_value(root: list[Any], error_details: ErrorDetails, notes: list[str]) -> bool:
    """Convert the value that pydantic rejected, if it is unambiguous. Return whether it was."""
    kind = error_details["type"]
    old_value = error_details["input"]
    new_value: Any = None
    if kind == "string_type" and type(old_value) in (int, float):
        new_value = str(old_value)
    elif kind == "list_type" and isinstance(old_value, str) and old_value.startswith("["):
        with suppress(ValueError):
            new_value = _DECODER.decode(old_value)
    elif kind == "list_type" and _is_single_item(old_value):
        new_value = [old_value]
    elif kind in ("int_parsing", "float_parsing", "decimal_parsing") and isinstance(old_value, str):
        number = re.fullmatch(r"[$€£¥]?\s*(-?(?:\d+|[1-9]\d{0,2}(?:,\d{3})+)(?:\.\d+)?)", old_value)
        new_value = number and number[1].replace(",", "")
    elif kind in ("literal_error", "enum") and isinstance(old_value, str):
        options = re.findall(r"'([^']*)'", error_details["ctx"]["expected"])
        matches = [
            option for option in options if option.casefold() == old_value.strip().casefold()
        ]
        new_value = matches[0] if len(matches) == 1 else None
    if new_value is None or not set_error_value(root, error_details, new_value):
        return False
    notes.append(f"coerced {_format_location(error_details)} from {old_value!r} to {new_value!r}")
    return True


def _is_single_item(value: object) -> bool:
    if isinstance(value, dict):
        return bool(value) and not any(isinstance(part, list) for part in value.values())
    if isinstance(value, str):
        return bool(value.strip()) and "," not in value
    return value is not None


def set_error_value(root: list[Any], error_details: ErrorDetails, new_value: Any) -> bool:
    """Set the location of `error_details` in `root[0]` to `new_value`. Return whether it exists."""
    container: Any = root
    *path, last = (0, *error_details["loc"])
    try:
        for key in path:
            container = container[key]
        if container[last] != error_details["input"]:
            return False
    except (LookupError, TypeError):  # The location names a union member, not a field.
        return False
    container[last] = new_value
    return True
