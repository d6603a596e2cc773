"""The executions of a variant's `react` loop, as the steps that a rule could have taken."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from agentlab.analysis.patterns.conversations import (
    Conversation,
    SchemaSizes,
    read_conversations,
)
from agentlab.cases.case import Case
from agentlab.loops.rule_conditions import Fact, list_facts
from agentlab.loops.rule_policy import HAND_OVER_TOOL, list_message_calls, read_events
from agentlab.loops.rules import Event, get_triggers
from agentlab.models import json_actions
from agentlab.models.messages import get_message_text
from agentlab.results.data import Trial
from agentlab.tools.history import WriteInput
from agentlab.trace import Message, Span, Trace

_ACTION_DESCRIPTION = re.compile(r"^- ([\w-]+): (?s:.*?) Arguments: \{", re.MULTILINE)


@dataclass(eq=False)
class Step:
    """One action of the model. A turn with parallel calls has a step for each.

    Args:
        case: The id of the case.
        span: The model call.
        history: The task, and the tool calls before the action.
        calls: The call, followed by the later calls of the episode. Empty for a reply.
        reply: The reply, if that is the action.
        expected: The case's expected value.
    """

    case: str
    span: Span
    history: list[Event]
    calls: list[Event]
    reply: str | None
    expected: Any

    @property
    def trigger(self) -> str:
        """The most specific trigger of the last event."""
        return get_triggers(self.history[-1])[-1]

    @cached_property
    def facts(self) -> list[Fact]:
        """The facts of `history`, and of the call's arguments."""
        return list_facts(self.history, self.calls[0].arguments if self.calls else {})


@dataclass(eq=False)
class Episode:
    """The first turn of one execution of `react`.

    Args:
        conversation: Its events, with one decision per action.
        tools: The names of the tools that the model was offered.
        steps: The actions whose history a rule can read.
    """

    conversation: Conversation
    tools: frozenset[str]
    steps: list[Step] = field(default_factory=list)

    @property
    def case(self) -> str:
        """The id of the case."""
        return self.conversation.case

    @property
    def passed(self) -> bool:
        """Whether the trial passed."""
        return self.conversation.trial.passed is True

    @property
    def message(self) -> str:
        """The task, as text."""
        return self.conversation.events[0].text


def read_episodes(trials: Iterable[Trial], cases: Iterable[Case]) -> list[Episode]:
    """Return the episodes in `trials`, whose cases are `cases`.

    If the variant has loops with different tools, only the most frequent loop is read.
    """
    expected = {case.id: case.expected for case in cases}
    episodes = [
        episode
        for trial in trials
        for spans in _split_loops(trial.trace.spans)
        if (episode := _read_episode(trial, spans, expected[trial.case]))
    ]
    first_offers = [_list_tools(item.conversation.decisions[0].span) for item in episodes]
    counts = Counter(first_offers)
    most_frequent = max(counts, key=counts.__getitem__, default=None)
    pairs = zip(episodes, first_offers, strict=True)
    return [episode for episode, offered in pairs if offered == most_frequent]


def _split_loops(spans: list[Span]) -> Iterator[list[Span]]:
    """Yield the model and tool spans of each first turn of `react` that is not inside a tool."""
    loops: list[list[Span]] = []
    request: list[Message] = []
    nested_ids: set[int | None] = set()
    for span in spans:
        if span.parent in nested_ids or span.kind == "tool":
            nested_ids.add(span.id)
        if span.parent in nested_ids:
            continue
        if span.kind == "tool" and request:
            loops[-1].append(span)
        elif span.kind == "model" and span.name == "react":
            is_longer = 0 < len(request) < len(span.messages)
            if not (is_longer and span.messages[: len(request)] == request):
                loops.append([])
            loops[-1].append(span)
            request = span.messages
    for index, loop in enumerate(loops):
        earlier_tasks = [earlier[0].messages[-1] for earlier in loops[:index]]
        if not any(task in loop[0].messages[:-1] for task in earlier_tasks):
            yield loop


def _read_episode(trial: Trial, spans: list[Span], expected: Any) -> Episode | None:
    (original,) = read_conversations([replace(trial, trace=Trace(trial.trace.task_id, spans))])
    task_index = len(spans[0].messages) - 1
    if not original.events or original.events[0].kind != "user":
        return None
    conversation = Conversation(trial, original.events)
    tools = frozenset().union(*(_list_tools(span) for span in spans if span.kind == "model"))
    episode = Episode(conversation, tools)
    for decision in original.decisions:
        history = original.events[: decision.index]
        if _summarize_events(read_events(decision.span.messages[task_index:])) != (
            _summarize_events(history)
        ):
            break
        if decision.reply:
            conversation.decisions.append(decision)
            step = Step(trial.case, decision.span, history, [], decision.reply.text, expected)
            episode.steps.append(step)
        for index, call in enumerate(decision.calls, decision.index):
            conversation.decisions.append(replace(decision, index=index, calls=[call]))
            calls = [event for event in original.events[index:] if event.kind == "tool"]
            step = Step(trial.case, decision.span, original.events[:index], calls, None, expected)
            episode.steps.append(step)
    return episode if episode.steps else None


def _summarize_events(events: Sequence[Event]) -> list[tuple[Any, ...]]:
    return [(event.kind, event.tool, event.ok, event.data) for event in events]


def _list_tools(span: Span) -> frozenset[str]:
    """Return the names of the user's tools that the model call `span` offers, in either format."""
    names = list(SchemaSizes().measure(span))
    instruction = get_message_text(span.messages[0])
    _, introduction, tool_list = instruction.partition(json_actions.build_action_instruction({}))
    if introduction and not names:
        names = _ACTION_DESCRIPTION.findall(tool_list)
    return frozenset(names) - {json_actions.FINAL_ANSWER_ACTION, HAND_OVER_TOOL}


def find_read_only_tools(trials: Iterable[Trial]) -> set[str]:
    """Return the tools that `trials` executed and that are declared as reads."""
    calls = [span for trial in trials for span in trial.trace.tool_calls]
    others = {s.name for s in calls if not s.repeatable or isinstance(s.input, WriteInput)}
    return {span.name for span in calls if span.status == "ok"} - others


def read_examples(episodes: Sequence[Episode]) -> list[tuple[Any, list[Message]]]:
    """Return the task and other messages of each few-shot example that all `episodes` share."""
    preambles = [
        [message for message in item.steps[0].span.messages[:-1] if message["role"] != "system"]
        for item in episodes
    ]
    if not preambles or any(preamble != preambles[0] for preamble in preambles):
        return []
    examples = []
    messages: list[Message] = []
    for message in preambles[0]:
        messages.append(message)
        if message["role"] == "assistant" and not list_message_calls(message):
            examples.append((messages[0].get("content"), messages[1:]))
            messages = []
    return examples
