"""The representation into which every log format is converted."""

from dataclasses import dataclass, field
from typing import Any, Literal

from agentlab.results.packing import EMPTY_HISTORY
from agentlab.trace import Message, Usage

Row = dict[str, Any]


@dataclass(slots=True, kw_only=True)
class Labels:
    """What a log states about a whole trial. None means that it is not stated.

    Args:
        task: The name of the set of cases within which `case` is unique.
        input: The case's input. If it is stated, turns are not inferred from user messages.
        purpose: Set if the calls are not a trial's own.
        step: The name of the step that a shadow accompanied.
        setups: The trace ids of the shared setups that the trial used.
    """

    variant: str | None = None
    task: str | None = None
    case: str | None = None
    repeat: int | None = None
    passed: bool | None = None
    score: float | None = None
    scores: dict[str, float] | None = None
    reason: str | None = None
    status: str | None = None
    error: str | None = None
    tags: list[str] | None = None
    input: Any = None
    output: Any = None
    expected: Any = None
    purpose: Literal["judge", "user", "shadow", "setup"] | None = None
    step: str | None = None
    setups: list[str] | None = None


@dataclass(slots=True, kw_only=True)
class Event:
    """A logged operation. The base class contributes only its identifiers, times and labels.

    Args:
        id: Identifies the operation, so that one which was exported twice counts once.
        parent_id: The `id` of the enclosing operation.
        session: Events with the same session form one conversation, and others never join it.
        trace: Events with the same trace are in one conversation, which may have more traces.
        start: Unix time in seconds.
        seconds: The duration.
        status: A status of `agentlab.statuses`, if the log has one.
        is_standalone: Whether the event's trace is a whole conversation, which no other joins.
    """

    id: str | None = None
    parent_id: str | None = None
    session: str | None = None
    trace: str | None = None
    start: float | None = None
    seconds: float | None = None
    error: str | None = None
    status: str | None = None
    labels: Labels | None = None
    is_standalone: bool = False


@dataclass(slots=True, kw_only=True)
class ModelCall(Event):
    """One request to a model, and its reply.

    Args:
        messages: The request. `EventLog` replaces it with the index `history`.
        settings: The other request fields, including `tools`.
        usage: A count of 0 is one that the log lacks.
        previous_response_id: The response whose conversation `messages` continues.
        has_instructions: Whether the first message is the `instructions` of a Responses request.
    """

    messages: list[Message] = field(default_factory=list)
    history: int = EMPTY_HISTORY
    reply: Message | None = None
    settings: Row = field(default_factory=dict)
    model: str | None = None
    name: str = "chat"
    usage: Usage | None = None
    finish_reason: str | None = None
    response_id: str | None = None
    previous_response_id: str | None = None
    has_instructions: bool = False


@dataclass(slots=True, kw_only=True)
class ToolExecution(Event):
    """A tool call that was logged separately from the messages. `call_id` is the API's call id."""

    name: str
    call_id: str | None = None
    arguments: Any = None
    result: Any = None
    decided_by: Literal["code", "model"] | None = None


@dataclass(slots=True, kw_only=True)
class HumanExchange(Event):
    """The agent's `text` on a `topic`, and a person's `answer`, as `to_otel` exports them."""

    topic: str
    text: Any = None
    answer: Any = None


@dataclass(slots=True, kw_only=True)
class Transcript(Event):
    """A whole conversation, in which each assistant message is the reply of one model call.

    Args:
        usage: The total of all calls.
        calls: What the log states about single calls, by the index of the reply in `messages`.
        history: The index with which `EventLog` replaces `messages`.
    """

    messages: list[Message]
    history: int = EMPTY_HISTORY
    settings: Row = field(default_factory=dict)
    model: str | None = None
    usage: Usage | None = None
    calls: dict[int, ModelCall] = field(default_factory=dict)
