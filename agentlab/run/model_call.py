"""One model call of a run: its request fields, its limits and its cost."""

import asyncio
import copy
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from agentlab import trial_context
from agentlab.errors import TrialError, UsageError
from agentlab.models.messages import Reply, copy_messages
from agentlab.models.pricing import calculate_cost
from agentlab.models.request_adapter import OUTPUT_TOKEN_CEILING
from agentlab.models.usage import estimate_tokens, get_counted_usage, was_truncated
from agentlab.run.budget import Budget
from agentlab.run.context import RunContext, has_ended, limit_run, select_model
from agentlab.run.effects import can_record, check_deadline, execute_effect
from agentlab.trace import Message, Span

T = TypeVar("T")
_MAX_EMPTY_REPLIES = 3


async def call_model(
    run: RunContext, messages: list[Message], name: str, fields: dict[str, Any]
) -> Reply:
    """Send `messages` with the request `fields`, as a span called `name`.

    A refusal by the model is returned, not raised.
    """
    if run.state.study is None:
        trial = trial_context.get_isolated_context()
        if trial and trial.run and trial.run.state.study:
            return await _call_through_trial(run, trial.run, messages, name, fields)
        if trial is None and trial_context.running_trials.is_new_thread():
            raise UsageError(
                "A Run calls a model from a thread that belongs to no trial, so the call cannot be "
                "billed. Use the trial's run, or start the thread with asyncio.to_thread."
            )
    options = run.options
    settings, output_limit = _resolve_settings(run, fields)
    messages = copy_messages(messages, run.state.trace.get_last_messages())
    estimated_tokens = estimate_tokens(messages)
    for attempt in range(1, _MAX_EMPTY_REPLIES + 1):
        if has_ended(run):
            raise asyncio.CancelledError
        options.meter.admit_call(estimated_tokens)
        span = Span("model", name, model=options.model_name, messages=messages, input=settings)
        try:
            await execute_effect(run, span, partial(_send_request, run), producer=options.model)
            break
        except TrialError as error:
            if error.status != "empty_reply" or attempt == _MAX_EMPTY_REPLIES:
                raise
        finally:
            charge_call(run, span)
    span.notes += span.output.get("adapted", ())
    reply = Reply(_copy_message(span.output["message"]), span)
    if span.usage and was_truncated(estimated_tokens, span.usage):
        raise TrialError(
            "truncated",
            f"About {estimated_tokens} tokens were sent, and the server read {span.usage.input}.",
        )
    if reply.cut_off:
        span.notes.append(f"cut off at {output_limit}")
    return reply


def _copy_message(message: Message) -> Message:
    """Return a deep copy of `message`. Most hold only text, for which `dict` is far faster."""
    if all(value is None or type(value) is str for value in message.values()):
        return dict(message)
    return copy.deepcopy(message)


def _resolve_settings(run: RunContext, fields: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """Return the request fields of a call, and the name of the limit on its output."""
    options = run.options
    merged = {**options.model.settings, **options.settings, **fields}
    settings = {name: value for name, value in sorted(merged.items()) if value is not None}
    if settings.get("n", 1) != 1 or "model" in settings:
        raise ValueError("A call gets one reply from the run's model: drop n and model.")
    requested = settings.pop("max_completion_tokens", settings.pop("max_tokens", None))
    limit = options.budget.call_output_tokens
    # An explicit max_tokens overrides the default limit, but not one that was set.
    is_limit_set = "call_output_tokens" in options.budget.model_fields_set
    if requested is None or (is_limit_set and requested >= limit):
        settings["max_tokens"] = limit
        return settings, f"Budget(call_output_tokens={limit})"
    settings["max_tokens"] = requested
    return settings, f"max_tokens={requested}"


def _send_request(run: RunContext, span: Span) -> Coroutine[Any, Any, dict[str, Any]]:
    model = run.options.model
    request = {"model": model.name, "messages": span.messages, **span.input, **run.options.labels}
    request[OUTPUT_TOKEN_CEILING] = run.options.budget.call_output_tokens  # not sent
    if run.state.study:
        return run.state.study.call(model, request, span, run.state.clock.queued)
    return model.call(request, span, run.state.clock.queued)


def charge_call(run: RunContext, span: Span) -> None:
    """Add the call `span` to the run's meter and trace, and to the study's spending."""
    usage = get_counted_usage(span)
    if usage is None:
        return
    model = run.options.model
    trace = run.state.trace
    cost = calculate_cost(model.pricing, usage, span.at)
    run.options.meter.add(usage.input + usage.output, cost or 0.0)
    if trace.cost is None or cost is None or span.usage is None:
        trace.cost = None
    else:
        trace.cost += cost
    if run.state.study:
        run.state.study.charge(model, span)


async def _call_through_trial(
    run: RunContext,
    trial_run: RunContext,
    messages: list[Message],
    name: str,
    fields: dict[str, Any],
) -> Reply:
    """Make a call of the standalone `run` as a call of `trial_run`, which records and bills it."""
    if not can_record(trial_run):
        raise UsageError(
            "A recorded function or tool calls a model through its own Run, which a replay "
            "would not bill. Pass it the trial's run, and do not record it."
        )
    options = run.options
    check_deadline(run)
    options.meter.admit_call(estimate_tokens(messages))
    outer = select_model(trial_run, options.model).with_options(settings=options.settings)
    if "call_output_tokens" in options.budget.model_fields_set:
        outer = limit_run(outer, Budget(call_output_tokens=options.budget.call_output_tokens), name)
    call = call_model(outer, messages, name, fields)
    if trial_run.state.loop is asyncio.get_running_loop():
        reply = await call
    else:
        reply = await asyncio.wrap_future(submit_to_run_loop(trial_run, call))
    run.state.trace.spans.append(reply.span)
    charge_call(run, reply.span)
    return reply


def submit_to_run_loop(run: RunContext, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    """From another thread, schedule `coroutine` on the event loop and the clock of `run`."""
    loop = run.state.loop
    if loop is None or has_ended(run):
        coroutine.close()
        raise asyncio.CancelledError
    thread_context = run.state.clock.create_thread_context()

    async def run_on_clock() -> T:
        with thread_context:
            return await coroutine

    return asyncio.run_coroutine_threadsafe(run_on_clock(), loop)
