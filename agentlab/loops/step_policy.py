"""The hook through which code proposes the next step of `react`, in place of a model call."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from agentlab.loops.examples import Example
from agentlab.loops.tool_formats import ToolFormat
from agentlab.models import structured_output
from agentlab.models.messages import Reply, to_messages
from agentlab.models.output_schema import OutputSchema
from agentlab.plain import to_text
from agentlab.run import Run
from agentlab.tools import ToolCall, Tools
from agentlab.trace import Message, Span, Trace

RULE_SPAN_PREFIX = "rule "


@dataclass(frozen=True)
class Proposal:
    """The step that `rule` proposes: a call of `tool` with `arguments`, or else `answer`.

    `answer` is text as the model would write it, which is JSON for a typed output.
    """

    rule: str
    tool: str | None = None
    arguments: dict[str, Any] | None = None
    answer: str = ""
    confidence: float = 1.0


class StepPolicy(Protocol):
    """The type of `RunOptions.step_policy`."""

    def applies_to(self, tools: Tools) -> bool:
        """Return whether the policy was written for a loop with `tools`."""

    def reduce_prompt(
        self, task: Message, tools: Tools, examples: list[Example]
    ) -> tuple[Tools, list[Example]]:
        """Return the subsets of `tools` and `examples` to send to the model for `task`."""

    def propose_step(self, messages: list[Message], tools: Tools) -> Proposal | None:
        """Return the step after `messages`, which start at the task, or None to ask the model."""


class PolicyHook:
    """Applies the step policy of `run`, if it has one, to one execution of a loop.

    The policy is ignored if `has_history` is true or `task` has several messages, because it would
    not see the earlier turns.

    Attributes:
        run: The loop's run. It has no policy, so that a loop inside a tool is unaffected.
    """

    def __init__(self, run: Run, task: Any, tools: Tools, has_history: bool = False) -> None:
        self.run = run
        self._task = task
        self._policy: StepPolicy | None = None
        self._task_index: int | None = None
        self._proposal_count = 0
        if (policy := run.options.step_policy) is None:
            return
        self.run = run.with_options(step_policy=None)
        roles = [message["role"] for message in to_messages(task)]
        is_first_turn = not has_history and roles in (["user"], ["system", "user"])
        if is_first_turn and isinstance(tools, Tools) and policy.applies_to(tools):
            self._policy = policy

    def reduce_prompt(
        self, tools: Tools, examples: Iterable[Example], has_offer: bool
    ) -> tuple[Tools, Iterable[Example]]:
        """Return the `tools` and `examples` to send. With `has_offer`, no tool is removed."""
        if self._policy is None:
            return tools, examples
        task = to_messages(self._task)[-1]
        subset, examples = self._policy.reduce_prompt(task, tools, list(examples))
        return (tools if has_offer else subset), examples

    def iter_steps(self, max_steps: int) -> Iterator[int]:
        """Yield step indexes until the model has had `max_steps` turns."""
        step = 0
        while step < max_steps + self._proposal_count:
            yield step
            step += 1

    def propose_reply(
        self,
        messages: list[Message],
        tools: Tools,
        tool_format: ToolFormat,
        output_schema: OutputSchema | None,
    ) -> Reply | None:
        """Return the policy's next step as a reply in `tool_format`, or None to ask the model.

        Args:
            messages: The loop's messages, which end with the task at the first step.
            tools: The tools that are offered at this step.
            tool_format: The format in which the loop parses the reply.
            output_schema: The schema that an answer must satisfy, if any.
        """
        if self._policy is None:
            return None
        if self._task_index is None:
            self._task_index = len(messages) - 1
        proposal = self._policy.propose_step(messages[self._task_index :], tools)
        if proposal is None:
            return None
        if proposal.tool is None:
            message = _format_answer(proposal.answer, tool_format, output_schema)
        else:
            call_id = f"rule_{len(messages)}"
            call = ToolCall(proposal.tool, to_text(proposal.arguments or {}), call_id)
            message = tool_format.format_call(call)
        if message is None:
            return None
        span = Span("step", RULE_SPAN_PREFIX + proposal.rule, output={"message": message})
        reply = Reply(message, span)
        turn = tool_format.parse_reply(reply, 0)
        # A tool result that is quoted in an answer must never be parsed as a tool call.
        if turn.problem or (turn.calls and proposal.tool is None):
            return None
        span.notes.append(f"confidence {proposal.confidence:.2f}")
        with self.run.step(span):
            self._proposal_count += 1
        return reply


def _format_answer(
    answer: str, tool_format: ToolFormat, output_schema: OutputSchema | None
) -> Message | None:
    """Return the message that gives `answer`, or None if it does not satisfy `output_schema`."""
    if output_schema is None:
        return tool_format.format_answer(answer)
    try:
        return tool_format.format_answer(structured_output.parse_output(answer, output_schema, []))
    except structured_output.OutputParseError:
        return None


def attribute_calls_to_code(trace: Trace) -> None:
    """Set `decided_by` to "code" on each tool call in `trace` that a rule proposed.

    Call it after the loops have ended: while they run, such a call is checked as the model's.
    """
    follows_rule: dict[int | None, bool] = {}
    for span in trace.spans:
        if span.kind == "model":
            follows_rule[span.parent] = False
        elif span.kind == "step" and span.name.startswith(RULE_SPAN_PREFIX) and span.output:
            follows_rule[span.parent] = True
        elif span.kind == "tool" and follows_rule.get(span.parent):
            span.decided_by = "code"
