"""The samples of an Inspect log. Each row has the log's header under the key "eval"."""

from typing import Any

from agentlab.analysis.logs.formats.bodies import describe_error, read_call
from agentlab.analysis.logs.formats.conversations import read_transcript
from agentlab.analysis.logs.messages import convert_settings
from agentlab.analysis.logs.records import Event, Labels, ModelCall, Row, ToolExecution
from agentlab.analysis.logs.values import (
    build_usage,
    decode_json,
    get_first,
    get_object,
    get_text,
    parse_interval,
    parse_number,
)
from agentlab.trace import Usage

_ATTACHMENT_PREFIX = "attachment://"
_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0, "yes": 1.0, "no": 0.0}
_COUNT_KEYS = {
    "input": "input_tokens",
    "output": "output_tokens",
    "cached": "input_tokens_cache_read",
    "cache_write": "input_tokens_cache_write",
    "reasoning": "reasoning_tokens",
    "cost": "total_cost",
}


def matches(row: Row) -> bool:
    """Return whether `row` is a sample."""
    return "epoch" in row and ("eval" in row or "model_usage" in row)


def read_events(row: Row) -> list[Event]:
    """Return the calls of the sample `row`. Those of its scorers form a judge's trace."""
    header = get_object(row, "eval")
    labels = _read_labels(row, header)
    trace = get_text(row, "uuid") or f"{get_text(header, 'eval_id', 'run_id')} {labels}"
    judge_trace = f"judge {trace}"
    attachments = get_object(row, "attachments")
    pool = _resolve_attachments(get_object(row, "events_data").get("messages") or [], attachments)
    events: list[Event] = []
    is_scoring = False
    for logged in row.get("events") or ():
        is_scoring = is_scoring or logged.get("type") in ("scorers", "scorer")
        if logged.get("event") not in ("model", "tool"):
            continue
        fields = _resolve_attachments(logged | {"call": None}, attachments)
        common: Row = {
            "trace": judge_trace if is_scoring else trace,
            "error": describe_error(fields.get("error")),
            **parse_interval(fields.get("timestamp"), fields.get("completed")),
        }
        if fields["event"] == "model":
            events.append(_read_model_call(fields, pool, common))
        else:
            execution = ToolExecution(name=fields["function"], call_id=fields.get("id"), **common)
            execution.arguments = fields.get("arguments")
            execution.result = decode_json(fields.get("result"))
            events.append(execution)
    if any(event.trace == judge_trace for event in events):
        owner = Labels(variant=labels.variant, task=labels.task, case=labels.case, purpose="judge")
        owner.repeat = labels.repeat
        events.append(Event(trace=judge_trace, labels=owner, is_standalone=True))
    root = Event()
    if not any(isinstance(event, ModelCall) for event in events):
        messages = _resolve_attachments(row.get("messages") or [], attachments)
        root = read_transcript(messages, header)
        totals = get_object(row, "model_usage")
        root.usage = _read_usage(get_object(totals, str(root.model), *totals))
    root.trace = trace
    root.labels = labels
    root.is_standalone = True
    if not events:
        root.seconds = parse_number(row.get("total_time"), "total_time")
    return [*events, root]


def _resolve_attachments(value: Any, attachments: Row) -> Any:
    if isinstance(value, str) and value.startswith(_ATTACHMENT_PREFIX):
        return attachments.get(value.removeprefix(_ATTACHMENT_PREFIX), value)
    if isinstance(value, list):
        return [_resolve_attachments(item, attachments) for item in value]
    if isinstance(value, dict):
        return {key: _resolve_attachments(item, attachments) for key, item in value.items()}
    return value


def _read_model_call(fields: Row, pool: list[Row], common: Row) -> ModelCall:
    """Read a model event. Its `input_refs` are ranges of the sample's message `pool`."""
    ranges = fields.get("input_refs") or ()
    messages = fields.get("input") or [item for start, end in ranges for item in pool[start:end]]
    output = get_object(fields, "output")
    choices = None if common["error"] else output.get("choices")
    call = read_call(messages, {"choices": choices}, **common)
    call.settings = convert_settings(get_object(fields, "config") | {"tools": fields.get("tools")})
    call.model = get_text(fields, "model")
    call.usage = _read_usage(get_object(output, "usage"))
    return call


def _read_usage(usage: Row) -> Usage | None:
    counts = {field: usage.get(key) for field, key in _COUNT_KEYS.items()}
    return build_usage(counts, excludes_cache=True)


def _read_labels(row: Row, header: Row) -> Labels:
    """Return the labels of a sample. Its first score decides the outcome, if that is 0 or 1."""
    scores = {}
    for scorer, score in get_object(row, "scores").items():
        value = score.get("value")
        for name, item in value.items() if isinstance(value, dict) else [(scorer, value)]:
            number = _GRADES.get(item, decode_json(item)) if isinstance(item, str) else item
            if isinstance(number, int | float) and parse_number(number, name) is not None:
                scores[name] = float(number)
    first_score = next(iter(scores.values()), None)
    first_value = get_first(next(iter(get_object(row, "scores").values()), None), "value")
    is_grade = first_score in (0, 1) if not isinstance(first_value, str) else bool(scores)
    error = describe_error(row.get("error"))
    return Labels(
        variant=get_text(header, "model"),
        task=get_text(header, "task"),
        case=get_text(row, "id"),
        repeat=max(0, int(row["epoch"]) - 1),
        passed=first_score == 1 if is_grade else None,
        score=None if first_score in (0, 1) else first_score,
        scores=scores or None,
        status="error" if error else "ok",
        error=error,
        expected=row.get("target") or None,
    )
