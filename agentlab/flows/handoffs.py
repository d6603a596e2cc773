"""Validation of a hand-off that parses built-in data and never converts an unrelated class."""

from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass
from datetime import date
from enum import Enum
from numbers import Number
from typing import Any, cast, get_args

from pydantic import BaseModel, RootModel, ValidationError

from agentlab.flows.type_hints import get_class_key, is_related
from agentlab.models.structured_output import format_validation_errors
from agentlab.structure import get_fields

_SEQUENCES = (list, tuple, deque)
_SETS = (set, frozenset)
_BUILT_IN = (str, bytes, int, float, dict, *_SEQUENCES, *_SETS)


class HandoffError(Exception):
    """The data of a hand-off does not have the type that the recipient declares."""


def validate_message(message_class: Any, fields: dict[str, Any], *, allow_extra_keys: bool) -> Any:
    """Return `fields` as an instance of `message_class`, or raise `HandoffError`.

    Args:
        message_class: A `Handoff` class.
        fields: The fields of the message, including `data`.
        allow_extra_keys: Whether a dict may have keys that the class it is parsed into lacks.
    """
    try:
        try:
            message = message_class.model_validate(fields, from_attributes=False)
        except ValidationError:
            classes: dict[str, Any] = {}
            _collect_classes(message_class, classes)
            updated = fields | {"data": _update_classes(fields["data"], classes)}
            message = message_class.model_validate(updated, from_attributes=False)
    except ValidationError as error:
        received = type(fields["data"]).__name__
        raise HandoffError(
            f"{format_validation_errors(error.errors())} (received {received})"
        ) from None
    _check_conversion(fields["data"], message.data, allow_extra_keys)
    return message


def _collect_classes(hint: Any, classes: dict[str, Any]) -> None:
    """Add each class that `hint` mentions, at any depth, to `classes`."""
    hints = list(get_args(hint))
    if hasattr(hint, "__value__"):  # A type alias, which may be recursive.
        if classes.setdefault(repr(hint), None) is None:
            classes[repr(hint)] = hint
            hints.append(hint.__value__)
    elif isinstance(hint, type) and get_class_key(hint) not in classes:
        classes[get_class_key(hint)] = hint
        if issubclass(hint, BaseModel):
            hints += [field.annotation for field in hint.model_fields.values()]
        else:
            hints += getattr(hint, "__annotations__", {}).values()
    for part in hints:
        _collect_classes(part, classes)


def _update_classes(value: Any, classes: dict[str, Any]) -> Any:
    """Return `value` with each instance of a redefined class rebuilt from its new definition.

    Running a notebook cell again defines a new class with the same module and name.
    """
    if type(value) is dict:
        return {
            _update_classes(key, classes): _update_classes(item, classes)
            for key, item in value.items()
        }
    if type(value) in (*_SEQUENCES, *_SETS):
        return type(value)(_update_classes(item, classes) for item in value)
    keys = map(get_class_key, type(value).__mro__)
    current = next((classes[key] for key in keys if key in classes), None)
    if current is None or isinstance(value, current):
        return value
    if isinstance(value, Enum):
        return getattr(current, "__members__", {}).get(value.name, value)
    field_values = _update_classes(get_fields(value), classes)
    if field_values is None:
        return value
    if issubclass(current, BaseModel):
        data = field_values["root"] if isinstance(value, RootModel) else field_values
        return current.model_validate(data, from_attributes=False, by_name=True)
    if is_dataclass(current) and field_values.keys() == current.__dataclass_fields__.keys():
        instance: Any = object.__new__(cast(type, current))
        for name, item in field_values.items():
            object.__setattr__(instance, name, item)
        return instance
    return value


def _check_conversion(sent: Any, received: Any, allow_extra_keys: bool) -> None:
    """Raise `HandoffError` if validation turned a part of `sent` into an unrelated class."""
    if sent is received:
        return
    if isinstance(received, RootModel) and not isinstance(sent, RootModel):
        _check_conversion(sent, received.root, allow_extra_keys)
        return
    if not _is_convertible(sent, received):
        raise HandoffError(f"Expected {type(received).__name__}; got {type(sent).__name__}.")
    for part, converted in _pair_parts(sent, received, allow_extra_keys):
        _check_conversion(part, converted, allow_extra_keys)


def _is_convertible(sent: Any, received: Any) -> bool:
    if isinstance(sent, bool):
        return isinstance(received, bool | Enum)
    if sent is None or type(sent) in _BUILT_IN or is_related(type(sent), type(received)):
        return True
    if isinstance(sent, Enum) or get_fields(sent) is not None:
        return False
    if isinstance(sent, Mapping):
        return True
    if isinstance(sent, Iterable):  # An array, a generator or a named tuple gives only its items.
        return type(received) in _BUILT_IN or hasattr(received, "__next__")
    is_scalar = isinstance(sent, Number | date) or type(sent).__module__ == "numpy"
    return is_scalar and isinstance(received, Number | date)


def _pair_parts(sent: Any, received: Any, allow_extra_keys: bool) -> Iterable[tuple[Any, Any]]:
    """Return each direct part of `sent` with the part of `received` that was made from it."""
    if isinstance(sent, _SEQUENCES + _SETS) and isinstance(received, _SEQUENCES):
        return zip(sent, received, strict=False)
    if isinstance(sent, _SEQUENCES + _SETS) and isinstance(received, _SETS):
        examples = {type(item): item for item in received}.values()
        return [
            (item, next(iter(examples)))
            for item in sent
            if examples and not any(_is_convertible(item, example) for example in examples)
        ]
    if not isinstance(sent, Mapping):
        return ()
    parts = received if isinstance(received, Mapping) else get_fields(received)
    if parts is None:
        return ()
    if isinstance(received, Mapping) and len(sent) == len(parts):
        is_reordered = sent.keys() == parts.keys() and list(sent) != list(parts)  # A TypedDict.
        if not is_reordered:
            return zip([*sent, *sent.values()], [*parts, *parts.values()], strict=True)
    used_names = getattr(received, "model_fields_set", parts.keys())
    extra_keys = [key for key in sent if key not in parts]
    aliased_count = sum(name not in sent for name in used_names)
    if not isinstance(received, BaseModel):
        aliased_count = 0
    if len(extra_keys) > aliased_count and not allow_extra_keys:
        raise HandoffError(f"{type(received).__name__} has no field for the keys {extra_keys}.")
    return [(item, parts[key]) for key, item in sent.items() if key in parts]
