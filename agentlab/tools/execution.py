"""Execution of one tool call: retries, idempotency keys and recovery after a crash."""

import asyncio
from dataclasses import replace
from functools import partial
from typing import Any

from agentlab.errors import TrialError
from agentlab.plain import to_data, to_text
from agentlab.run import Run
from agentlab.run.effects import execute_effect
from agentlab.statuses import ENDS_RUN, POSSIBLY_EXECUTED
from agentlab.tools.history import reserve_idempotency_key
from agentlab.tools.invocation import deserialize_result, invoke_tool, serialize_result
from agentlab.tools.result import ToolResult
from agentlab.tools.resuming import get_call_store, wait_for_abandoned_threads
from agentlab.tools.schema import IDEMPOTENCY_KEY_PARAMETER
from agentlab.tools.tool import Tool
from agentlab.trace import Span

_BACKOFF_SECONDS = 0.1


async def execute_tool(run: Run, tool: Tool, arguments: dict[str, Any], call: Span) -> ToolResult:
    """Call `tool` with `arguments` in `run`. Each attempt is traced as a copy of `call`."""
    if not tool.signature.takes_key:
        return await _execute_with_retries(run, tool, arguments, call)
    key = reserve_idempotency_key(run, call)
    result = None
    try:
        keyed_arguments = arguments | {IDEMPOTENCY_KEY_PARAMETER: key}
        result = await _execute_with_retries(run, tool, keyed_arguments, call)
        return result
    finally:
        if not (result and result.success):  # A retry of this call must reuse the key.
            run.state.idempotency_keys.discard(key)


async def _execute_with_retries(
    run: Run, tool: Tool, arguments: dict[str, Any], call: Span
) -> ToolResult:
    attempt_count = 0
    failure_count = 0
    while True:
        span = replace(call, retries=attempt_count, notes=[])
        attempt_count += 1
        try:
            return ToolResult(True, await _execute_attempt(run, tool, arguments, span))
        except TrialError as error:
            # A span that never opened means that the budget rejected the step.
            if error.status in ENDS_RUN or span.status == "ok":
                raise
            failure = ToolResult(False, error=str(error), status=error.status)
        if failure.status == "in_doubt":
            await wait_for_abandoned_threads(run, tool.timeout)
            if not tool.repeatable and await _confirm_took_effect(run, span):
                return ToolResult(True, note="The user confirmed that this call took effect.")
        elif _is_retryable(failure.status) and failure_count < tool.retries:
            await asyncio.sleep(_BACKOFF_SECONDS * 2**failure_count)
            failure_count += 1
        else:
            return failure


def _is_retryable(status: str) -> bool:
    return status in POSSIBLY_EXECUTED and status != "bad_result"


async def _confirm_took_effect(run: Run, span: Span) -> bool:
    question = (
        f"The run was interrupted during {span.name}({to_text(span.input)}). "
        "Did that call take effect? If not, it will be made now."
    )
    return bool(await run.human(question, bool, topic="in_doubt"))


async def _execute_attempt(run: Run, tool: Tool, arguments: dict[str, Any], span: Span) -> Any:
    if run_parameter := tool.signature.run_parameter:
        with run.step(span) as child_run:
            execute = partial(invoke_tool, run, tool, arguments | {run_parameter: child_run})
            store = get_call_store(run)
            if store and not tool.repeatable:
                result = await store.call_once(child_run, tool, span, execute)
            else:
                result = await execute()
        span.output = to_data(result)
        return result
    results = []
    is_stored = tool.options.recorded or run.state.is_journaled

    async def invoke_and_serialize(span: Span) -> Any:
        results.append(await invoke_tool(run, tool, arguments))
        return serialize_result(tool, results[0]) if is_stored else to_data(results[0])

    data = await execute_effect(
        run, span, invoke_and_serialize, store=tool.options.recorded, producer=tool
    )
    # Deserialize the stored data, so that the first run and its replays get the same value.
    return results[0] if results and not is_stored else deserialize_result(tool, data)
