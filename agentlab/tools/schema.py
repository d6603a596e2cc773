"""Tool signatures, built from type hints and a docstring or from a JSON Schema."""

import copy
import inspect
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from functools import lru_cache, partial
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import docstring_parser
from docstring_parser.google import GoogleParser, Section, SectionType
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PydanticUserError,
    TypeAdapter,
    ValidationError,
    create_model,
)
from pydantic.fields import FieldInfo
from pydantic_core import InitErrorDetails, PydanticCustomError

from agentlab.callables import is_run_parameter
from agentlab.errors import UsageError
from agentlab.models.output_schema import Schema, remove_titles
from agentlab.tools.wrappers import iter_wrapped_functions

IDEMPOTENCY_KEY_PARAMETER = "idempotency_key"  # Supplied by agentlab, and omitted from schemas.
_USE_FUNCTION_DEFAULT = object()
_STATIC_HINTS = (str, int, float, bool, list, dict, None, NoneType, Any, inspect.Parameter.empty)
_MAX_DECODING_DEPTH = 4
_KEYWORD_SECTIONS = (
    "Keyword Args",
    "Keyword Arguments",
    "Keyword Parameters",
    "Kwargs",
    "Other Args",
    "Other Arguments",
    "Other Parameters",
    "Optional Args",
    "Optional Arguments",
)


class InvalidSchemaError(UsageError):
    """A tool's `parameters` is not a valid JSON Schema."""


@dataclass(frozen=True)
class Signature:
    """The interface of a tool.

    Args:
        description: The description that is sent to the model.
        parameters: The JSON Schema of the arguments.
        parse_arguments: Maps JSON text and a validation context to keyword arguments, or raises
            ValidationError.
        return_adapter: The validator of the return type, if there is one.
        run_parameter: The name of the parameter that receives the `Run`, if there is one.
        takes_key: Whether the function has an `idempotency_key` parameter.
    """

    description: str
    parameters: Schema
    parse_arguments: Callable[[str, Any], dict[str, Any]]
    return_adapter: TypeAdapter[Any] | None = None
    run_parameter: str | None = None
    takes_key: bool = False

    @property
    def takes_run(self) -> bool:
        """Whether the function receives the `Run`."""
        return self.run_parameter is not None


def build_signature_from_hints(
    function: Callable[..., Any], name: str, docstring: str
) -> Signature:
    """Return the signature of the tool `name` from the hints of `function` and `docstring`."""
    # Keywords that a partial binds, at any wrapping depth, are hidden from the model.
    bound_names = {
        key
        for part in iter_wrapped_functions(function)
        if isinstance(part, partial)
        for key in part.keywords
    }
    try:
        function_signature = inspect.signature(function, eval_str=True)
    except NameError as error:
        raise UsageError(f"Tool {name} has a hint that cannot be resolved: {error}") from None
    declared = function_signature.parameters.values()
    unbound = tuple(
        p.replace(default=_mask_default(p.default)) for p in declared if p.name not in bound_names
    )
    # Cached, since variants recreate their tools in every trial and pydantic models build slowly.
    # The repr distinguishes defaults that compare equal, such as 1 and True.
    key = (name, docstring, unbound, function_signature.return_annotation, repr(unbound))
    hints = [function_signature.return_annotation, *(parameter.annotation for parameter in unbound)]
    if not all(map(_has_static_schema, hints)) or any(
        isinstance(p.default, FieldInfo) for p in unbound
    ):
        return _build_signature.__wrapped__(*key)
    cached = _build_signature(*key)
    return replace(cached, parameters=copy.deepcopy(cached.parameters))


def _has_static_schema(hint: Any) -> bool:
    """Return whether the schema of `hint` is constant. That of a model or `Field` can change."""
    origin = get_origin(hint)
    parts = get_args(hint)
    if origin in (list, dict, tuple, set, Union, UnionType):
        return all(map(_has_static_schema, parts))
    if origin is Literal:
        return all(type(part) in (str, int, bool) for part in parts)
    return any(hint is plain for plain in _STATIC_HINTS)


@lru_cache(maxsize=1024)
def _build_signature(
    name: str,
    docstring: str,
    declared: tuple[inspect.Parameter, ...],
    return_hint: Any,
    _parameters_repr: str,
) -> Signature:
    description, parameter_descriptions = _read_docstring(docstring)
    unbound = {parameter.name: parameter for parameter in declared}
    run_parameter = next((item.name for item in declared if is_run_parameter(item)), None)
    fields: dict[str, Any] = {}
    for key, parameter in unbound.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise UsageError(
                f"Tool {name}: a model can only pass named arguments, not {parameter}. "
                "A decorator needs functools.wraps."
            )
        if key in (IDEMPOTENCY_KEY_PARAMETER, run_parameter):
            continue
        hint = Any if parameter.annotation is parameter.empty else parameter.annotation
        field_options = (
            {"description": parameter_descriptions[key]} if key in parameter_descriptions else {}
        )
        # Use an alias, since names such as `schema` or `_id` cannot be pydantic fields.
        fields[f"field_{len(fields)}"] = (
            Annotated[hint, Field(alias=key, **field_options)],  # type: ignore[call-overload]
            _to_field_default(parameter.default),
        )
    try:
        arguments = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
        parameters = remove_titles(arguments.model_json_schema())
    except PydanticUserError as error:
        problem = f"Tool {name} takes a type that JSON cannot hold: {error.message}"
        raise UsageError(problem) from None
    parse_arguments = partial(_parse_keyword_arguments, arguments)
    return_adapter = _create_adapter(return_hint)
    return Signature(
        description,
        parameters,
        parse_arguments,
        return_adapter,
        run_parameter,
        IDEMPOTENCY_KEY_PARAMETER in unbound,
    )


def _parse_keyword_arguments(arguments: type[BaseModel], text: str, context: Any) -> dict[str, Any]:
    validated = arguments.model_validate_json(text, context=context)
    values = {
        field.alias or key: getattr(validated, key) for key, field in arguments.model_fields.items()
    }
    return {key: value for key, value in values.items() if value is not _USE_FUNCTION_DEFAULT}


def _mask_default(default: Any) -> Any:
    """Return `default` if a schema may show it, or else `_USE_FUNCTION_DEFAULT`."""
    is_plain = isinstance(default, str | int | float | Enum | FieldInfo | None)
    return default if is_plain or default is inspect.Parameter.empty else _USE_FUNCTION_DEFAULT


def _to_field_default(value: Any) -> Any:
    if value is _USE_FUNCTION_DEFAULT:
        return Field(default_factory=lambda: _USE_FUNCTION_DEFAULT)  # Pydantic copies defaults.
    return ... if value is inspect.Parameter.empty else value


def _create_adapter(hint: Any) -> TypeAdapter[Any] | None:
    if hint is not inspect.Signature.empty:
        with suppress(PydanticUserError):  # Pydantic has no schema for the type.
            return TypeAdapter(hint)
    return None


def build_signature_from_schema(parameters: Schema, name: str, docstring: str) -> Signature:
    """Return the signature of the tool `name` from the schema `parameters` and `docstring`."""
    import jsonschema

    from agentlab.tools.patterns import create_validator

    try:
        validator = create_validator(parameters)
    except jsonschema.SchemaError as error:
        problem = f"Tool {name} has no valid JSON Schema: {error.message}"
        raise InvalidSchemaError(problem) from None
    object_adapter = TypeAdapter(dict[str, Any])

    def parse_arguments(text: str, _: Any) -> dict[str, Any]:
        arguments = object_adapter.validate_json(text)
        errors: list[InitErrorDetails] = [
            {
                "type": PydanticCustomError("schema", "{problem}", {"problem": detail.message}),
                "loc": tuple(detail.absolute_path),
                "input": detail.instance,
            }
            for detail in validator.iter_errors(arguments)
        ]
        if errors:
            raise ValidationError.from_exception_data(name, errors)
        return arguments

    return Signature(_read_docstring(docstring)[0], copy.deepcopy(parameters), parse_arguments)


def decode_arguments(signature: Signature, text: str) -> str:
    """Decode the lists and objects that `text` holds as JSON strings.

    Returns `text` unchanged unless decoding makes the arguments valid for `signature`.
    """
    decoded = text
    with suppress(ValueError, RecursionError):
        root = [json.loads(text)]
        for _ in range(_MAX_DECODING_DEPTH):
            try:
                signature.parse_arguments(decoded, None)
                return decoded
            except ValidationError as error:
                changes = [_decode_value(root, (0, *detail["loc"])) for detail in error.errors()]
            if not any(changes):
                break
            decoded = json.dumps(root[0])
    return text


def _decode_value(container: Any, path: tuple[Any, ...]) -> bool:
    """Decode the string at `path` in place, and return whether it held a list, object or null."""
    for key in path:
        try:
            value = container[key]
        except (LookupError, TypeError):  # `key` names a member of a union.
            continue
        if isinstance(value, str):
            with suppress(ValueError):
                decoded = json.loads(value)
                if isinstance(decoded, list | dict | None):
                    container[key] = decoded
                    return True
            return False
        container = value
    return False


def _read_keyword_sections(text: str) -> dict[str, str]:
    parser = GoogleParser([Section(t, "param", SectionType.MULTIPLE) for t in _KEYWORD_SECTIONS])
    with suppress(docstring_parser.ParseError):
        parameters = parser.parse(text).params
        return {item.arg_name: item.description for item in parameters if item.description}
    return {}


@lru_cache(maxsize=1024)
def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """Return the tool description and the parameter descriptions in the docstring `text`."""
    parsed = docstring_parser.parse(text)
    parameter_descriptions = {
        param.arg_name: param.description for param in parsed.params if param.description
    }
    description = (parsed.description or "").strip()
    for name, help_text in _read_keyword_sections(text).items():
        if help_text.splitlines()[0] not in description:  # Otherwise the model already sees it.
            parameter_descriptions.setdefault(name, help_text)
    # The parser drops a paragraph that follows the sections, such as when not to use the tool.
    prose = [
        part
        for part in text.split("\n\n")
        if not re.search(r"^[\s:@]|:$|^-{3}", part, re.MULTILINE)
    ]
    paragraphs = [description, *(part for part in prose if part not in description)]
    return "\n\n".join(filter(None, paragraphs)), parameter_descriptions
