"""Berkeley Function Calling Leaderboard, `simple_python` (Yan et al., 2024; Apache-2.0)."""

import json
import random
import re
from typing import Any

from agentlab import Case, tool
from agentlab.tools import Tool
from public_data import fetch

_TYPES = {"dict": "object", "float": "number", "tuple": "array"}
_SCALARS = ("string", "integer", "float", "boolean")


def sample(size: int, seed: int) -> tuple[list[Case], list[Tool]]:
    """Cases, and the one right tool for each. Names differ, and no argument is nested."""
    questions, answers = (
        map(json.loads, fetch(f"bfcl/{folder}BFCL_v4_simple_python.json").splitlines())
        for folder in ("", "possible_answer/")
    )
    rows = [pair for pair in zip(questions, answers, strict=True) if _is_flat(pair[0])]
    random.Random(seed).shuffle(rows)
    by_name = {_name(row): (row, answer) for row, answer in reversed(rows)}
    chosen = [pair for pair in rows if by_name[_name(pair[0])][0] is pair[0]][:size]
    cases = [
        Case(
            id=row["id"],
            input={"question": row["question"][0][0]["content"], "place": place},
            expected={
                "tool": _name(row),
                "accepted": next(iter(answer["ground_truth"][0].values())),
            },
        )
        for place, (row, answer) in enumerate(chosen)
    ]
    return cases, [_tool(row) for row, _ in chosen]


def arguments_fit(given: dict[str, Any], accepted: dict[str, list[Any]]) -> bool:
    """Each argument has an accepted value. "" among those means that it may be left out."""
    return given.keys() <= accepted.keys() and all(
        _plain(given.get(name, "")) in map(_plain, values) for name, values in accepted.items()
    )


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return re.sub(r"[ ,./\-_*^]", "", value).lower().replace("'", '"')
    return [_plain(item) for item in value] if isinstance(value, list) else value


def _name(row: dict[str, Any]) -> str:
    return str(row["function"][0]["name"]).replace(".", "_")


def _is_flat(row: dict[str, Any]) -> bool:
    fields = row["function"][0]["parameters"]["properties"].values()
    return all(field.get("items", field)["type"] in _SCALARS for field in fields)


def _tool(row: dict[str, Any]) -> Tool:
    function = row["function"][0]
    return tool(
        lambda **arguments: None,  # calls are compared, never carried out
        name=_name(row),
        description=function["description"],
        parameters=_schema(function["parameters"]),
    )


def _schema(part: dict[str, Any]) -> dict[str, Any]:
    schema = {key: value for key, value in part.items() if key != "optional"}
    schema["type"] = _TYPES.get(part["type"], part["type"])
    if "items" in part:
        schema["items"] = _schema(part["items"])
    if "properties" in part:
        schema["properties"] = {name: _schema(field) for name, field in part["properties"].items()}
    return schema
