"""Conversion of trials into events, and into the decisions that the model made between them."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from agentlab.loops.rules import MAX_HISTORY_EVENTS, Event
from agentlab.models import json_actions
from agentlab.models.messages import get_answer_text, get_message_text
from agentlab.models.usage import estimate_tokens, get_counted_usage, measure_text
from agentlab.plain import compute_digest, to_text
from agentlab.results.data import Trial
from agentlab.statuses import NOT_FAILED
from agentlab.trace import Message, Span

CallKey = tuple[str, str]
_encode_canonical = json.JSONEncoder(sort_keys=True, default=str).encode


@dataclass(slots=True, eq=False)
class Decision:
    """One model call, and the action that it chose. A failed or unusable call has no action.

    Args:
        index: The number of events before it.
        span: The model call.
        input_tokens: Its input tokens, as reported or else estimated.
        output_tokens: Its output tokens, as reported or else estimated.
        token_scale: `input_tokens` divided by the estimate from the request's text.
        calls: The tool calls that it requested, if the trace has the results of them all.
        reply: Its reply to the user.
    """

    index: int
    span: Span
    input_tokens: int
    output_tokens: int
    token_scale: float
    calls: list[Event] = field(default_factory=list)
    reply: Event | None = None

    @property
    def tokens(self) -> int:
        """The sum of the input and output tokens."""
        return self.input_tokens + self.output_tokens


@dataclass(slots=True, eq=False)
class Conversation:
    """The `events` and `decisions` of one agent in `trial`. A sub-agent has its own.

    `preamble_length` is the number of messages before the task in the first request: the system
    prompt, and few-shot examples or earlier history.
    """

    trial: Trial
    events: list[Event] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    preamble_length: int = 0

    @property
    def case(self) -> str:
        """The id of the trial's case."""
        return self.trial.case

    def get_history(self, decision: Decision) -> list[Event]:
        """Return the events before `decision` that a rule can read."""
        return self.get_events_before(decision.index)

    def get_events_before(self, index: int) -> list[Event]:
        """Return the events before `index` that a rule can read."""
        return self.events[max(0, index - MAX_HISTORY_EVENTS) : index]


def get_call_key(tool: str, arguments: Mapping[str, Any]) -> CallKey:
    """Return a hashable value that is equal for calls of `tool` with equal `arguments`."""
    return tool, _encode_canonical(arguments)


def estimate_event_tokens(event: Event) -> int:
    """Estimate the tokens that the tool call `event` and its result add to a prompt."""
    call = {"function": {"arguments": _encode_canonical(event.arguments)}}
    return estimate_tokens([{"content": event.text, "tool_calls": [call]}])


def read_conversations(trials: Iterable[Trial]) -> list[Conversation]:
    """Return the conversations of `trials` that have at least one model call."""
    schema_sizes = SchemaSizes()
    conversations = [
        _read_conversation(trial, spans, schema_sizes)
        for trial in trials
        for spans in _group_by_agent(trial.trace.spans)
    ]
    return [conversation for conversation in conversations if conversation.decisions]


def assign_folds(conversations: Iterable[Conversation], fold_count: int) -> dict[str, int]:
    """Return the fold of each case id. It does not depend on the order of `conversations`."""
    cases = sorted({conversation.case for conversation in conversations}, key=compute_digest)
    return {case: index % fold_count for index, case in enumerate(cases)}


def interleave_cases(conversations: Iterable[Conversation]) -> list[Conversation]:
    """Return `conversations` in a fixed pseudorandom order, in which cases take turns."""
    case_counts: Counter[str] = Counter()
    ranks = {}
    for conversation in conversations:
        case_counts[conversation.case] += 1
        ranks[conversation] = (case_counts[conversation.case], compute_digest([conversation.case]))
    return sorted(ranks, key=ranks.__getitem__)


def count_shared_messages(previous: Sequence[Message], current: Sequence[Message]) -> int:
    """Return the length of the common prefix of `previous` and `current`."""
    if current[: len(previous)] == previous:
        return len(previous)
    pairs = enumerate(zip(previous, current, strict=False))
    return next((index for index, (old, new) in pairs if old != new), len(current))


class SchemaSizes:
    """Estimates the tokens of tool schemas, without serializing those of every request."""

    def __init__(self) -> None:
        self._definitions: Any = None
        self._sizes: dict[str, int] = {}

    def measure(self, span: Span) -> dict[str, int]:
        """Return the tokens of each tool that the model call `span` offers, by name, in order."""
        definitions = span.input.get("tools") if isinstance(span.input, dict) else None
        if definitions != self._definitions:
            self._definitions = definitions
            self._sizes = {}
            for definition in definitions or ():
                match definition:
                    case {"function": {"name": str(name)}} | {"name": str(name)}:
                        self._sizes[name] = measure_text(to_text(definition)) // 4
        return self._sizes


def _group_by_agent(spans: list[Span]) -> list[list[Span]]:
    """Group the model and tool `spans` by the tool call that encloses them, if any."""
    scopes: dict[int | None, int | None] = {}
    groups: dict[int | None, list[Span]] = {}
    for span in spans:
        scope = None if span.parent is None else scopes.get(span.parent)
        scopes[span.id] = span.id if span.kind == "tool" else scope
        if span.kind in ("model", "tool"):
            groups.setdefault(scope, []).append(span)
    return list(groups.values())


def _read_conversation(trial: Trial, spans: list[Span], schema_sizes: SchemaSizes) -> Conversation:
    conversation = Conversation(trial)
    events = conversation.events
    steps = _group_by_model_call(spans)
    previous: Span | None = None
    previous_messages: list[Message] = []
    previous_tool_count = 0
    message_tokens = 0
    for span, tool_spans in steps:
        tool_events = [_read_tool_event(tool_span) for tool_span in tool_spans]
        if span is None:
            events += tool_events
            continue
        messages = span.messages  # A loaded span builds this list on each access.
        shared_count = count_shared_messages(previous_messages, messages)
        if shared_count < len(previous_messages):
            message_tokens = estimate_tokens(messages)
        else:
            message_tokens += estimate_tokens(messages[shared_count:])
        user_texts = _read_user_texts(messages, shared_count, previous_tool_count)
        if previous is None:
            conversation.preamble_length = len(messages) - len(user_texts)
        if previous and user_texts and user_texts[0] in previous.notes:
            # The loop rejected the previous reply, and this message is its error text.
            if events and conversation.decisions[-1].reply is events[-1]:
                conversation.decisions[-1].reply = None
                events.pop()
        elif user_texts:
            events.append(Event("user", "\n".join(user_texts)))
        estimate = message_tokens + sum(schema_sizes.measure(span).values())
        decision = _create_decision(len(events), span, estimate)
        conversation.decisions.append(decision)
        requested_count, reply_text = _read_action(span, bool(tool_spans))
        if reply_text:
            decision.reply = Event("reply", reply_text)
            events.append(decision.reply)
        elif len(tool_events) >= requested_count:
            decision.calls = tool_events[:requested_count]
        events += tool_events
        previous = span
        previous_messages = messages
        previous_tool_count = requested_count
    return conversation


def _group_by_model_call(spans: list[Span]) -> list[tuple[Span | None, list[Span]]]:
    """Pair each model call with the tool calls that follow it. Only a last attempt is kept."""
    steps: list[tuple[Span | None, list[Span]]] = [(None, [])]
    for span in spans:
        if span.kind == "model":
            steps.append((span, []))
            continue
        tool_spans = steps[-1][1]
        for index, earlier in enumerate(tool_spans if span.retries else ()):
            if earlier.status != "ok" and (earlier.name, earlier.input) == (span.name, span.input):
                tool_spans[index] = span
                break
        else:
            tool_spans.append(span)
    return steps


def _read_tool_event(span: Span) -> Event:
    arguments = span.input if isinstance(span.input, dict) else {"": span.input}
    if span.status in NOT_FAILED - {"ok"}:  # The result is unknown, so the text is empty.
        return Event("tool", "", span.name, arguments, ok=False)
    if span.status != "ok":
        return Event("tool", span.error or span.status, span.name, arguments, ok=False)
    data = span.output
    text = data if isinstance(data, str) else span.shown or to_text(data)
    return Event("tool", text, span.name, arguments, data)


def _read_user_texts(messages: list[Message], start: int, result_count: int) -> list[str]:
    """Return the user messages at or after `start` that no assistant message follows.

    This omits few-shot examples. `result_count` tool results precede the user's messages, and
    in the JSON action format they have the user's role.
    """
    index = len(messages)
    while index > start and messages[index - 1].get("role") != "assistant":
        index -= 1
    trailing = messages[index:]
    if result_count and trailing and is_action_result(trailing[0]):
        trailing = trailing[result_count:]
    return [get_message_text(message) for message in trailing if message.get("role") == "user"]


def is_action_result(message: Message) -> bool:
    """Return whether `message` is a tool result in the JSON action format."""
    return message.get("role") == "user" and get_message_text(message).startswith('{"success":')


def _create_decision(index: int, span: Span, estimated_tokens: int) -> Decision:
    usage = get_counted_usage(span)
    if usage:
        input_tokens = usage.input
        output_tokens = usage.output
    elif span.status == "ok":
        input_tokens = estimated_tokens
        output_tokens = estimate_tokens([_get_reply_message(span)])
    else:
        input_tokens = 0
        output_tokens = 0
    token_scale = input_tokens / max(1, estimated_tokens)
    return Decision(index, span, input_tokens, output_tokens, token_scale)


def _get_reply_message(span: Span) -> Message:
    message = span.output.get("message") if isinstance(span.output, dict) else None
    return message or {}


def _read_action(span: Span, has_tool_calls: bool) -> tuple[int, str]:
    """Return the number of tool calls that the model call `span` requested, or else its reply."""
    message = _get_reply_message(span)
    if span.status != "ok" or not message:
        return 0, ""
    if tool_calls := message.get("tool_calls"):
        return len(tool_calls), ""
    text = get_answer_text(message, False)
    if '"tool"' in text:
        match json_actions.parse_action(text, False, True):
            case (json_actions.FINAL_ANSWER_ACTION, answer):
                return 0, answer
            case (_, _) if has_tool_calls:
                return 1, ""
    return 0, text
