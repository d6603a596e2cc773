"""Read cases that are written as objects, in JSON or YAML."""

import json
import re
from contextlib import suppress
from typing import Any

from agentlab.cases.readers import promptfoo
from agentlab.cases.readers.columns import (
    EMPTY_INPUT_ERROR,
    ColumnIndices,
    ColumnMapping,
    validate_expected_values,
)
from agentlab.cases.readers.limits import LocatedError, LocatedRecord, collect_rows, parse_json

# A list, or an object that is alone on its first line or wraps the list, is the whole file.
_SINGLE_DOCUMENT_START = re.compile(r'\s*(\[|\{ *\n|\{\s*"cases"\s*:)')
_WRAPPER_KEYS = ("tests", "examples", "data", "rows", "items", "samples", "records", "instances")


def read_json(text: str, mapping: ColumnMapping) -> list[LocatedRecord]:
    """Return the case fields in `text`, which is one JSON document or JSON Lines."""
    if _SINGLE_DOCUMENT_START.match(text):
        return read_document(_parse_at_line(text, 1), mapping)
    document = None
    with suppress(ValueError):  # JSON Lines fails at its second line.
        document = parse_json(text)
    if isinstance(document, dict) and (
        "\n" in text.strip() or _find_wrapper_key(document, mapping)
    ):
        return read_document(document, mapping)
    lines = collect_rows(
        (number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()
    )
    return _extract_fields(
        [(f"line {number}", _parse_at_line(line, number)) for number, line in lines], mapping
    )


def _parse_at_line(text: str, line_number: int) -> Any:
    try:
        return parse_json(text)
    except json.JSONDecodeError as error:
        location = f"line {line_number + error.lineno - 1}"
        raise LocatedError(location, f"not valid JSON ({error.msg}).") from None
    except ValueError as error:
        raise LocatedError(f"line {line_number}", str(error)) from None


def read_document(document: Any, mapping: ColumnMapping) -> list[LocatedRecord]:
    """Return the case fields in `document`: one case, a list, or an object that wraps a list."""
    defaults = None
    if isinstance(document, dict) and (key := _find_wrapper_key(document, mapping)):
        defaults = document.get("defaultTest")
        if key == "tests" and document.get("scenarios"):
            raise ValueError("promptfoo scenarios are not supported. List their tests in `tests`.")
        document = document[key]
    items = collect_rows(document) if isinstance(document, list) else [document]
    records = [(f"item {number}", item) for number, item in enumerate(items, 1)]
    return _extract_fields(records, mapping, defaults)


def _find_wrapper_key(document: dict[str, Any], mapping: ColumnMapping) -> str | None:
    """Return the key of the list of cases in `document`, or None if `document` is a case."""
    if isinstance(document.get("cases"), list):
        return "cases"
    if mapping.has_input(document):
        return None
    if "prompts" in document and "tests" in document:
        return "tests"
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    keys = [
        key
        for key, items in lists.items()
        if any(isinstance(item, dict) and mapping.has_input(item) for item in items)
    ]
    keys = keys or [key for key in _WRAPPER_KEYS if key in lists]
    if not keys:
        keys = [key for key, items in lists.items() if items and isinstance(items[0], dict)]
        return keys[0] if len(keys) == 1 and keys != ["assert"] else None
    if len(keys) > 1:
        raise ValueError(f"several lists contain cases: {', '.join(keys)}. Rename one to 'cases'.")
    return keys[0]


def _extract_fields(
    records: list[LocatedRecord], mapping: ColumnMapping, defaults: Any = None
) -> list[LocatedRecord]:
    for location, record in records:
        if not isinstance(record, dict):
            raise LocatedError(
                location, f"a case is an object with named fields, not {record!r:.60}."
            )
    if promptfoo.is_test_list(records):
        records = promptfoo.convert_tests(records, defaults, mapping)
    elif not mapping.columns and all(_has_single_target(record) for _, record in records):
        records = [
            (
                location,
                {"expected" if key == "target" else key: value for key, value in record.items()},
            )
            for location, record in records
        ]
    has_expected_column = False
    if mapping.columns and records:
        names = list(dict.fromkeys(name for _, record in records for name in record))
        indices = mapping.find_columns(names)
        records = [(location, _map_record(record, names, indices)) for location, record in records]
        has_expected_column = "expected" in indices
    has_input_columns = isinstance(mapping.columns.get("input"), list | tuple)
    for location, record in records:
        if "input" in record:
            values = record["input"].values() if has_input_columns else [record["input"]]
            if all(
                value is None or (isinstance(value, str) and not value.strip()) for value in values
            ):
                raise LocatedError(location, EMPTY_INPUT_ERROR)
    if has_expected_column:
        validate_expected_values(records)
    return records


def _has_single_target(record: dict[str, Any]) -> bool:
    """BIG-Bench-Hard names the expected value `target`. A list there would be alternatives."""
    return "expected" not in record and not isinstance(record.get("target", []), list)


def _map_record(record: dict[str, Any], names: list[str], indices: ColumnIndices) -> dict[str, Any]:
    fields = {}
    for field, index in indices.items():
        if isinstance(index, int):
            if names[index] in record:
                fields[field] = record[names[index]]
        elif field == "user_turns":
            turns = (record.get(names[column]) for column in index.values())
            fields[field] = [turn for turn in turns if turn not in (None, "")]
        elif any(names[column] in record for column in index.values()):
            fields[field] = {name: record.get(names[column]) for name, column in index.items()}
    return fields
