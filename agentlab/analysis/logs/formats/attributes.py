"""Decoding of span attributes, whose lists and objects may be typed, nested or flattened."""

from collections import defaultdict
from typing import Any

from agentlab.analysis.logs.records import Row
from agentlab.analysis.logs.values import decode_container, get_first


def decode_attributes(attributes: Any) -> Row:
    """Return a new dict for `attributes`, which is a dict or OTLP's list of keys and values."""
    attributes = decode_container(attributes) or {}
    if isinstance(attributes, dict):
        return dict(attributes)
    return {item["key"]: _decode_value(item.get("value")) for item in attributes}


def _decode_value(value: Any) -> Any:
    """Return the content of the OTLP `AnyValue` `value`. Its 64-bit integers are text."""
    if not isinstance(value, dict):
        return value
    for kind, content in value.items():
        if content is None:
            continue
        if kind.startswith("array"):
            return list(map(_decode_value, content.get("values") or ()))
        if kind.startswith("kvlist"):
            return decode_attributes(get_first(content, "values"))
        return int(content) if kind.startswith("int") else content
    return None


def flatten_attributes(value: Any, key: str = "") -> Row:
    """Return the scalars in `value` by their dotted paths under `key`, with list indexes."""
    if not isinstance(value, dict | list):
        return {} if value is None else {key: value}
    flat = {}
    for name, item in value.items() if isinstance(value, dict) else enumerate(value):
        path = f"{key}.{name}" if key else str(name)
        # These values are JSON documents, which some exporters have decoded.
        is_document = path.endswith(("arguments", "json_schema", "_parameters", "put.value"))
        if is_document or not isinstance(item, dict | list):
            if item is not None:
                flat[path] = item
        else:
            flat |= flatten_attributes(item, path)
    return flat


def collect_items(attributes: Row, key: str) -> list[Row]:
    """Return the list that was flattened to the `attributes` named `key`.INDEX.FIELD."""
    prefix = f"{key}."
    items: dict[int, Row] = defaultdict(dict)
    for name, value in attributes.items():
        if name.startswith(prefix):
            index, _, field = name.removeprefix(prefix).partition(".")
            if index.isdecimal():
                items[int(index)][field] = value
    if not items and isinstance(nested := decode_container(attributes.get(key)), list):
        return list(map(flatten_attributes, nested))
    return [items[index] for index in sorted(items)]
