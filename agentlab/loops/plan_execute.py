"""The plan-and-execute loop: the model writes a plan, and code validates and executes it."""

from collections.abc import Iterable, Mapping
from typing import Any

from agentlab.loops.examples import Example, to_tool_result
from agentlab.loops.guard_monitor import GuardMonitor
from agentlab.loops.guards import Guards
from agentlab.loops.history import History, open_turn
from agentlab.loops.plan import (
    InvalidPlanError,
    PlanStep,
    build_plan_schema,
    parse_plan,
    resolve_references,
    select_ready_steps,
)
from agentlab.loops.tool_formats import read_tool_calls
from agentlab.models import structured_output
from agentlab.models.json_actions import format_tool_description
from agentlab.models.messages import build_conversation, to_messages
from agentlab.models.output_schema import (
    OutputSchema,
    build_response_format,
    get_optional_output_schema,
)
from agentlab.plain import to_text
from agentlab.run import Run
from agentlab.threads import must_await
from agentlab.tools import ToolCall, ToolResult, Tools
from agentlab.tools.registry import check_usage
from agentlab.trace import Message

_PLAN_INSTRUCTION = (
    'First reply with a plan, as JSON: {"steps": [{"tool": ..., "arguments": {...}}]}. Steps count '
    'from 1. An argument can be an earlier result: {"from_step": 1, "field": "id"}, with "" as the '
    "field for all of it. You will be shown the results, and then asked for the answer. The tools:"
)
_REPLAN_PROMPT = "Plan the steps that are still needed, if any."
_ANSWER_PROMPT = "Now give the answer."


@must_await
@check_usage("await plan_execute(run, task, Tools(...))")
async def plan_execute(
    run: Run,
    task: Any,
    tools: Tools,
    *,
    output: Any = None,
    system: str | None = None,
    examples: Iterable[Example] = (),
    history: History | None = None,
    max_steps: int = 10,
    max_replans: int = 2,
    guards: Guards | None = None,
    **settings: Any,
) -> Any:
    """Request a plan, execute it, and request the answer.

    `run`, `task`, `tools`, `output`, `system`, `examples`, `history`, `guards` and `settings`
    are as in `react`.

    Args:
        max_steps: The maximum number of tool calls, over all plans.
        max_replans: The maximum number of new plans after an invalid plan, a failed step or advice
            at a check-in.
    """
    async with open_turn(run, task, history) as turn:
        monitor = GuardMonitor(run, task, tools, guards, turn)
        if not monitor.tools:
            raise ValueError("plan_execute needs at least one tool; got an empty Tools().")
        output_schema = get_optional_output_schema(output)
        tool_descriptions = [
            format_tool_description(tool.name, tool.description, tool.parameters)
            for tool in monitor.tools
        ]
        instruction = "\n".join([_PLAN_INSTRUCTION, *tool_descriptions])
        messages = build_conversation(
            [system, instruction],
            _format_plan_examples(examples, output_schema),
            turn.format_prompt(_format_history),
        )
        response_format = build_response_format(
            build_plan_schema(monitor.tools, max_steps), run.model.typed_output
        )
        results: dict[int, ToolResult] = {}
        for _ in range(max_replans + 1):
            reply = await run.chat(messages, name="plan", **(response_format | settings))
            messages.append(reply.to_history_message())
            new_results: dict[int, ToolResult] = {}
            try:
                steps = parse_plan(reply, monitor.tools, results, max_steps - len(results))
                problem = await _execute_plan(run, steps, monitor, results, new_results)
            except InvalidPlanError as error:
                problem = str(error)
                reply.span.notes.append(problem)
            if problem is None:
                messages.append(_build_results_message(new_results, _ANSWER_PROMPT))
                answer = await _request_answer(run, messages, output, monitor, settings)
                turn.add_answer(messages[-1]["content"], messages[-1])
                return answer
            if len(results) >= max_steps:
                raise monitor.create_error("step_limit", f"No answer after {max_steps} steps.")
            messages.append(
                _build_results_message(new_results, _build_replan_prompt(problem, results))
            )
        raise monitor.create_error(
            "replan_limit", f"No plan of {max_replans + 1} worked. {problem}"
        )


async def _execute_plan(
    run: Run,
    steps: list[PlanStep],
    monitor: GuardMonitor,
    results: dict[int, ToolResult],
    new_results: dict[int, ToolResult],
) -> str | None:
    """Execute `steps`, and add each result to both `results` and `new_results`.

    Returns the reason that a new plan is needed, or None if every step succeeded.
    """
    planned = [
        ToolCall(step.tool, "" if step.dependencies else to_text(step.arguments)) for step in steps
    ]
    resent_numbers = {steps[index].number for index in monitor.find_resent_writes(planned)}
    while steps:
        if advice := await monitor.run_check_in(len(results)):
            return advice
        ready_steps = select_ready_steps(run, steps, monitor.tools)
        calls = [
            ToolCall(
                step.tool,
                to_text(resolve_references(step.arguments, results)),
                is_resent=step.number in resent_numbers,
            )
            for step in ready_steps
        ]
        for step, result in zip(ready_steps, await monitor.execute_calls(calls), strict=True):
            results[step.number] = result
            new_results[step.number] = result
        if failed_numbers := [
            step.number for step in ready_steps if not results[step.number].success
        ]:
            return f"Step {failed_numbers[0]} failed."
        steps = [step for step in steps if step.number not in results]
    return None


async def _request_answer(
    run: Run, messages: list[Message], output: Any, monitor: GuardMonitor, settings: dict[str, Any]
) -> Any:
    output_schema = get_optional_output_schema(output)
    while True:
        if output_schema:
            answer = await run.ask(messages, output, name="answer", **settings)
            messages.append(_build_message("assistant", output_schema.format_example(answer)))
        else:
            reply = await run.chat(messages, name="answer", **settings)
            messages.append(reply.to_history_message())
            answer = reply.text
            if reply.cut_off or not answer.strip() or _contains_plan_or_call(answer):
                problem = "That was not a whole answer. The steps are over: send a short answer."
                monitor.record_unusable_reply(reply.status_if_unusable, problem)
                messages.append(_build_message("user", problem))
                continue
        if not (retry_prompt := await monitor.validate_answer(answer)):
            return answer
        messages.append(_build_message("user", retry_prompt))


def _contains_plan_or_call(text: str) -> bool:
    for data, _ in structured_output.find_json_candidates(text, False, False):
        match data:
            case (
                {"steps": [] | [{"tool": _}, *_]}
                | {"name": _, "arguments": _}
                | {"tool": _, "arguments": _}
            ):
                return True
    return False


def _build_replan_prompt(problem: str, results: Mapping[int, ToolResult]) -> str:
    return f"{problem} {_REPLAN_PROMPT} The next step is number {max(results, default=0) + 1}."


def _build_results_message(results: Mapping[int, ToolResult], prompt: str) -> Message:
    lines = [f"Step {number}: {results[number].text()}" for number in sorted(results)]
    return _build_message("user", "\n".join([*lines, prompt]))


def _build_message(role: str, content: Any) -> Message:
    return {"role": role, "content": to_text(content)}


def _format_plan_examples(
    examples: Iterable[Example], output_schema: OutputSchema | None
) -> list[Message]:
    """Return `examples` as chat messages. The steps after a failed step form a new plan."""
    messages = []
    for task, steps, answer in examples:
        messages += to_messages(task)
        plan: list[dict[str, Any]] = []
        results: dict[int, ToolResult] = {}
        for number, (name, arguments, data) in enumerate(steps, 1):
            plan.append({"tool": name, "arguments": arguments})
            results[number] = to_tool_result(data)
            if not results[number].success:
                prompt = _build_replan_prompt(f"Step {number} failed.", results)
                messages += [
                    _build_message("assistant", {"steps": plan}),
                    _build_results_message(results, prompt),
                ]
                plan = []
                results = {}
        messages += [
            _build_message("assistant", {"steps": plan}),
            _build_results_message(results, _ANSWER_PROMPT),
        ]
        messages.append(
            _build_message(
                "assistant", output_schema.format_example(answer) if output_schema else answer
            )
        )
    return messages


def _format_history(history: list[Message]) -> list[Message]:
    """Return `history` with the tool calls of each turn written as one plan and its results."""
    messages = []
    calls: dict[str, ToolCall] = {}
    plan: list[dict[str, Any]] = []
    result_lines: list[str] = []
    for message in history:
        if message.get("tool_calls"):
            calls = read_tool_calls(message)
        elif call := calls.get(message.get("tool_call_id", "")):
            plan.append({"tool": call.name, "arguments": call.data})
            result_lines.append(f"Step {len(plan)}: {message['content']}")
        else:
            if message["role"] == "assistant":
                messages += [
                    _build_message("assistant", {"steps": plan}),
                    _build_message("user", "\n".join([*result_lines, _ANSWER_PROMPT])),
                ]
                plan = []
                result_lines = []
            messages.append(message)
    return messages
