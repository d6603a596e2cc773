"""The complete state of any value, for exact hashing and equality. Nothing here changes a value."""

import hashlib
import inspect
import ipaddress
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta, tzinfo
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from numbers import Number
from operator import not_
from pathlib import PurePath
from types import FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, Literal, NamedTuple
from uuid import UUID

from pydantic import AnyUrl, BaseModel

# The types whose `str` contains all of their state.
_ATOMS = (
    *(int, float, complex, Decimal, Fraction, range, type(None)),
    *(date, time, timedelta, tzinfo, UUID, PurePath, AnyUrl),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, ipaddress.IPv6Network),
)
_MAX_DEPTH = 100_000  # Bounds an object whose `__reduce__` creates new objects without end.

NodeKind = Literal[
    "atom", "sequence", "set", "mapping", "record", "array", "frame", "object", "opaque"
]


class Node(NamedTuple):
    """One level of a value.

    Args:
        kind: The category. An "opaque" value has state that cannot be read, such as a lock.
        label: The type name, and the whole content of an atom.
        children: The values that it contains. A mapping alternates keys and values.
    """

    kind: NodeKind
    label: str
    children: list[Any]


def format_repr(value: Any) -> str:
    """Return `repr(value)` without memory addresses, which differ in every process."""
    try:
        return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))
    except Exception:
        return f"<{type(value).__qualname__}>"


def get_fields(value: Any) -> dict[str, Any] | None:
    """Return the fields of a pydantic model or a dataclass instance, or None for another value."""
    if isinstance(value, BaseModel):
        declared = type(value).model_fields
        found = {name: item for name, item in vars(value).items() if name in declared}
        for name, field in declared.items():
            # An empty field that is not serialized can be added without changing any digest.
            if field.exclude_if is not_ and not found.get(name, True):
                del found[name]
        return found | (value.__pydantic_extra__ or {})
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in fields(value)}
    return None


def get_hidden_state(value: Any) -> dict[str, Any]:
    """Return the attributes of a model or dataclass instance that are not fields or caches."""
    if isinstance(value, BaseModel):
        return value.__pydantic_private__ or {}
    declared = value.__dataclass_fields__
    return {
        name: item
        for name, item in getattr(value, "__dict__", {}).items()
        if name not in declared and not hasattr(type(value), name) and not name.startswith("__")
    }


def split_value(value: Any) -> Node:
    """Return the top level of `value`. This consumes no iterator and raises no exception."""
    try:
        return _split_data(value) or _split_object(value)
    except Exception:
        attributes = {}
        with suppress(Exception):
            attributes = dict(vars(value))
        return Node("opaque", format_repr(value), [attributes])


def _split_data(value: Any) -> Node | None:
    name = type(value).__name__
    library = type(value).__module__.partition(".")[0]
    if isinstance(value, Enum):
        return Node("atom", f"{name}.{value.name}", [])
    if isinstance(value, str):
        return Node("atom", "str:" + str.__str__(value), [])
    if isinstance(value, int):  # `str` rejects an int of more than 4,300 digits.
        return Node("atom", f"{name}:{value:x}", [])
    if isinstance(value, PurePath):
        return Node("atom", f"path:{value.as_posix()}", [])
    if isinstance(value, _ATOMS):
        return Node("atom", f"{name}:{value}", [])
    if isinstance(value, type | ModuleType):
        return Node("atom", f"{name}:{getattr(value, '__qualname__', value.__name__)}", [])
    if isinstance(value, re.Pattern):
        return Node("object", name, [value.pattern, value.flags])
    if isinstance(value, bytes | bytearray | memoryview):
        return Node("object", "bytes", [hashlib.sha256(bytes(value)).hexdigest()])
    if (field_values := get_fields(value)) is not None:
        return Node("record", name, [field_values, get_hidden_state(value)])
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return Node("sequence", name, list(value))
    if isinstance(value, list | tuple | deque):
        return Node("sequence", "", list(value))
    if isinstance(value, set | frozenset):
        return Node("set", "", list(value))
    if isinstance(value, Mapping) or (library, name) == ("sqlite3", "Row"):
        return Node("mapping", "", [part for pair in dict(value).items() for part in pair])
    if isinstance(value, type({}.keys()) | type({}.values()) | type({}.items())):
        return Node("object", name, list(value))
    if hasattr(type(value), "iloc"):
        labels = value.columns if value.ndim == 2 else value.name
        dtypes = [str(dtype) for dtype in (value.dtypes if value.ndim == 2 else [value.dtype])]
        cells = value.astype(object).where(value.notna(), None).to_numpy().tolist()
        return Node("frame", name, [dtypes, labels, value.index, cells])
    if library == "pandas" and hasattr(value, "names"):
        return Node("object", "Index", [list(value.names), value.tolist()])
    if hasattr(type(value), "tolist") and hasattr(value, "shape"):
        return Node("array", f"{value.dtype}{tuple(value.shape)}", [value.tolist()])
    return None


def _split_object(value: Any) -> Node:
    name = type(value).__name__
    if isinstance(value, FunctionType):
        source = ""
        with suppress(OSError):
            source = inspect.getsource(value).strip()
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        defaults = [value.__defaults__, value.__kwdefaults__]
        return Node("opaque", value.__qualname__, [source, closure, defaults])
    if isinstance(value, MethodType):
        return Node("object", name, [value.__func__, value.__self__])
    if isinstance(value, GeneratorType):
        return Node("opaque", value.__qualname__, [dict(inspect.getgeneratorlocals(value))])
    if type(value) is object or type(value).__module__ == "itertools":
        # Python 3.14 cannot reduce the itertools classes, so no version does.
        return Node("opaque", format_repr(value), [])
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return Node("atom", f"{name}:{reduced}", [])
    constructor, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
    label = f"{name}:{getattr(constructor, '__name__', '')}"
    if isinstance(state, dict):  # The order of attribute assignments is not state.
        state = dict(sorted(state.items(), key=lambda pair: str(pair[0])))
    return Node("object", label, [arguments, state, list(items or ()), list(pairs or ())])


def hash_structure(value: Any, visit: Callable[[Any, Node], None]) -> str:
    """Return a hash of all the state of `value`, which may be circular or of any depth.

    Args:
        value: Any value.
        visit: Called with each distinct value and its node, children first.
    """
    hashes: dict[int, str] = {}
    retained = []  # An `id` is unique only while its object exists.
    stack: list[tuple[Any, Node | None]] = [(value, None)]
    depth = 0
    while stack:
        item, node = stack.pop()
        if node is None:
            if id(item) in hashes:
                continue
            retained.append(item)
            hashes[id(item)] = f"cycle:{depth}"
            node = split_value(item)
            if depth >= _MAX_DEPTH:
                node = Node("opaque", node.label, [])
            depth += 1
            stack.append((item, node))
            stack.extend((child, None) for child in reversed(node.children))
            continue
        depth -= 1
        parts = [hashes[id(child)] for child in node.children]
        if node.kind == "mapping":
            parts = [key + entry for key, entry in zip(parts[::2], parts[1::2], strict=True)]
        if node.kind == "set":
            parts.sort()
        text = " ".join([node.kind, str(len(node.label)), node.label, *parts])
        hashes[id(item)] = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
        visit(item, node)
    return hashes[id(value)]


def are_equal(first: Any, second: Any) -> bool:
    """Return whether `first` and `second` are the same value. This raises no exception.

    They are if `==` is true, or if they have the same class name and equal state. A list equals
    a tuple with equal items, and NaN equals NaN. A generator or a connection equals only itself.
    """
    pending = [(first, second)]
    compared = {}  # The values are retained, so that no `id` is reused.
    while pending:
        left, right = pending.pop()
        if left is right or (id(left), id(right)) in compared or _test_equality(left, right):
            continue
        compared[id(left), id(right)] = (left, right)
        pairs = _pair_children(split_value(left), split_value(right))
        if pairs is None:
            return False
        pending.extend(pairs)
    return True


def _test_equality(left: Any, right: Any) -> bool:
    with suppress(Exception):
        if isinstance(left, Number) or isinstance(right, Number):  # NumPy returns its own bool.
            result = left == right
            return getattr(result, "shape", ()) == () and bool(result)
        return (left == right) is True
    return False


def _pair_children(left: Node, right: Node) -> Iterator[tuple[Any, Any]] | None:
    """Return the pairs of children that must be equal, or None if the nodes already differ."""
    if left.kind == "opaque" or left[:2] != right[:2] or len(left.children) != len(right.children):
        return None
    if left.kind not in ("set", "mapping"):
        return zip(left.children, right.children, strict=True)
    stride = 2 if left.kind == "mapping" else 1
    unmatched = dict(
        zip(right.children[::stride], right.children[stride - 1 :: stride], strict=True)
    )
    pairs = []
    for key, item in zip(left.children[::stride], left.children[stride - 1 :: stride], strict=True):
        if key not in unmatched:  # The key may be hashed by identity.
            key = next((other for other in unmatched if are_equal(key, other)), key)
        if key not in unmatched:
            return None
        pairs.append((item, unmatched.pop(key)))
    return iter(pairs)
