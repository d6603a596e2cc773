"""Conversion of a Python type to the JSON Schema that constrains a model's reply."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pydantic import TypeAdapter

from agentlab.plain import to_data, to_text

Schema = dict[str, Any]
SCHEMA_INSTRUCTION_PREFIX = "Reply with only a JSON object that fits this schema:"


@dataclass(frozen=True)
class OutputSchema:
    """The pydantic `adapter` and the JSON `schema` of an output type.

    Servers require an object at the root. `wrapped` is whether the type is therefore nested in a
    "value" field.
    """

    adapter: TypeAdapter[Any]
    schema: Schema
    wrapped: bool

    def format_example(self, value: Any) -> str:
        """Return `value` as the JSON expected from the model, in the schema's field order."""
        validated = self.adapter.validate_python(value, by_name=True)
        data = self.adapter.dump_python(validated, mode="json", by_alias=True)
        return to_text({"value": data} if self.wrapped else data)

    def build_instruction(self) -> str:
        """Return the prompt text that requests JSON matching this schema."""
        return build_schema_instruction(self.schema)


def build_schema_instruction(schema: Schema) -> str:
    """Return the prompt text that requests JSON matching `schema`."""
    return f"{SCHEMA_INSTRUCTION_PREFIX} {to_text(schema)}"


def get_output_schema(output: Any) -> OutputSchema:
    """Return the cached schema of the type `output`."""
    # The cache key includes the repr: Literals in different orders are equal, but schemas differ.
    return _build_output_schema(output, repr(output))


def get_optional_output_schema(output: Any) -> OutputSchema | None:
    """Return the schema of the type `output`, or None if the output is plain text."""
    return None if output in (None, str) else get_output_schema(output)


@lru_cache(maxsize=512)
def _build_output_schema(output: Any, _output_repr: str) -> OutputSchema:
    adapter: TypeAdapter[Any] = TypeAdapter(output)
    schema = remove_titles(adapter.json_schema())
    if "$ref" in schema:  # a recursive model
        schema = schema["$defs"][schema["$ref"].rpartition("/")[2]] | {"$defs": schema["$defs"]}
    wrapped = schema.get("type") != "object"
    return OutputSchema(
        adapter, build_object_schema({"value": schema}) if wrapped else schema, wrapped
    )


def build_object_schema(properties: dict[str, Schema]) -> Schema:
    """Return an object schema that requires `properties`, with their `$defs` at its root."""
    definitions = {}
    for schema in properties.values():
        definitions.update(schema.get("$defs", {}))
    fields = {
        name: {key: value for key, value in schema.items() if key != "$defs"}
        for name, schema in properties.items()
    }
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    return schema | {"$defs": definitions} if definitions else schema


def remove_titles(schema: Schema) -> Schema:
    """Remove pydantic's generated titles from `schema` in place, to save tokens. Return it."""
    for subschema in iter_subschemas(schema):
        subschema.pop("title", None)
    return schema


def build_response_format(schema: Schema, typed_output: str) -> dict[str, Any]:
    """Return the request fields that request JSON matching `schema` in the mode `typed_output`."""
    if typed_output == "json":
        return {"response_format": {"type": "json_object"}}
    if typed_output != "schema":
        return {}
    schema = to_data(schema)
    strict = True
    for subschema in iter_subschemas(schema):
        subschema.pop("default", None)
        if "properties" in subschema and not subschema.get("additionalProperties"):
            # Requiring every field also makes a grammar keep their declared order.
            subschema.update(required=list(subschema["properties"]), additionalProperties=False)
        elif subschema.get("type") == "object" or subschema.keys() & {
            "prefixItems",
            "oneOf",
            "uniqueItems",
        }:
            strict = False  # Strict mode cannot express a dict, tuple or set.
        elif not subschema.keys() & {"type", "anyOf", "$ref", "enum", "const"}:
            strict = False
    json_schema = {"name": "reply", "strict": strict, "schema": schema}
    return {"response_format": {"type": "json_schema", "json_schema": json_schema}}


def iter_subschemas(schema: Any) -> Iterator[Schema]:
    """Yield `schema` and all schemas nested in it, parents first."""
    if not isinstance(schema, dict):
        return
    yield schema
    children = [schema.get("items"), schema.get("additionalProperties")]
    for key in ("properties", "$defs"):
        children += schema.get(key, {}).values()
    for key in ("anyOf", "oneOf", "allOf", "prefixItems"):
        children += schema.get(key, [])
    for child in children:
        yield from iter_subschemas(child)
