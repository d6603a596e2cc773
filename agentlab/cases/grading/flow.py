"""Grade one step of a trial, or the sequence of its tool calls."""

from collections.abc import Callable
from typing import Any

from agentlab.cases.case import Case, Step
from agentlab.cases.grading.answers import matches
from agentlab.models.messages import Reply
from agentlab.plain import digest_value, to_data, to_text
from agentlab.statuses import NOT_EXECUTED
from agentlab.trace import Span, Trace


def path_fault(trace: Trace, case: Case) -> str | None:
    """A path is followed when its steps occur in order. Every other call is a detour."""
    if not case.paths and case.detours is None:
        return None
    calls = [s for s in trace.tool_calls if not s.retries and s.status != "handed_over"]
    executed = [span for span in calls if span.status not in NOT_EXECUTED]
    followed = [path for path in case.paths or [[]] if _follows_path(executed, path)]
    if not followed:
        closest = min((_list_path_faults(executed, path) for path in case.paths), key=len)
        return "; ".join([_describe_calls(executed), *closest])
    detours = len(calls) - max(map(len, followed))
    if case.detours is not None and detours > case.detours:
        return f"{detours} detours, where {case.detours} are allowed; {_describe_calls(calls)}"
    return None


def describe_step(step: str | Step) -> str:
    """Return the tool of `step`, with any arguments that it requires."""
    if isinstance(step, str):
        return step
    return f"{step.tool}({_format_arguments(step.arguments)})" if step.arguments else step.tool


def _format_arguments(arguments: dict[str, Any]) -> str:
    # Each value is in a list, so that a string is quoted.
    return ", ".join(f"{k}={to_text([to_data(value)])[1:-1]}" for k, value in arguments.items())


def _describe_calls(calls: list[Span]) -> str:
    return f"called {', '.join(span.name for span in calls) or 'nothing'}"


def _list_path_faults(calls: list[Span], path: list[str | Step]) -> list[str]:
    """Describe each step of `path` that is not among `calls` after the steps before it."""
    faults = []
    start = 0
    for step in path:
        indexes = [index for index, span in enumerate(calls) if _matches_step(span, step)]
        namesakes = [span for span in calls[start:] if span.name == getattr(step, "tool", None)]
        if indexes and indexes[-1] >= start:
            start = 1 + next(index for index in indexes if index >= start)
        elif isinstance(step, Step) and namesakes:
            given = namesakes[0].input if isinstance(namesakes[0].input, dict) else {}
            actual = _format_arguments({k: given[k] for k in step.arguments if k in given})
            faults.append(f"expected {describe_step(step)}, got {step.tool}({actual})")
        elif indexes:
            faults.append(f"missing {describe_step(step)} after {calls[start - 1].name}")
        else:
            faults.append(f"missing {describe_step(step)}")
    return faults


def _follows_path(calls: list[Span], path: list[str | Step]) -> bool:
    remaining = iter(calls)
    return all(any(_matches_step(span, step) for span in remaining) for step in path)


def _matches_step(span: Span, step: str | Step) -> bool:
    if isinstance(step, str):
        return span.name == step
    arguments = span.input if isinstance(span.input, dict) else {}
    return span.name == step.tool and all(
        name in arguments and matches(arguments[name], value)
        for name, value in step.arguments.items()
    )


def grade_step(name: str | None = None) -> Callable[[Any, Trace], bool]:
    """A grader of one step, whatever came after it.

    With no `name`, a case expects the first tool call: a step of a path, or None for no call.
    With one, it expects the result of the `run.ask(name=...)` or tool of that name.
    """

    def grade_first_call(expected: Any, trace: Trace) -> bool:
        if expected is None or not trace.tool_calls:
            return expected is None and not trace.tool_calls
        step = expected if isinstance(expected, str) else Step.model_validate(expected)
        return _matches_step(trace.tool_calls[0], step)

    def grade_named_step(expected: Any, trace: Trace) -> bool:
        # The last, since repairs and retries carry the same name.
        span = next((span for span in reversed(trace.spans) if span.name == name), None)
        if span is None or span.status != "ok":
            return False
        return matches(get_span_result(span), expected)

    grader = grade_first_call if name is None else grade_named_step
    vars(grader)["grades_one_step"] = True
    vars(grader)["settings_digest"] = digest_value(("grade_step", name))
    return grader


def get_span_result(span: Span) -> Any:
    if span.kind != "model":
        return span.output
    return span.output.get("value", Reply(span.output["message"], span).text)
