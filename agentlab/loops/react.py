"""The ReAct loop: the model selects each tool call until it returns an answer."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from agentlab.errors import UsageError
from agentlab.loops.examples import Example, format_examples
from agentlab.loops.guard_monitor import GuardMonitor
from agentlab.loops.guards import Guards
from agentlab.loops.history import ConversationTurn, History, open_turn
from agentlab.loops.step_policy import PolicyHook
from agentlab.loops.tool_formats import select_tool_format
from agentlab.models import structured_output
from agentlab.models.messages import build_conversation
from agentlab.models.output_schema import get_optional_output_schema
from agentlab.run import Run
from agentlab.threads import must_await
from agentlab.tools import ToolCall, ToolResult, Tools
from agentlab.tools.registry import check_usage


@must_await
@check_usage("await react(run, task, Tools(...))")
async def react(
    run: Run,
    task: Any,
    tools: Tools,
    *,
    output: Any = None,
    system: str | None = None,
    examples: Iterable[Example] = (),
    history: History | None = None,
    max_steps: int = 10,
    guards: Guards | None = None,
    offer: Callable[[list[tuple[ToolCall, ToolResult]]], Sequence[str]] | None = None,
    **settings: Any,
) -> Any:
    """Let the model call tools until it answers.

    Args:
        run: The run that makes and records the calls.
        task: Text, a list of chat messages, or any other value, which is sent as JSON.
        tools: The tools that the model may call.
        output: The answer's type. Without one, the final text is returned.
        system: The system prompt.
        examples: Few-shot examples, each `(task, [(tool, arguments, result), ...], answer)`.
        history: A list of chat messages or a `ShortTerm`. It is sent before `task`, and this turn
            is added to it, with its tool calls and results.
        max_steps: The maximum number of model turns.
        guards: Limits on calls and checks on the answer. Defaults to `Guards()`.
        offer: Maps the calls and results so far to the tool names for the next step.
        settings: Request fields for each call.
    """
    async with open_turn(run, task, history) as turn:
        hook = PolicyHook(run, task, tools, has_history=turn.has_earlier_turns)
        run = hook.run
        tools, examples = hook.reduce_prompt(tools, examples, has_offer=offer is not None)
        monitor = GuardMonitor(run, task, tools, guards, turn)
        output_schema = get_optional_output_schema(output)
        offered_tools = monitor.tools
        tool_format = select_tool_format(run.model, monitor.tools, output_schema)
        messages = build_conversation(
            [system, tool_format.instruction],
            format_examples(tool_format, examples),
            turn.format_prompt(tool_format.format_history),
        )
        for step in hook.iter_steps(max_steps):
            if advice := await monitor.run_check_in(step):
                messages.append({"role": "user", "content": advice})
            if offer:
                offered_tools = monitor.select_tools(list(offer(list(monitor.history))))
                tool_format = select_tool_format(run.model, offered_tools, output_schema)
            reply = hook.propose_reply(messages, offered_tools, tool_format, output_schema)
            if reply is None:
                reply = await run.chat(messages, name="react", **(tool_format.settings | settings))
            parsed = tool_format.parse_reply(reply, turn.first_step + step)
            messages.append(parsed.message)
            if parsed.calls:
                results = await monitor.execute_calls(parsed.calls, offered_tools, parsed.message)
                for call, result in zip(parsed.calls, results, strict=True):
                    messages.append(tool_format.format_result(call, result.text()))
                continue
            answer = answer_text = parsed.answer
            problem = parsed.problem
            if output_schema and not problem:
                try:
                    answer = structured_output.parse_output(
                        parsed.answer, output_schema, reply.span.notes
                    )
                except structured_output.OutputParseError as error:
                    problem = str(error)
            if problem:
                reply.span.notes.append(problem)
                messages.append({"role": "user", "content": problem})
                if not (parsed.answer and run.model.native_tools and step + 1 < max_steps):
                    monitor.record_unusable_reply(reply.status_if_unusable, problem)
                    continue
                # Only the answer's format is invalid, so request it again with the output schema.
                answer_settings = settings | {"tool_choice": None, "parallel_tool_calls": None}
                answer = await run.ask(messages, output, name="answer", **answer_settings)
                messages.append(tool_format.format_answer(answer))
                answer_text = messages[-1]["content"]
            if not (retry_prompt := await monitor.validate_answer(answer)):
                turn.add_answer(answer_text, messages[-1])
                return answer
            messages.append({"role": "user", "content": retry_prompt})
        raise monitor.create_error("step_limit", f"No answer after {max_steps} steps.")


@must_await
@check_usage("await one_step(run, task, Tools(...))")
async def one_step(
    run: Run,
    task: Any,
    tools: Tools,
    *,
    system: str | None = None,
    examples: Iterable[Example] = (),
    guards: Guards | None = None,
    **settings: Any,
) -> list[ToolResult]:
    """Make one model call, and return the results of the tool calls that it requests.

    `run`, `task`, `tools`, `system`, `examples`, `guards` and `settings` are as in `react`.
    """
    if "history" in settings:
        raise UsageError("one_step gives no answer, so it takes no history=. Use react.")
    monitor = GuardMonitor(run, task, tools, guards, ConversationTurn([]))
    tool_format = select_tool_format(run.model, monitor.tools, None)
    messages = build_conversation(
        [system, tool_format.instruction], format_examples(tool_format, examples), task
    )
    reply = await run.chat(messages, name="one_step", **(tool_format.settings | settings))
    parsed = tool_format.parse_reply(reply, 0)
    if parsed.problem:
        raise monitor.create_error(reply.status_if_unusable, parsed.problem)
    return await monitor.execute_calls(parsed.calls) if parsed.calls else []
