"""One invocation of a tool's function: its timeout, result validation and serialization."""

import asyncio
import copy
import json
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from pydantic import ValidationError

from agentlab import threads
from agentlab.errors import StudyError, ToolError, TrialError, UsageError, describe_error
from agentlab.models.structured_output import format_validation_errors
from agentlab.plain import to_data
from agentlab.run import Run
from agentlab.run.context import has_ended
from agentlab.run.execution import get_first_error
from agentlab.statuses import ENDS_RUN, INFRASTRUCTURE
from agentlab.tools.resuming import call_tool_function
from agentlab.tools.tool import Tool

_SECRET_MASK = "**********"  # Pydantic's serialization of a secret.
_MAX_ITEMS = 1_000_000
_MAX_DEPTH = 3


async def invoke_tool(run: Run, tool: Tool, arguments: dict[str, Any]) -> Any:
    """Call `tool` once with `arguments` in `run`. Return its result, or raise TrialError."""
    # A separate task can be abandoned at the timeout even if it ignores cancellation.
    task = asyncio.create_task(_call_function(tool, arguments))
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    try:
        await asyncio.wait([task], timeout=tool.timeout)
    finally:
        abandoned = task.cancel()
    if abandoned:
        warning = "" if tool.risk == "read" else " It may still take effect."
        problem = f"{tool.name} gave no result in {tool.timeout:g} s and was abandoned.{warning}"
        raise TrialError("tool_timeout", problem)
    if task.cancelled() and not has_ended(run):
        raise TrialError("tool_error", f"{tool.name} awaited a task that was cancelled.")
    result = task.result()
    adapter = tool.signature.return_adapter
    try:
        result = adapter.validate_python(result) if adapter else result
        return list(result) if isinstance(result, Iterator) else result
    except ValidationError as error:
        details = format_validation_errors(error.errors())
        problem = f"{tool.name} ran, but its result is not valid. {details}"
        raise TrialError("bad_result", problem) from None


async def _call_function(tool: Tool, arguments: dict[str, Any]) -> Any:
    try:
        result = await call_tool_function(partial(tool.function, **arguments))
        if isinstance(result, AsyncIterator):
            return [item async for item in result]
        if _contains_iterator(result):
            return await threads.call_function(_read_iterators, result)
        return result
    except ToolError as error:
        raise TrialError("declined", str(error)) from error
    except (Exception, SystemExit) as error:
        cause = get_first_error(error) if isinstance(error, Exception) else error
        keeps_status = isinstance(cause, TrialError) and cause.status in ENDS_RUN | INFRASTRUCTURE
        if keeps_status or isinstance(cause, StudyError | UsageError):
            raise cause from cause.__cause__
        raise TrialError("tool_error", describe_error(error)) from error


def _contains_iterator(value: Any, depth: int = _MAX_DEPTH) -> bool:
    if type(value) not in (dict, list, tuple):
        return isinstance(value, Iterator)
    items = value.values() if isinstance(value, dict) else value
    return depth > 0 and any(_contains_iterator(item, depth - 1) for item in items)


def _read_iterators(value: Any) -> Any:
    """Return `value` with lists for its iterators, since a result is serialized several times."""
    if isinstance(value, Iterator):
        items = list(islice(value, _MAX_ITEMS + 1))
        if len(items) > _MAX_ITEMS:
            raise ValueError(f"The result has more than {_MAX_ITEMS:,} items.")
        return items
    if not _contains_iterator(value):
        return value
    if isinstance(value, dict):
        return {key: _read_iterators(item) for key, item in value.items()}
    return type(value)(map(_read_iterators, value))


def serialize_result(tool: Tool, result: Any) -> Any:
    """Serialize the `result` of `tool` losslessly as JSON data, or raise TrialError."""
    if not (adapter := tool.signature.return_adapter):
        return to_data(result, consume=True)
    dump_by_name = partial(adapter.dump_python, result, mode="json", round_trip=True)
    for dump in (partial(to_data, result), dump_by_name):
        with suppress(ValueError):
            data = dump()
            restored = deserialize_result(tool, data)
            # A date in a plain dict is restored as text, which has the same JSON data.
            has_same_data = not isinstance(result, bytes) and to_data(restored) == to_data(result)
            if (has_same_data and _SECRET_MASK not in json.dumps(data)) or restored == result:
                return data
    problem = f"{tool.name} ran, but JSON cannot hold its result as the type that it declares."
    raise TrialError("bad_result", problem)


def deserialize_result(tool: Tool, data: Any) -> Any:
    """Deserialize `data` from `serialize_result` as the return type of `tool`."""
    if not (adapter := tool.signature.return_adapter):
        return copy.deepcopy(data)
    value = adapter.validate_json(json.dumps(data), by_name=True)
    return list(value) if isinstance(value, Iterator) else value
