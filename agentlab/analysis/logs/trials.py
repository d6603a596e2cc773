"""Construction of trials and cases from conversations."""

from collections import defaultdict
from dataclasses import dataclass, field, fields, replace
from typing import Any

from agentlab.analysis.logs.event_log import EventLog
from agentlab.analysis.logs.linking import Conversation, group_conversations
from agentlab.analysis.logs.records import (
    Event,
    HumanExchange,
    Labels,
    ModelCall,
    ToolExecution,
    Transcript,
)
from agentlab.analysis.logs.traces import TraceBuilder
from agentlab.cases.case import Case
from agentlab.models.messages import get_message_text
from agentlab.results.data import Trial
from agentlab.statuses import INFRASTRUCTURE
from agentlab.trace import Shadow, Share, Trace

DEFAULT_VARIANT = "logs"
_LABEL_NAMES = [label.name for label in fields(Labels)]


@dataclass
class LoggedStudy:
    """The `trials` of a log, their `cases` by id, and the shared `setups` of an exported study."""

    trials: list[Trial] = field(default_factory=list)
    cases: dict[str, Case] = field(default_factory=dict)
    setups: list[Trace] = field(default_factory=list)


def build_study(log: EventLog, default_model: str) -> LoggedStudy:
    """Return a trial for each conversation of `log`. `default_model` names unnamed models."""
    labelled = [(each, _merge_labels(each.events)) for each in group_conversations(log)]
    builder = TraceBuilder(log, default_model)
    conversations = [
        (conversation, labels)
        for conversation, labels in labelled
        if labels.purpose is None and _is_trial(conversation)
    ]
    logged_labels = [replace(labels) for _, labels in conversations]
    _assign_identities(conversations)
    study = LoggedStudy()
    for conversation, labels in conversations:
        messages = _find_user_messages(conversation, log) if labels.input is None else {}
        first_message = messages.pop(next(iter(messages))) if messages else labels.input
        task_id = f"{labels.variant}/{labels.case}/{labels.repeat}"
        trace = builder.build_trace(task_id, conversation.events, messages)
        trial = _build_trial(conversation, labels, trace)
        study.trials.append(trial)
        if trial.case not in study.cases:
            study.cases[trial.case] = _build_case(trial, first_message, labels)
    _attach_overhead(study, logged_labels, labelled, builder)
    return study


def _merge_labels(events: list[Event]) -> Labels:
    """Return the last value that `events` state for each label."""
    merged = Labels()
    for event in events:
        if event.labels:
            for name in _LABEL_NAMES:
                if (value := getattr(event.labels, name)) is not None:
                    if name == "scores":
                        value = (merged.scores or {}) | value
                    setattr(merged, name, value)
    return merged


def _is_trial(conversation: Conversation) -> bool:
    """Return False for a trace of unrelated spans, such as those of a health check."""
    agent_types = (ModelCall, ToolExecution, Transcript)
    return any(isinstance(e, agent_types) or e.is_standalone for e in conversation.events)


def _assign_identities(conversations: list[tuple[Conversation, Labels]]) -> None:
    """Complete the labels of `conversations` with a unique variant, case and repeat."""
    has_several_tasks = len({labels.task for _, labels in conversations}) > 1
    case_ids = {labels.case for _, labels in conversations}
    used: set[tuple[str, str, int]] = set()
    unnumbered = []
    for number, (conversation, labels) in enumerate(conversations, 1):
        labels.variant = labels.variant or DEFAULT_VARIANT
        if labels.case is None:
            labels.case = next((e.session for e in conversation.events if e.session), str(number))
            while labels.case in case_ids:
                labels.case += "'"
            case_ids.add(labels.case)
        elif has_several_tasks and labels.task:
            labels.case = f"{labels.task}/{labels.case}"
        if labels.repeat is None or (labels.variant, labels.case, labels.repeat) in used:
            unnumbered.append((labels, labels.variant, labels.case))
        else:
            used.add((labels.variant, labels.case, labels.repeat))
    next_repeats: dict[tuple[str, str], int] = defaultdict(int)
    for labels, variant, case in unnumbered:
        while (variant, case, next_repeats[variant, case]) in used:
            next_repeats[variant, case] += 1
        labels.repeat = next_repeats[variant, case]
        next_repeats[variant, case] += 1


def _build_trial(conversation: Conversation, labels: Labels, trace: Trace) -> Trial:
    trial = Trial(
        str(labels.variant),
        str(labels.case),
        labels.repeat or 0,
        trace,
        status=labels.status or "ok",
        passed=labels.passed,
        output=labels.output,
        error=labels.error,
        latency=_measure_latency(conversation.events),
        reason=labels.reason,
        score=labels.score,
        scores=labels.scores,
    )
    last_call = conversation.main_calls[-1] if conversation.main_calls else None
    if (
        last_call
        and last_call.reply
        and labels.output is None
        and labels.input is None
        and not labels.error
    ):
        replies = (call.reply for call in reversed(conversation.main_calls) if call.reply)
        trial.output = next(filter(None, map(get_message_text, replies)), None)
    if last_call and last_call.error and labels.status is None and labels.passed is None:
        trial.status = "endpoint_error"
        trial.error = last_call.error
    if trial.status in INFRASTRUCTURE:
        trial.passed = None
    return trial


def _measure_latency(events: list[Event]) -> float | None:
    """Return the seconds during which any of `events` ran, which excludes waiting for the user."""
    timed = [e for e in events if e.seconds is not None and not isinstance(e, HumanExchange)]
    timed_traces = {
        event.trace for event in timed if not isinstance(event, ModelCall | ToolExecution)
    }
    for event in events:
        is_covered = event.trace is not None and event.trace in timed_traces
        if isinstance(event, ModelCall) and event.seconds is None and not is_covered:
            return None
    if not timed:
        return None
    total = sum(event.seconds or 0.0 for event in timed if event.start is None)
    intervals = sorted((e.start, e.seconds or 0.0) for e in timed if e.start is not None)
    covered_until = 0.0
    for start, seconds in intervals:
        offset = start - intervals[0][0]
        total += max(0.0, offset + seconds - max(offset, covered_until))
        covered_until = max(covered_until, offset + seconds)
    return round(total, 6)


def _find_user_messages(conversation: Conversation, log: EventLog) -> dict[int, str]:
    """Return the user's messages in `conversation`, by the id of the first call that read each."""
    texts = {}
    previous = None
    for call in conversation.main_calls:
        is_retry = previous is not None and previous.history == call.history
        previous = call
        messages = [] if is_retry else log.histories.get_new_messages(call.history)
        text = "\n\n".join(get_message_text(m) for m in messages if m["role"] == "user")
        if text.strip():
            texts[id(call)] = text
    return texts


def _build_case(trial: Trial, first_message: Any, labels: Labels) -> Case:
    """Return the case that repeats the user's messages in `trial`, from `first_message` on."""
    # An explicit None would make the default grader require None as the output.
    expected = {} if labels.expected is None else {"expected": labels.expected}
    return Case(
        id=trial.case,
        input=first_message,
        user_turns=[span.output for span in trial.trace.spans if span.ends_turn and span.output],
        tags=labels.tags or [],
        **expected,
    )


def _attach_overhead(
    study: LoggedStudy,
    trial_labels: list[Labels],
    conversations: list[tuple[Conversation, Labels]],
    builder: TraceBuilder,
) -> None:
    """Attach the judges, users, shadows and setups in `conversations` to the trials of `study`."""
    trials: dict[tuple[Any, ...], list[Trial]] = defaultdict(list)
    sharing: dict[str | None, list[Trial]] = defaultdict(list)
    for trial, labels in zip(study.trials, trial_labels, strict=True):
        trials[labels.variant, labels.task, labels.case, labels.repeat].append(trial)
        for trace_id in labels.setups or ():
            sharing[trace_id].append(trial)
    for conversation, labels in conversations:
        if labels.purpose is None:
            continue
        trace = builder.build_trace(labels.purpose, conversation.events)
        owners = trials[labels.variant, labels.task, labels.case, labels.repeat]
        if labels.purpose == "setup":
            users = sharing[conversation.events[0].trace]
            for index, trial in enumerate(users):
                trial.trace.shares.append(Share(len(study.setups), index, len(users)))
            study.setups.append(trace)
        elif owners and labels.purpose == "judge":
            next((owner for owner in owners if not owner.judging), owners[0]).judging = trace
        elif owners and labels.purpose == "user":
            owners[0].user_trace = trace
        elif owners:
            status = labels.status or "ok"
            shadow = Shadow(
                str(labels.step), None, None, labels.passed, status, labels.error, trace
            )
            owners[0].trace.shadows.append(shadow)
