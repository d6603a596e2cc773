"""A digest of a callable's code and of the values that it captures."""

import ast
import dis
import inspect
import linecache
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache, partial
from pathlib import PurePath
from re import Pattern
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from agentlab.fingerprint import (
    compute_fingerprint,
    get_source,
    is_user_file,
    is_user_function,
    walk_code,
)
from agentlab.plain import compute_digest, digest_value
from agentlab.tools import Tool, Tools

_MUTATING_METHODS = frozenset(
    {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "subtract"}
    | {"pop", "popleft", "popitem", "remove", "discard", "clear", "sort", "reverse"}
)
_IMMUTABLE_TYPES = (bytes, complex, Decimal, date, time, timedelta, PurePath, range, Pattern)
_MIN_CACHED_LENGTH = 256
_MAX_CACHE_ENTRIES = 64
_MAX_DEPTH = 40
_ANY_ITEM = object()  # the last part of a mutation's path, if it can change any item

DigestCache = dict[tuple[int, int], tuple[object, str]]
Mutated = dict[tuple[int, object], object]  # (id, key or attribute) to the object, to keep it alive


def digest_captures(
    target: object,
    mutated: Mutated | None = None,
    cache: DigestCache | None = None,
    *,
    with_code: bool = True,
    with_mutable: bool = True,
) -> str:
    """Return a digest of the user's code and data that `target` reaches.

    Args:
        target: A callable, or a tuple of callables.
        mutated: State that is left out. The state that `target` itself mutates is added to it.
        cache: Digests of large containers, which are then read once.
        with_code: Whether source code is included.
        with_mutable: Whether the contents of mutable containers and instances are included.
    """
    walker = _Walker({} if mutated is None else mutated, cache, with_code, with_mutable)
    known_count = len(walker.mutated)
    description = walker.describe_value(target)
    for instance, name, method in walker.methods:
        if name in walker.attribute_names and method.__code__.co_argcount:
            walker.mark_mutations(method.__code__, {method.__code__.co_varnames[0]: instance})
    if len(walker.mutated) > known_count:
        description = _Walker(walker.mutated, cache, with_code, with_mutable).describe_value(target)
    return compute_digest(description, 8)


@dataclass
class _Walker:
    mutated: Mutated
    cache: DigestCache | None
    with_code: bool
    with_mutable: bool
    methods: list[tuple[object, str, FunctionType]] = field(default_factory=list)
    attribute_names: set[str] = field(default_factory=lambda: {"__call__"})
    _visited: dict[int, tuple[object, str | None]] = field(default_factory=dict)
    _depth: int = 0

    def describe_value(self, value: Any) -> Any:
        """Return `value` if it is a scalar, else its digest, or None if it is excluded."""
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, (*_IMMUTABLE_TYPES, Enum)):
            return str(value)
        if (id(value), _ANY_ITEM) in self.mutated or self._depth > _MAX_DEPTH:
            return None
        if id(value) not in self._visited:
            self._visited[id(value)] = (value, None)  # what a circular reference gets
            self._depth += 1
            self._visited[id(value)] = (value, self._digest_object(value))
            self._depth -= 1
        return self._visited[id(value)][1]

    def _digest_object(self, value: Any) -> str | None:
        is_array = type(value).__module__.partition(".")[0] in ("numpy", "pandas")
        is_array = is_array and hasattr(type(value), "shape")
        if not (is_array or isinstance(value, dict | list | tuple | set | frozenset)):
            return compute_digest(self._describe_parts(value))
        if not (self.with_mutable or isinstance(value, tuple | frozenset)):
            return None
        length = int(value.size) if is_array else len(value)
        key = (id(value), length)
        if self.cache and key in self.cache:
            return self.cache[key][1]
        result = digest_value(value) if is_array else compute_digest(self._describe_items(value))
        if self.cache is not None and length >= _MIN_CACHED_LENGTH:
            if len(self.cache) >= _MAX_CACHE_ENTRIES:
                self.cache.clear()
            self.cache[key] = (value, result)
        return result

    def _describe_items(self, container: Any, owner: object = None) -> list[Any]:
        if isinstance(container, set | frozenset):
            return sorted(map(self.describe_value, container), key=repr)
        owner_id = id(container if owner is None else owner)
        items = container.items() if isinstance(container, dict) else enumerate(container)
        return [
            [self.describe_value(key), self.describe_value(item)]
            for key, item in list(items)
            if (owner_id, key) not in self.mutated
        ]

    def _describe_parts(self, value: Any) -> Any:
        match value:
            case partial():
                keywords = tuple(value.keywords.items())
                return [self.describe_value(part) for part in (value.func, value.args, keywords)]
            case Tool():
                return self.describe_value(value.function)
            case Tools():
                return [self.describe_value(tool) for tool in value]
            case MethodType():
                self.attribute_names.add(getattr(value, "__name__", ""))
                return [self.describe_value(value.__func__), self.describe_value(value.__self__)]
            case BuiltinMethodType():
                if value.__name__ in _MUTATING_METHODS:
                    return value.__name__
                return [value.__name__, self.describe_value(value.__self__)]
            case ModuleType():
                return compute_fingerprint(value) if self.with_code else None
            case FunctionType() if is_user_function(value):
                return self._describe_function(value)
            case type():
                return self._describe_class(value)
            case _ if callable(value) and isinstance(
                getattr(value, "fingerprint_parts", None), tuple
            ):
                return self.describe_value(value.fingerprint_parts)
            case _ if isinstance(value, SimpleNamespace) or _is_user_class(type(value)):
                return self._describe_instance(value)
            case _ if callable(value):
                return self.describe_value(getattr(value, "__wrapped__", None))
        return None  # a library's object, such as a client or a lock

    def _describe_function(self, function: FunctionType) -> list[Any]:
        code = function.__code__
        analysis = _analyze_code(code, code.co_filename)
        scope = function.__globals__
        values = {name: scope[name] for name in analysis.global_names if name in scope}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                values[name] = cell.cell_contents
        positional_names = reversed(code.co_varnames[: code.co_argcount])
        values |= zip(positional_names, reversed(function.__defaults__ or ()), strict=False)
        values |= function.__kwdefaults__ or {}
        self.attribute_names |= analysis.attribute_names
        self.mark_mutations(code, values)
        names = sorted(values.keys() - analysis.assigned_names)
        source = analysis.source_digest if self.with_code else None
        return [source, *(self.describe_value(values[name]) for name in names)]

    def _describe_class(self, cls: type) -> list[Any]:
        return [
            [name, self.describe_value(member)]
            for name, member in _get_members(cls)
            if (id(cls), name) not in self.mutated
        ]

    def _describe_instance(self, instance: Any) -> list[Any]:
        cls = type(instance)
        for name, member in _get_members(cls):
            if isinstance(member, FunctionType) and name not in ("__init__", "__post_init__"):
                self.methods.append((instance, name, member))
        attributes = dict(getattr(instance, "__dict__", {}))
        for name in getattr(cls, "__slots__", ()):
            if not name.startswith("__"):
                attributes[name] = getattr(instance, name, None)
        state = self._describe_items(attributes, instance) if self.with_mutable else None
        return [self.describe_value(cls), state]

    def mark_mutations(self, code: CodeType, values: dict[str, Any]) -> None:
        """Add to `mutated` the parts of `values` that `code` assigns or modifies in place."""
        for name, *path, last in _analyze_code(code, code.co_filename).mutations:
            with suppress(LookupError, AttributeError, TypeError):
                value = values[name]
                for key in path:
                    if isinstance(value, dict):
                        value = dict(value)[key]  # a copy, so that a defaultdict gains no key
                    elif isinstance(value, list | tuple):
                        value = value[key]
                    else:
                        value = vars(value)[key]
                if last is not _ANY_ITEM or isinstance(value, dict | list | set):
                    self.mutated[id(value), last] = value


def _is_user_class(cls: type) -> bool:
    if cls.__module__ == "__main__":
        return True
    try:
        return is_user_file(inspect.getfile(cls))
    except (TypeError, OSError):  # built in
        return False


def _get_members(cls: type) -> Iterator[tuple[str, Any]]:
    """Yield the methods and public constants that the user defined, on any Python version."""
    for base in filter(_is_user_class, cls.__mro__):
        for name, member in list(vars(base).items()):
            if isinstance(member, staticmethod | classmethod):
                member = member.__func__
            elif isinstance(member, property):
                member = member.fget
            if isinstance(member, FunctionType):
                if is_user_function(member):
                    yield name, member
            elif not name.startswith("_") and name != "model_config":
                yield name, member


@dataclass(frozen=True)
class _CodeAnalysis:
    source_digest: str
    global_names: set[str]
    assigned_names: set[str]
    attribute_names: set[str]
    mutations: list[list[Any]]  # each is a variable's name, then keys and attributes


@lru_cache(maxsize=4096)
def _analyze_code(code: CodeType, filename: str) -> _CodeAnalysis:
    """`filename` is in the cache key, because equality of code objects ignores it."""
    instructions = [
        instruction for part in walk_code(code) for instruction in dis.get_instructions(part)
    ]
    source = get_source(code)
    index = _get_lambda_index(code)
    stored = {
        instruction.argval for instruction in instructions if instruction.opname == "STORE_DEREF"
    }
    assigned = {
        instruction.argval for instruction in instructions if instruction.opname == "STORE_GLOBAL"
    }
    return _CodeAnalysis(
        source_digest=compute_digest([source, index] if index else source),
        global_names={
            instruction.argval
            for instruction in instructions
            if instruction.opname == "LOAD_GLOBAL"
        },
        assigned_names=assigned | (stored & set(code.co_freevars)),
        attribute_names={name for part in walk_code(code) for name in part.co_names},
        mutations=list(_find_mutations(source)) if isinstance(source, str) else [],
    )


def _get_lambda_index(code: CodeType) -> int:
    """Return the index of the lambda `code` among those on its line, which share one source."""
    if code.co_name != "<lambda>":
        return 0
    line = linecache.getline(code.co_filename, code.co_firstlineno).encode()
    positions = [position for position in code.co_positions() if position[3]]
    if any(line_number != code.co_firstlineno for line_number, *_ in positions):
        last_column = len(line)
    else:
        last_column = max((column or 0 for _, _, column, _ in positions), default=0)
    return max(0, line[:last_column].count(b"lambda") - 1)


def _find_mutations(source: str) -> Iterator[list[Any]]:
    try:
        # `get_source` strips the first line's indentation, which a decorated `def` still has.
        first_line, _, rest = source.partition("\n")
        if first_line.startswith("@"):
            source = f"{first_line}\n{textwrap.dedent(rest)}"
        tree = ast.parse(source)
    except SyntaxError:  # a lambda in the middle of a statement
        return
    for node in ast.walk(tree):
        if not isinstance(node, ast.Attribute | ast.Subscript):
            continue
        if not isinstance(node.ctx, ast.Load):
            path = _get_path(node)
        elif isinstance(node, ast.Attribute) and node.attr in _MUTATING_METHODS:
            path = _get_path(node.value)
            path = path and [*path, _ANY_ITEM]
        else:
            continue
        if path:
            yield path[: path.index(_ANY_ITEM) + 1] if _ANY_ITEM in path else path


def _get_path(node: ast.expr) -> list[Any]:
    """Return ["a", "b", 0] for `a.b[0]`, or [] if the expression starts with no variable."""
    if isinstance(node, ast.Name):
        return [node.id]
    if not isinstance(node, ast.Attribute | ast.Subscript) or not (path := _get_path(node.value)):
        return []
    if isinstance(node, ast.Attribute):
        return [*path, node.attr]
    return [*path, node.slice.value if isinstance(node.slice, ast.Constant) else _ANY_ITEM]
