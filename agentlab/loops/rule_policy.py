"""A step policy made of rules. `distill_agent` writes one as Python source."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from agentlab import threads
from agentlab.loops.examples import Example
from agentlab.loops.rule_conditions import (
    Allowed,
    Vocabulary,
    list_facts,
    matches_facts,
    split_clauses,
)
from agentlab.loops.rules import (
    MAX_HISTORY_EVENTS,
    CallRule,
    Event,
    LinearClassifier,
    ReplyTemplate,
    extract_features,
    fill_template,
    get_triggers,
    predict_label,
    propose_calls,
    read_source,
)
from agentlab.loops.step_policy import Proposal, attribute_calls_to_code
from agentlab.models import json_actions
from agentlab.models.messages import get_answer_text, get_message_text
from agentlab.plain import to_text
from agentlab.run import Run
from agentlab.tools import ToolCall, Tools
from agentlab.trace import Message

REPLY_LABEL = "(reply)"
HAND_OVER_TOOL = "hand_over"
_MAX_NUMBER_COUNT = 2
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
_GROUNDING_NOTE = re.compile(r"The user was asked for \w+, and said [^.]*\.")


@dataclass(frozen=True)
class Rule:
    """An action, and the conditions under which code takes it.

    Args:
        name: The rule's name in a trace.
        action: The tool call or the reply.
        min_confidence: The probability that the classifier must give the action. 0 skips the test.
        facts: The allowed values of each of `list_facts`. None skips the test.
        clauses: The clauses that the message may consist of. A write requires them.
        requests: Sets of clauses, one of which the message must contain. None skips the test.
    """

    name: str
    action: CallRule | ReplyTemplate
    min_confidence: float = 0.0
    facts: Mapping[str, Allowed] | None = None
    clauses: Sequence[str] | None = None
    requests: Sequence[Sequence[str]] | None = None

    def allows_clauses(self, clauses: set[str]) -> bool:
        """Return whether a message that consists of `clauses` is a known request for the action."""
        has_request = self.requests is None or any(map(clauses.issuperset, self.requests))
        return bool(clauses) and has_request and clauses.issubset(self.clauses or ())

    @property
    def label(self) -> str:
        """The classifier's label for the action."""
        return self.action.tool if isinstance(self.action, CallRule) else REPLY_LABEL


@dataclass(frozen=True)
class RulePolicy:
    """Applies the first of `rules` whose conditions hold, at each step of `react`.

    Args:
        tools: The policy applies only to a loop that has all of these tools.
        rules: The rules, in order of priority.
        vocabulary: Describes the familiar messages. None treats every message as familiar.
        classifiers: The classifier of the next action, by trigger.
        read_only_tools: Tools with no declared risk that are known to be reads.
        example_count: The number of examples that `example_indexes` were selected from. A loop
            with another number keeps them all.
        example_indexes: The examples to send to the model. None keeps them all.
        dropped_tools: The tools that are not offered for a familiar message.
    """

    tools: Sequence[str]
    rules: Sequence[Rule] = ()
    vocabulary: Vocabulary | None = None
    classifiers: Mapping[str, LinearClassifier] = field(default_factory=dict)
    read_only_tools: Sequence[str] = ()
    example_count: int = 0
    example_indexes: Sequence[int] | None = None
    dropped_tools: Sequence[str] = ()

    def wrap_agent(self, agent: Callable[..., Any], name: str = "distilled") -> "PolicyAgent":
        """Return the variant `name`, which runs `agent` with this policy in its `react` loop."""
        return PolicyAgent(agent, self, name)

    def applies_to(self, tools: Tools) -> bool:
        return all(name in tools for name in self.tools)

    def reduce_prompt(
        self, task: Message, tools: Tools, examples: list[Example]
    ) -> tuple[Tools, list[Example]]:
        if self.example_indexes is not None and len(examples) == self.example_count:
            examples = [examples[index] for index in self.example_indexes]
        if self.dropped_tools and self._is_familiar(read_events([task])):
            tools = tools.only(
                *(tool.name for tool in tools if tool.name not in self.dropped_tools)
            )
        return tools, examples

    def propose_step(self, messages: list[Message], tools: Tools) -> Proposal | None:
        for rule, proposal in self.iter_proposals(read_events(messages)):
            if proposal.tool is None:
                return proposal
            if proposal.tool in tools:
                risk = tools[proposal.tool].risk
                is_read = risk == "read" or (risk is None and proposal.tool in self.read_only_tools)
                if is_read or rule.clauses is not None:
                    return proposal
        return None

    def iter_proposals(self, events: Sequence[Event]) -> Iterator[tuple[Rule, Proposal]]:
        """Yield each rule whose conditions hold after `events`, with the step that it proposes."""
        if not self._is_familiar(events):
            return
        triggers = get_triggers(events[-1])
        label = None
        confidence = 1.0
        if classifier := self.classifiers.get(triggers[-1]):
            label, confidence = predict_label(classifier, list_features(events))
        for rule in self.rules:
            is_predicted = label in (None, rule.label) and confidence >= rule.min_confidence
            if rule.action.after != triggers[-1] or (rule.min_confidence and not is_predicted):
                continue
            proposal = self._apply_rule(rule, events, confidence if is_predicted else 1.0)
            if proposal:
                yield rule, proposal

    def _is_familiar(self, events: Sequence[Event]) -> bool:
        return bool(events) and (not self.vocabulary or self.vocabulary.is_familiar(events[0].text))

    def _apply_rule(
        self, rule: Rule, events: Sequence[Event], confidence: float
    ) -> Proposal | None:
        action = rule.action
        if isinstance(action, ReplyTemplate):
            answer = fill_answer(action, events)
            if answer is None or (self.vocabulary and self.vocabulary.has_open_request(events)):
                return None
            proposal = Proposal(rule.name, answer=answer, confidence=confidence)
        else:
            calls = propose_new_calls(action, events)
            if not calls:
                return None
            if rule.clauses is not None:
                patterns = self.vocabulary.value_patterns if self.vocabulary else ()
                clauses = split_clauses(action, events, patterns)
                if len(calls) > 1 or not rule.allows_clauses(set(clauses)):
                    return None
            proposal = Proposal(rule.name, action.tool, calls[0], confidence=confidence)
        if rule.facts is None:
            return proposal
        facts = list_facts(events, proposal.arguments or {})
        return proposal if matches_facts(facts, rule.facts) else None


class PolicyAgent:
    """The variant `name`: `agent`, with `policy` as the step policy of its `react` loop."""

    _must_await = True  # `threads.is_async` does not inspect `__call__`.

    def __init__(self, agent: Callable[..., Any], policy: RulePolicy, name: str) -> None:
        self.agent = agent
        self.policy = policy
        self.__name__ = name
        self.fingerprint_parts = (agent, repr(policy))  # identifies the code in a recording

    async def __call__(self, run: Run, value: Any) -> Any:
        try:
            return await threads.call_function(
                self.agent, run.with_options(step_policy=self.policy), value
            )
        finally:
            attribute_calls_to_code(run.trace)


def list_features(events: Sequence[Event]) -> list[str]:
    """Return the features of `events` for the classifier of their trigger."""
    names = [feature.partition(" ")[2] for feature in extract_features(events)]
    names.append(f"numbers={min(len(_NUMBER.findall(events[0].text)), _MAX_NUMBER_COUNT)}")
    if any(_has_remaining_items(event.data, events) for event in events[:-1]):
        names.append("has_remaining_items")
    return list(filter(None, names))


def _has_remaining_items(data: Any, events: Sequence[Event]) -> bool:
    """Return whether the latest tool was called for some items of a list in `data`, but not all."""
    if isinstance(data, dict):
        return any(_has_remaining_items(value, events) for value in data.values())
    if not isinstance(data, list):
        return False
    calls = [event for event in events if event.tool == events[-1].tool]
    used = [value for call in calls for value in call.arguments.values()]
    rows = (item.values() if isinstance(item, dict) else [item] for item in data)
    return len({any(value in used for value in row) for row in rows}) == 2


def fill_answer(template: ReplyTemplate, events: Sequence[Event]) -> str | None:
    """Return the answer of `template` after `events`. None if a value would alter its JSON."""
    answer = fill_template(template, events)
    if answer and isinstance(template.parts[0], str) and answer.startswith(("{", "[")):
        sources = (part for part in template.parts if not isinstance(part, str))
        values = (value for source in sources for value in read_source(source, events))
        if any(isinstance(value, str) and to_text([value]) != f'["{value}"]' for value in values):
            return None
    return answer


def propose_new_calls(rule: CallRule, events: Sequence[Event]) -> list[dict[str, Any]]:
    """Return `propose_calls`, without the calls that were made with defaults or other types."""
    previous = [_to_text_items(event.arguments) for event in events if event.tool == rule.tool]
    return [
        arguments
        for arguments in propose_calls(rule, events)
        if not any(items <= _to_text_items(arguments) for items in previous)
    ]


def _to_text_items(arguments: Mapping[str, Any]) -> set[tuple[str, str]]:
    return {(name, to_text(value).removesuffix(".0")) for name, value in arguments.items()}


def read_events(messages: Sequence[Message]) -> list[Event]:
    """Return the task, which is the first of `messages`, and the tool calls that follow it.

    The list is empty if the messages hold anything that rules cannot read: an image, a correction,
    advice, or a result that was shortened or not executed.
    """
    task = messages[0].get("content")
    if not isinstance(task, str) or len(messages) > MAX_HISTORY_EVENTS:
        return []
    events = [Event("user", task)]
    pending: list[ToolCall] = []
    for message in messages[1:]:
        if message["role"] == "assistant":
            if pending or not (pending := list_message_calls(message)):
                return []
        elif pending and (event := _read_result(pending.pop(0), get_message_text(message))):
            events.append(event)
        else:
            return []
    return events


def list_message_calls(message: Message) -> list[ToolCall]:
    """Return the calls that the assistant `message` requests, in either tool format."""
    if calls := message.get("tool_calls"):
        return [ToolCall(call["function"]["name"], call["function"]["arguments"]) for call in calls]
    action = json_actions.parse_action(get_answer_text(message, False), False, False)
    return [ToolCall(*action)] if action and action[0] != json_actions.FINAL_ANSWER_ACTION else []


def _read_result(call: ToolCall, text: str) -> Event | None:
    if not (isinstance(call.data, dict) and text.startswith('{"success":')):
        return None
    result = json.loads(text)
    arguments = call.data
    if note := result.get("note"):
        if not _GROUNDING_NOTE.fullmatch(note):
            return None
        arguments = {}  # The user's answer replaced an argument, so those of `call` are not true.
    if not result["success"]:
        return Event("tool", result["error"] or "", call.name, arguments, ok=False)
    return Event("tool", to_text(result["data"]), call.name, arguments, result["data"])
