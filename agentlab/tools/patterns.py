"""JSON Schema validation with ECMAScript regular expressions, which the specification requires."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import jsonschema
from referencing import Registry

from agentlab.models.output_schema import Schema


def create_validator(schema: Schema) -> Any:
    """Return a validator for `schema`, or raise `jsonschema.SchemaError`."""
    base = jsonschema.validators.validator_for(schema)
    format_checker = jsonschema.FormatChecker(())
    format_checker.checks("regex", ValueError)(_check_pattern_format)
    base.check_schema(schema, format_checker=format_checker)
    # With `$schema`, a reference to the root would select the unextended class.
    root = {key: value for key, value in schema.items() if key != "$schema"}
    return _extend_validator(base)(root, registry=Registry())  # An empty registry fetches no $ref.


def _check_pattern_format(pattern: object) -> bool:
    return not isinstance(pattern, str) or bool(_compile_pattern(pattern))


@lru_cache(maxsize=1024)
def _compile_pattern(pattern: str) -> Callable[[str], object]:
    """Return a search function. `re` has priority, since Python servers validate with it."""
    with suppress(re.error):
        return re.compile(pattern).search
    import regress

    for flags in ("u", ""):
        with suppress(regress.RegressError):
            return regress.Regex(pattern, flags).find
    raise ValueError(f"{pattern!r} is not a regular expression.")


@cache
def _extend_validator(base: Any) -> Any:
    def check_pattern(validator: Any, pattern: str, instance: Any, _: Schema) -> Iterator[Any]:
        if isinstance(instance, str) and _compile_pattern(pattern)(instance) is None:
            yield jsonschema.ValidationError(f"{instance!r} does not match {pattern!r}")

    def check_pattern_properties(
        validator: Any, patterns: Schema, instance: Any, _: Schema
    ) -> Iterator[Any]:
        for pattern, subschema in patterns.items():
            for key in _find_matching_keys(pattern, instance):
                yield from validator.descend(instance[key], subschema, path=key)

    def check_additional_properties(
        validator: Any, additional: Any, instance: Any, schema: Schema
    ) -> Iterator[Any]:
        check = base.VALIDATORS["additionalProperties"]
        try:
            errors = list(check(validator, additional, instance, schema))
        except re.error:
            properties = dict(schema.get("properties", {}))
            for pattern in schema["patternProperties"]:
                properties |= dict.fromkeys(_find_matching_keys(pattern, instance), True)
            errors = list(check(validator, additional, instance, {"properties": properties}))
        yield from errors

    keywords = {
        "pattern": check_pattern,
        "patternProperties": check_pattern_properties,
        "additionalProperties": check_additional_properties,
    }
    return jsonschema.validators.extend(base, keywords)


def _find_matching_keys(pattern: str, instance: Any) -> list[str]:
    if not isinstance(instance, dict):
        return []
    return [key for key in instance if _compile_pattern(pattern)(key) is not None]
