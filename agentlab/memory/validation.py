"""Validation of a partial update to a pydantic model.

`model_validate` reruns the validators of unchanged fields, and `validate_assignment` runs model
validators between the fields of one update. This derives a schema that does neither.
"""

from functools import lru_cache, partial
from typing import Any, TypeVar

from pydantic import BaseModel
from pydantic_core import SchemaValidator, core_schema

S = TypeVar("S", bound=BaseModel)
_VALIDATOR_TYPES = ("function-before", "function-after", "function-wrap")


def validate_update(state: S, changes: dict[str, Any]) -> S:
    """Return `state` with `changes`, validated by their field validators and the model's."""
    model_type: type[BaseModel] = type(state)
    values = {name: getattr(state, name) for name in model_type.model_fields}
    values |= (state.model_extra or {}) | changes
    validator = _build_validator(model_type, frozenset(changes))
    updated: S = validator.validate_python(values, by_name=True, by_alias=False)
    return updated


@lru_cache(maxsize=256)
def _build_validator(model_type: type[BaseModel], changed_names: frozenset[str]) -> SchemaValidator:
    root: Any = model_type.__pydantic_core_schema__
    definitions = root.get("definitions", [])
    config = core_schema.CoreConfig()

    def rewrite_schema(schema: Any) -> Any:
        schema = {key: value for key, value in schema.items() if key != "ref"}
        if schema["type"] == "definitions":
            return rewrite_schema(schema["schema"])
        if schema["type"] == "definition-ref":
            return rewrite_schema(
                next(item for item in definitions if item["ref"] == schema["schema_ref"])
            )
        if schema["type"] in _VALIDATOR_TYPES:
            return schema | {"schema": rewrite_schema(schema["schema"])}
        if schema["type"] == "model" and not schema.get("root_model"):
            # A "model" schema would reuse the class's compiled validator and ignore the rewrite.
            config.update(schema.get("config", {}))
            construct = partial(_construct_model, model_type)
            inner = rewrite_schema(schema["schema"])
            return core_schema.no_info_after_validator_function(construct, inner)
        if schema["type"] == "model-fields":
            unchanged = core_schema.model_field(core_schema.any_schema())
            unchanged_names = schema["fields"].keys() - changed_names
            return schema | {"fields": schema["fields"] | dict.fromkeys(unchanged_names, unchanged)}
        return schema

    return SchemaValidator(
        core_schema.definitions_schema(rewrite_schema(root), definitions), config
    )


def _construct_model(model_type: type[S], validated: tuple[Any, Any, set[str]]) -> S:
    fields, extra_fields, fields_set = validated
    return model_type.model_construct(fields_set, **fields, **(extra_fields or {}))
