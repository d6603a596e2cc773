"""Built-in tool middleware. Any decorator that uses `functools.wraps` is middleware."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from agentlab import threads
from agentlab.errors import ToolError
from agentlab.tools.resuming import call_tool_function
from agentlab.tools.wrappers import get_function_name

Function = Callable[..., Any]


def authorised(allowed: Callable[[str, dict[str, Any]], Any]) -> Callable[[Function], Function]:
    """Decline a call unless `allowed(name, arguments)` is true."""

    def decorate(function: Function) -> Function:
        @wraps(function)
        async def call_if_authorised(*args: Any, **arguments: Any) -> Any:
            if not await threads.call_function(allowed, get_function_name(function), arguments):
                raise ToolError(f"Not authorised to call {get_function_name(function)} like this.")
            return await call_tool_function(partial(function, *args, **arguments))

        return call_if_authorised

    return decorate


def rate_limited(calls: int, seconds: float = 1.0) -> Callable[[Function], Function]:
    """Delay calls so that at most `calls` start in any `seconds`, across all decorated tools."""
    if calls < 1 or seconds <= 0:
        raise ValueError(
            f"rate_limited expects calls >= 1 and seconds > 0; got {calls=}, {seconds=}."
        )
    start_times: deque[float] = deque(maxlen=calls)

    def decorate(function: Function) -> Function:
        @wraps(function)
        async def call_rate_limited(*args: Any, **arguments: Any) -> Any:
            while (
                len(start_times) == calls
                and (delay := start_times[0] + seconds - time.monotonic()) > 0
            ):
                await asyncio.sleep(delay)
            start_times.append(time.monotonic())
            return await call_tool_function(partial(function, *args, **arguments))

        return call_rate_limited

    return decorate
