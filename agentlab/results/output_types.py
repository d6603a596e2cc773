"""The types that saving a value as JSON data removes, and restoring them for a grader.

A type tree is None for plain JSON data, a class's "module:qualified name", or a list with the
name of a container followed by the trees of its items. Items with equal trees share one. A float
that JSON cannot hold is its own text, such as "inf".
"""

import math
import sys
from collections import deque
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import cached_property, reduce
from itertools import cycle
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic import BaseModel, TypeAdapter

from agentlab.cases.case import Case
from agentlab.plain import to_data, to_json

TypeTree = Any
_JSON_SCALARS = frozenset({str, int, float, bool, type(None)})
_NON_FINITE_FLOATS = ("inf", "-inf", "nan")
_SEQUENCES = {container.__name__: container for container in (list, tuple, deque, set, frozenset)}
# A saved file names the classes to instantiate, so only classes that hold data are accepted.
_DATA_CLASSES = (
    *(BaseModel, Enum, tuple, int, float, bytes, Decimal, Fraction),
    *(date, time, timedelta, UUID, PurePath),
)


def describe_types(value: Any) -> TypeTree:
    """Return the type tree of `value`."""
    try:
        return _build_tree(value)
    except RecursionError:
        return None


def describe_case_types(case: Case) -> dict[str, TypeTree]:
    """Return the type trees of the fields of `case` that saving changes."""
    trees = {name: describe_types(getattr(case, name)) for name in ("input", "expected", "answers")}
    trees = {name: tree for name, tree in trees.items() if tree}
    if case.expected is None and "expected" in case.model_fields_set:
        trees["expected"] = None  # This distinguishes an expected None from no expected value.
    return trees


def _build_tree(value: Any) -> TypeTree:
    value_type = type(value)
    if isinstance(value, float) and not math.isfinite(value):
        return str(float(value))
    if value_type in _JSON_SCALARS:
        return None
    if isinstance(value, dict):
        name = "dict"
        children = [[_describe_key(key), _build_tree(item)] for key, item in value.items()]
        if not any(key or item for key, item in children):
            return None
    elif value_type in _SEQUENCES.values():
        name = value_type.__name__
        children = list(map(_build_tree, value))
        if value_type is list and not any(children):
            return None
    else:
        return _get_class_name(value_type)
    if all(child == children[0] for child in children):
        return [name, *children[:1]]
    # The items of a set are saved in another order.
    return [name] if isinstance(value, set | frozenset) else [name, *children]


def _describe_key(key: Any) -> str | None:
    return None if type(key) is str else _get_class_name(type(key))


def _get_class_name(value_type: type) -> str:
    return sys.intern(f"{value_type.__module__}:{value_type.__qualname__}")


class TypeRestorer:
    """Converts saved data back to the classes that this process has defined. It imports nothing."""

    def __init__(self) -> None:
        self._adapters: dict[str, TypeAdapter[Any] | None] = {}

    def restore_value(self, data: Any, tree: TypeTree, unrestored: dict[str, Any]) -> Any:
        """Return a copy of `data` with the types of `tree`.

        A part that cannot be restored stays as data, and is added to `unrestored` by class name.
        """
        if tree is None:
            return to_data(data)
        if tree in _NON_FINITE_FLOATS:
            return float(tree)
        if isinstance(tree, str):
            return self._restore_instance(data, tree, unrestored)
        name, *children = tree
        if name == "dict" and isinstance(data, dict):
            return {
                self._restore_key(key, key_tree, unrestored): self.restore_value(
                    item, item_tree, unrestored
                )
                for (key, item), (key_tree, item_tree) in zip(data.items(), cycle(children))
            }
        if name in _SEQUENCES and isinstance(data, list):
            pairs = zip(data, cycle(children or [None]))
            with suppress(TypeError):  # an unhashable item of a set
                return _SEQUENCES[name]([self.restore_value(*pair, unrestored) for pair in pairs])
        unrestored[name] = data
        return to_data(data)

    def _restore_key(self, key: str, name: str | None, unrestored: dict[str, Any]) -> Any:
        if name is None:
            return key
        if adapter := self._get_adapter(name):
            with suppress(ValueError):
                return adapter.validate_strings(key)
        unrestored[name] = key
        return key

    def _restore_instance(self, data: Any, name: str, unrestored: dict[str, Any]) -> Any:
        if adapter := self._get_adapter(name):
            with suppress(Exception):  # Validation runs the class's own code.
                value = adapter.validate_json(to_json(data), by_alias=True, by_name=True)
                if to_json(to_data(value)) == to_json(data):
                    return value
        unrestored[name] = data
        return to_data(data)

    def _get_adapter(self, name: str) -> TypeAdapter[Any] | None:
        if name not in self._adapters:
            self._adapters[name] = None
            found = self._find_class(name)
            if found and (is_dataclass(found) or issubclass(found, _DATA_CLASSES)):
                with suppress(Exception):  # pydantic has no schema for it
                    self._adapters[name] = TypeAdapter(found)
        return self._adapters[name]

    def _find_class(self, name: str) -> type | None:
        module_name, _, qualified_name = name.partition(":")
        with suppress(KeyError, TypeError):
            found: Any = reduce(
                lambda scope, part: vars(scope)[part],
                qualified_name.split("."),
                sys.modules[module_name],
            )
            if isinstance(found, type):
                return found
        return self._live_classes.get(name)

    @cached_property
    def _live_classes(self) -> dict[str, type]:
        """Every class by name, for those defined inside a function. The last definition wins."""
        classes: list[type] = [object]
        seen = {id(object)}
        for parent in classes:
            children: list[type] = type.__subclasses__(parent)
            for child in children:
                if id(child) not in seen:
                    seen.add(id(child))
                    classes.append(child)
        return {_get_class_name(c): c for c in classes if hasattr(c, "__module__")}
