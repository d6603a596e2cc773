"""Convert promptfoo tests to records with the fields of a case."""

from typing import Any

from agentlab.cases.readers.columns import ColumnMapping
from agentlab.cases.readers.limits import LocatedError, LocatedRecord

_EQUALS_KEYS = {"type", "value", "metric", "weight"}


def is_test_list(records: list[LocatedRecord]) -> bool:
    """Return whether `records` are promptfoo tests, with `vars` or `assert` and no `input`."""
    keys = {key for _, record in records for key in record}
    return "input" not in keys and not keys.isdisjoint(("vars", "assert"))


def convert_tests(
    tests: list[LocatedRecord], defaults: Any, mapping: ColumnMapping
) -> list[LocatedRecord]:
    """Map `vars` to `input` and an `equals` assertion to `expected`.

    Args:
        tests: The tests, with their locations.
        defaults: The `defaultTest` of the configuration, or None.
        mapping: The user's columns, which can name a key of a test or one of its variables.
    """
    records = []
    for location, test in tests:
        try:
            records.append((location, _convert_test(test, defaults or {}, mapping)))
        except ValueError as error:
            raise LocatedError(location, str(error)) from None
    return records


def _convert_test(test: dict[str, Any], defaults: Any, mapping: ColumnMapping) -> dict[str, Any]:
    variables = _get_inline(defaults, "vars", dict) | _get_inline(test, "vars", dict)
    assertions = _get_inline(test, "assert", list)
    options = _get_inline(defaults, "options", dict) | _get_inline(test, "options", dict)
    if not options.get("disableDefaultAsserts"):
        assertions = _get_inline(defaults, "assert", list) + assertions
    for name, value in variables.items():
        if isinstance(value, str) and value.startswith("file://"):
            raise ValueError(f"the variable {name!r} refers to {value!r}. Inline its content.")
    available = variables | test | {"vars": variables or None, "assert": assertions}
    record = {key: value for key, value in available.items() if mapping.is_mapped(key)}
    record |= {key: test[key] for key in ("id", "tags", "expected") if key in test}
    if "input" not in mapping.columns:
        record["input"] = variables or None
    if assertions and "expected" not in mapping.columns:
        record["expected"] = _get_expected_value(assertions, options)
    return record


def _get_inline(test: Any, key: str, value_type: type) -> Any:
    if not isinstance(test, dict):
        raise ValueError(f"defaultTest must be an inline object; got {test!r:.60}.")
    value = test.get(key) or value_type()
    if not isinstance(value, value_type):
        raise ValueError(f"{key} must be an inline {value_type.__name__}; got {value!r:.60}.")
    return value


def _get_expected_value(assertions: list[Any], options: dict[str, Any]) -> Any:
    unsupported = [assertion for assertion in assertions if not _is_literal_equals(assertion)]
    if unsupported:
        cause = f"the assertion {unsupported[0]!r:.100} is not an `equals` with a literal value"
    elif any(assertion["value"] != assertions[0]["value"] for assertion in assertions):
        cause = "the `equals` assertions have different values"
    elif "transform" in options or "postprocess" in options:
        cause = "the assertions apply to a transformed output"
    else:
        return assertions[0]["value"]
    raise ValueError(
        f"{cause}. Pass columns={{'expected': 'assert'}} to check the assertions in your own "
        "grader, or columns={'expected': None} to ignore them."
    )


def _is_literal_equals(assertion: Any) -> bool:
    if not isinstance(assertion, dict) or assertion.get("type") != "equals":
        return False
    if "value" not in assertion or assertion.keys() - _EQUALS_KEYS or assertion.get("weight") == 0:
        return False
    value = assertion["value"]
    return not (isinstance(value, str) and (value.startswith("file://") or "{{" in value))
