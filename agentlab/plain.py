"""Conversion of any value to JSON data, text or a short digest."""

import hashlib
import json
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import partial
from itertools import islice
from types import FunctionType
from typing import Any

from pydantic import BaseModel, RootModel
from pydantic_core import to_jsonable_python

from agentlab.structure import Node, format_repr, get_fields, hash_structure
from agentlab.structure import are_equal as are_equal

_SCALARS = frozenset({str, int, float, bool, type(None)})
_DEFAULT_DTYPES = re.compile(r"int64|float64|bool|object|str|<U\d+|datetime64.*")
_MAX_CONSUMED_ITEMS = 1_000_000


class IteratorTooLongError(ValueError):
    """An iterator that is being consumed has more than `_MAX_CONSUMED_ITEMS` items."""


def to_data(value: Any, *, consume: bool = False) -> Any:
    """Return `value` as JSON data. The result is lossy: compare values with `are_equal`.

    Args:
        value: Any value. It is not changed: an iterator or a file becomes a placeholder string.
        consume: Read each iterator into a list. Use this only if the data replaces `value`.
    """
    try:
        prepared = _prepare(value, consume, [])
        return to_jsonable_python(prepared, fallback=_FALLBACKS[consume])
    except IteratorTooLongError:
        raise
    except (ValueError, TypeError, RecursionError):  # A cycle, a bad key or invalid Unicode.
        if isinstance(value, dict | list):  # `json` allows deeper nesting and any string.
            with suppress(ValueError, TypeError, RecursionError):
                return json.loads(to_json(value))
    except Exception:
        if consume:  # An error in a generator's body belongs to the caller.
            raise
    return format_repr(value).encode("ascii", "backslashreplace").decode()


def _prepare(value: Any, consume: bool, iterators: list[Any]) -> Any:
    """Return `value` with its sets sorted and its iterators replaced, or `value` if it has none.

    The order of a set differs between processes, and pydantic exhausts every iterator.
    Each replaced iterator is appended to `iterators`.
    """
    value_type = type(value)
    if value_type in _SCALARS:
        return value
    if isinstance(value, dict):
        changed = _prepare_parts(value, consume, iterators)
        return {**value, **changed} if changed else value
    if isinstance(value, list | tuple | deque):
        items = [_prepare(item, consume, iterators) for item in value]
        return value if all(a is b for a, b in zip(items, value, strict=True)) else items
    if isinstance(value, set | frozenset):
        items = [to_data(_prepare(item, consume, iterators)) for item in value]
        return sorted(items, key=lambda item: (len(repr(item)), repr(item)))
    if (field_values := get_fields(value)) is not None:
        return _prepare_record(value, field_values, consume, iterators)
    if hasattr(value_type, "__next__"):
        iterators.append(value)
        if consume:
            return _prepare(read_iterator(value), consume, iterators)
        return f"<{value_type.__name__}>"
    if isinstance(value, Enum):
        prepared = _prepare(value.value, consume, iterators)
        return value if prepared is value.value else prepared
    return value


def _prepare_parts(parts: dict[Any, Any], consume: bool, iterators: list[Any]) -> dict[Any, Any]:
    """Return only the entries of `parts` that `_prepare` changes."""
    return {
        key: new
        for key, old in parts.items()
        if type(old) not in _SCALARS and (new := _prepare(old, consume, iterators)) is not old
    }


def _prepare_record(value: Any, parts: dict[str, Any], consume: bool, iterators: list[Any]) -> Any:
    iterator_count = len(iterators)
    changed = _prepare_parts(parts, consume, iterators)
    is_model = isinstance(value, BaseModel)
    if is_model and type(value).model_computed_fields:
        # A computed field can read a private iterator, or return a new one.
        _prepare_parts(value.__pydantic_private__ or {}, False, iterators)
        if len(iterators) == iterator_count:
            computed = {name: getattr(value, name) for name in type(value).model_computed_fields}
            changed |= _prepare_parts(computed, consume, iterators)
    if isinstance(value, RootModel) and "root" in changed:
        return changed["root"]
    if len(iterators) > iterator_count:  # The serializer of the class would consume them.
        declared = getattr(type(value), "__pydantic_fields__", {})
        excluded = {name for name, field in declared.items() if field.exclude}
        return {key: item for key, item in (parts | changed).items() if key not in excluded}
    if not changed:
        return value
    serialized = to_jsonable_python(value, by_alias=False, fallback=_FALLBACKS[consume])
    return {key: changed.get(key, old) for key, old in serialized.items()}


def read_iterator(iterator: Iterator[Any]) -> list[Any]:
    """Return the items of `iterator`, or raise an error if it exceeds `_MAX_CONSUMED_ITEMS`."""
    items = list(islice(iterator, _MAX_CONSUMED_ITEMS + 1))
    if len(items) > _MAX_CONSUMED_ITEMS:
        raise IteratorTooLongError(
            f"Expected at most {_MAX_CONSUMED_ITEMS:,} items; {type(iterator).__name__} has more."
        )
    return items


def _convert_unknown(consume: bool, value: Any) -> Any:
    """Convert a `value` whose type pydantic does not know."""
    value_type = type(value)
    if hasattr(value_type, "iloc"):  # pandas, whose repr omits rows
        value = value.astype(object).where(value.notna(), None)
        if value.ndim == 1:
            converted = value.to_dict()
        else:
            numbered = value.index.name is None and value.index.dtype.kind == "i"
            converted = value.reset_index(drop=numbered).to_dict("records")
    elif hasattr(value_type, "tolist"):  # NumPy
        converted = value.tolist()
    elif hasattr(value_type, "keys"):  # such as a database row
        converted = dict(value)
    else:
        return format_repr(value)
    return _prepare(converted, consume, [])


_FALLBACKS = {consume: partial(_convert_unknown, consume) for consume in (False, True)}

# Created once, because `json.dumps` with options creates an encoder on every call.
to_json = json.JSONEncoder(default=to_data).encode
_encode_readable = json.JSONEncoder(ensure_ascii=False).encode
_encode_compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def to_text(value: Any) -> str:
    """Return `value` as text for a model or a person. An iterator in it is consumed."""
    return value if isinstance(value, str) else _encode_readable(to_data(value, consume=True))


def to_json_line(data: Any) -> bytes:
    """Return the JSON `data` as one compact UTF-8 line."""
    return _encode_compact(data).encode(errors="backslashreplace") + b"\n"


def compute_digest(data: Any, length: int = 16) -> str:
    """Return the first `length` hex digits of the SHA-256 hash of `data` as JSON.

    Keys keep their order, because the order of a schema's fields changes a model's reply.
    """
    return hashlib.sha256(to_json(data).encode()).hexdigest()[:length]


def digest_value(value: Any, length: int = 16) -> str:
    """Return a digest of all the state of `value` that is the same in every process.

    Where `to_data` omits no state, this is `compute_digest(to_data(value), length)`, as in
    released files.
    """
    with suppress(Exception):
        if _is_json(value):
            return compute_digest(value, length)
    is_lossless = True

    def check_node(item: Any, node: Node) -> None:
        nonlocal is_lossless
        if is_lossless:
            is_lossless = False
            with suppress(Exception):
                is_lossless = _is_lossless(item, node)

    exact_hash = hash_structure(value, check_node)
    if is_lossless:
        with suppress(Exception):
            prepared = _prepare(value, False, [])
            return compute_digest(to_jsonable_python(prepared, fallback=_FALLBACKS[False]), length)
    return exact_hash[:length]


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    if type(value) in (list, tuple):
        return all(map(_is_json, value))
    return type(value) in _SCALARS


def _is_lossless(value: Any, node: Node) -> bool:
    """Return whether `to_data` keeps the state of `value`, given that it keeps its children's."""
    serialize = partial(to_jsonable_python, by_alias=False, fallback=_FALLBACKS[False])
    if node.kind in ("atom", "sequence", "set"):
        return True
    if node.kind == "mapping":  # The keys 1 and "1" are the same in JSON.
        keys = node.children[::2]
        return len(serialize(dict.fromkeys(keys))) == len(keys)
    if node.kind == "record":  # A field can be excluded, masked or cut to its declared class.
        field_values, hidden_state = node.children
        data = {"root": serialize(value)} if isinstance(value, RootModel) else serialize(value)
        serialized_fields = {name: data[name] for name in field_values}
        return not hidden_state and to_json(serialized_fields) == to_json(serialize(field_values))
    if node.kind == "array":
        return bool(value.size and _DEFAULT_DTYPES.fullmatch(str(value.dtype)))
    if node.kind == "frame":
        if value.ndim == 1:
            keeps_labels = value.index.is_unique
        else:
            is_numbered = value.index.name is None and value.index.dtype.kind == "i"
            keeps_index = not is_numbered or value.index.tolist() == list(range(len(value)))
            keeps_labels = keeps_index and value.columns.is_unique
        has_default_dtypes = all(map(_DEFAULT_DTYPES.fullmatch, node.children[0]))
        return bool(value.size and keeps_labels and has_default_dtypes)
    if isinstance(value, FunctionType):  # The name does not identify a lambda or a closure.
        return "<" not in value.__qualname__
    return node.label == "Index" or (node.kind == "object" and _is_state_in_repr(value, node))


def _is_state_in_repr(value: Any, node: Node) -> bool:
    """Return whether the `repr` of a plain instance shows each attribute, in order."""
    if not node.label.endswith(":__newobj__") or hasattr(type(value), "__next__"):
        return False
    arguments, state, items, pairs = node.children
    if len(arguments) > 1 or items or pairs or not _is_json(state):
        return False
    text = format_repr(value)
    position = text.find("(") + 1
    if state and not position:
        return False
    for attribute in vars(value).values():
        match = re.compile(rf"(?<![\w.-]){re.escape(repr(attribute))}(?![\w.])").search(
            text, position
        )
        if match is None:
            return False
        position = match.end()
    return not isinstance(state, tuple)  # A tuple holds the values of `__slots__`.
