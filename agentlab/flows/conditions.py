"""The description of a rule's condition, for traces and diagrams."""

import inspect
import linecache
from types import CodeType
from typing import Any

from agentlab.tools.wrappers import get_function_name


def describe_condition(condition: Any) -> str:
    """Return the name of the function `condition`, or its source if it is a lambda."""
    name = get_function_name(condition)
    return (name == "<lambda>" and _get_lambda_source(inspect.unwrap(condition))) or name.strip(
        "<>"
    )


def _get_lambda_source(function: Any) -> str:
    code = getattr(function, "__code__", None)
    if not isinstance(code, CodeType):
        return ""
    # `inspect` gives whole lines, which may hold several lambdas.
    positions = [
        ((first, start), (last, end))
        for first, last, start, end in code.co_positions()
        if first and last and start is not None and end
    ]
    lines = [line.encode() for line in linecache.getlines(code.co_filename)]
    if not (positions and lines):
        return ""
    first, start = min(position[0] for position in positions)
    last, end = max(position[1] for position in positions)
    if last > len(lines):
        return ""
    text = b"".join([*lines[first - 1 : last - 1], lines[last - 1][:end]])[start:]
    return " ".join(text.decode(errors="replace").split())
