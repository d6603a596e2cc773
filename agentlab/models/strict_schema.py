"""Restriction of a JSON Schema to the subset that providers accept in strict mode.

The reply is still validated against the caller's complete type.
"""

import re
from typing import Any

from agentlab.models.output_schema import Schema, iter_subschemas
from agentlab.plain import to_data

_UNSUPPORTED_PATTERN = re.compile(r"\(\?(?:<?[=!]|P=)|\\[1-9]")  # lookaround and backreferences
_UNSUPPORTED_ANNOTATIONS = {"contentEncoding", "contentMediaType", "contentSchema", "writeOnly"}
_NON_STRICT_KEYWORDS = {
    "allOf",
    "not",
    "if",
    "contains",
    "dependentRequired",
    "dependentSchemas",
    "patternProperties",
    "propertyNames",
    "minProperties",
    "maxProperties",
}
_MAX_ENUM_VALUES = 1000
_MAX_PROPERTIES = 5000


def restrict_schema(json_schema: dict[str, Any], formats: list[str]) -> dict[str, Any]:
    """Return a copy of a request's `json_schema` that is valid in strict mode, or not strict.

    Args:
        json_schema: The `json_schema` object of a `response_format`.
        formats: The string formats that the provider supports.
    """
    if not json_schema.get("strict"):
        return json_schema
    restricted: dict[str, Any] = to_data(json_schema)
    enum_count = 0
    property_count = 0
    for node in list(iter_subschemas(restricted.get("schema"))):
        if node.keys() & _NON_STRICT_KEYWORDS:
            return json_schema | {"strict": False}
        enum_count += len(node.get("enum", ()))
        property_count += len(node.get("properties", ()))
        if "$ref" in node and len(node) > 1:
            node["anyOf"] = [{"$ref": node.pop("$ref")}]
        if "format" in node and node["format"] not in formats:
            del node["format"]
        if _UNSUPPORTED_PATTERN.search(node.get("pattern", "")):
            del node["pattern"]
        for keyword in node.keys() & _UNSUPPORTED_ANNOTATIONS:
            del node[keyword]
    if enum_count > _MAX_ENUM_VALUES or property_count > _MAX_PROPERTIES:
        return json_schema | {"strict": False}
    return restricted


def is_recursive(schema: Schema) -> bool:
    """Return whether a definition in `schema` refers to itself, directly or through others."""
    definitions = {f"#/$defs/{name}": node for name, node in schema.get("$defs", {}).items()}
    references = {
        name: {node["$ref"] for node in iter_subschemas(definition) if "$ref" in node}
        for name, definition in (definitions | {"#": schema}).items()
    }
    # Repeatedly remove the definitions that depend on no remaining one. Only cycles remain.
    while leaves := [name for name, used in references.items() if used.isdisjoint(references)]:
        for name in leaves:
            del references[name]
    return bool(references)
