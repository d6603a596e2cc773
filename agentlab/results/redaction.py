"""Copies of results whose text has passed through a user's `redact` function.

Each copy is built from a list of known fields, so a field that is added later is omitted.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from agentlab.cases.case import Case, Step
from agentlab.plain import to_data, to_text
from agentlab.results.analysis import ResultsAnalysis
from agentlab.results.data import Trial
from agentlab.statuses import NO_ANSWER, STATUSES
from agentlab.trace import Message, Shadow, Span, Trace, Transition

Redact = Callable[[str], str]
_ROLES = ("system", "developer", "user", "assistant", "tool")
_OMITTED = "(omitted)"  # replaces content of which the tables need only the presence
# A value that was cut before it was stored may no longer match the function's pattern.
_CLIPPED_VALUE = re.compile(r"(?<=expected ).{79}…|(?<=got ).{79}…|[^\s\"]{1,80}…\Z")
_UNICODE_ESCAPES = re.compile(r"(\\u[0-9a-fA-F]{4})+")
_CHARACTER_ESCAPE = re.compile(r'\\[nrt"/]')


class Redactor:
    """Applies `redact`, a function from text to text, to results, trials and cases."""

    def __init__(self, redact: Redact) -> None:
        if not callable(redact):
            raise TypeError(f"redact must be a function from str to str; got {redact!r:.80}.")
        self._redact = lru_cache(maxsize=10_000)(redact)
        self._names: dict[str, dict[str, str]] = defaultdict(dict)
        self._name_counts: dict[str, Counter[str]] = defaultdict(Counter)

    def redact_results(self, results: ResultsAnalysis) -> ResultsAnalysis:
        """Return `results` with the same figures, redacted names and errors, and no content."""
        variants = [self._redact_name("variant", name) for name in results.variants]
        copy = type(results)(
            model=self._redact_name("model", results.model),
            pricing=results.pricing,
            variants=variants,
            cases=list(map(self._copy_case, results.cases)),
            runs=list(map(self._copy_trial, results.runs)),
            spent=results.spent,
            stopped=results.stopped and (self._redact_text(results.stopped) or _OMITTED),
            judge=results.judge and self._redact_name("model", results.judge),
            judge_pricing=results.judge_pricing,
            setups=list(map(self._copy_trace, results.setups)),
            other_models=self._redact_keys("model", results.other_models) or {},
            sequential=results.sequential,
            pilot_of=results.pilot_of,
            repeat_count=results.repeat_count,
            created_at=results.created_at,
            log_notes=results.log_notes and list(map(self._redact_text, results.log_notes)),
            user_model=results.user_model and self._redact_name("model", results.user_model),
            user_pricing=results.user_pricing,
            grader_names=[self._redact_name("metric", name) for name in results.grader_names],
        )
        # The kinds depend on the content. A status of the user's own is also its kind.
        copy.failure_kinds = [
            redacted.status
            if redacted.status != trial.status
            and kind in (trial.status, trial.status.replace("_", " "))
            else kind
            for kind, trial, redacted in zip(
                results.failure_kinds, results.runs, copy.runs, strict=True
            )
        ]
        return copy

    def redact_case(self, case: Case) -> Case:
        """Return `case` with the content that a trace shows, redacted."""
        content = {
            "input": self.redact_value(case.input),
            "expected": self.redact_value(case.expected),
            "user_instructions": self.redact_value(case.user_instructions),
            "paths": [list(map(self._redact_step, path)) for path in case.paths],
            "endings": list(map(self._redact_status, case.endings)),
        }
        return self._copy_case(case).model_copy(update=content)

    def redact_trial(self, trial: Trial) -> Trial:
        """Return `trial` with the content that a trace shows, redacted."""
        copy = self._copy_trial(trial)
        copy.output = self.redact_value(trial.output)
        copy.reason = self.redact_reason(trial.reason)
        copy.traceback = self.redact_value(trial.traceback)
        for span, redacted in zip(trial.trace.spans, copy.trace.spans, strict=True):
            self._add_content(span, redacted)
        return copy

    def redact_reason(self, reason: str | None) -> str | None:
        """Return a grader's `reason`, redacted."""
        return reason and self._redact_text(_CLIPPED_VALUE.sub("…", reason))

    def redact_value(self, value: Any) -> Any:
        """Return `value` as JSON data in which each key, string and number is redacted."""
        try:
            return self._redact_data(value if isinstance(value, str) else to_data(value))
        except RecursionError:
            return _OMITTED

    def _redact_data(self, data: Any) -> Any:
        if data is None:
            return None
        if isinstance(data, list):
            return [self._redact_data(item) for item in data]
        if isinstance(data, dict):
            counts = Counter[str]()
            return {
                _make_unique(self._redact_text(str(key)), counts): self._redact_data(item)
                for key, item in data.items()
            }
        text = to_text(data)
        redacted = self._redact_text(text)
        return data if redacted == text else redacted

    def _redact_text(self, text: str) -> str:
        """Return `text` redacted, including any match that a JSON escape sequence hides."""
        if "\\" not in text:
            return self._call_function(text)
        redacted = self._call_function(_UNICODE_ESCAPES.sub(_decode_escape, text))
        decoded = _CHARACTER_ESCAPE.sub(_decode_escape, redacted)
        if decoded != redacted and (second := self._call_function(decoded)) != decoded:
            return second
        return redacted

    def _call_function(self, text: str) -> str:
        redacted: object = self._redact(text)
        if not isinstance(redacted, str):
            raise TypeError(f"redact must return a str; got {type(redacted).__name__}.")
        return redacted

    def _redact_name(self, kind: str, name: str) -> str:
        """Return `name` redacted, and distinct from the other names of `kind`."""
        names = self._names[kind]
        if name not in names:
            names[name] = _make_unique(self._redact_text(name) or _OMITTED, self._name_counts[kind])
        return names[name]

    def _redact_keys(self, kind: str, values: dict[str, Any] | None) -> dict[str, Any] | None:
        return values and {self._redact_name(kind, name): value for name, value in values.items()}

    def _redact_status(self, status: str) -> str:
        if status in STATUSES or status in NO_ANSWER or status == "error":
            return status
        return self._redact_name("status", status)

    def _redact_step(self, step: str | Step) -> str | Step:
        if isinstance(step, str):
            return self._redact_name("span", step)
        tool = self._redact_name("span", step.tool)
        return Step.model_construct(tool=tool, arguments=self.redact_value(step.arguments))

    def _copy_case(self, case: Case) -> Case:
        return Case(
            id=self._redact_name("case", case.id),
            input=None,
            tags=[self._redact_name("tag", tag) for tag in case.tags],
            user_turns=[_OMITTED] * len(case.user_turns),
            user_instructions=case.user_instructions and _OMITTED,
        )

    def _copy_trial(self, trial: Trial) -> Trial:
        return Trial(
            variant=self._redact_name("variant", trial.variant),
            case=self._redact_name("case", trial.case),
            repeat=trial.repeat,
            trace=self._copy_trace(trial.trace),
            status=self._redact_status(trial.status),
            passed=trial.passed,
            error=self.redact_value(trial.error),
            latency=trial.latency,
            score=trial.score,
            judging=trial.judging and self._copy_trace(trial.judging),
            scores=self._redact_keys("metric", trial.scores),
            loop_delay=trial.loop_delay,
            user_trace=trial.user_trace and self._copy_trace(trial.user_trace),
            checks=self._redact_keys("metric", trial.checks),
            measurements=self._redact_keys("metric", trial.measurements),
        )

    def _copy_trace(self, trace: Trace) -> Trace:
        shadows = [
            Shadow("", None, None, shadow.agree, "", None, self._copy_trace(shadow.trace))
            for shadow in trace.shadows
        ]
        return Trace("", list(map(self._copy_span, trace.spans)), shadows, trace.shares)

    def _copy_span(self, span: Span) -> Span:
        return Span(
            kind=span.kind,
            name=span.name if span.ends_turn else self._redact_name("span", span.name),
            decided_by=span.decided_by,
            id=span.id,
            parent=span.parent,
            start=span.start,
            seconds=span.seconds,
            waited=span.waited,
            retries=span.retries,
            at=span.at,
            model=span.model and self._redact_name("model", span.model),
            input=None if span.input is None else _OMITTED,
            output=None if span.output is None else _OMITTED,
            usage=span.usage,
            status=self._redact_status(span.status),
            live=span.live,
            untimed=span.untimed,
            outcome=span.outcome,
            sent=span.sent,
            loop_delay=span.loop_delay,
        )

    def _add_content(self, span: Span, copy: Span) -> None:
        values = [span.input, span.output]
        if span.kind == "step":
            values = [_CLIPPED_VALUE.sub("…", v) if isinstance(v, str) else v for v in values]
        copy.input = self.redact_value(values[0])
        if span.kind != "model":
            copy.output = self.redact_value(values[1])
        elif isinstance(span.output, dict) and (reply := span.output.get("message")):
            copy.output = {"message": self._redact_message(reply)}
        copy.messages = list(map(self._redact_message, span.messages))
        copy.error = self.redact_value(span.error)
        copy.notes = [self.redact_value(note) for note in span.notes]
        if move := span.transition:
            unmatched = list(map(self._redact_text, move.unmatched))
            copy.transition = Transition("", self._redact_text(move.why), unmatched)

    def _redact_message(self, message: Message) -> Message:
        role = message.get("role")
        copy = {"role": role if role in _ROLES else self.redact_value(role)}
        for key in ("reasoning_content", "content", "refusal"):
            copy[key] = self.redact_value(message.get(key))
        copy["tool_calls"] = list(map(self._redact_tool_call, message.get("tool_calls") or []))
        return copy

    def _redact_tool_call(self, call: Any) -> Any:
        match call:
            case {"function": {"name": str(name), "arguments": arguments}}:
                name = self._redact_name("span", name)
                return {"function": {"name": name, "arguments": self.redact_value(arguments)}}
        return self.redact_value(call)


def _decode_escape(match: re.Match[str]) -> str:
    return str(json.loads(f'"{match[0]}"'))


def _make_unique(text: str, counts: Counter[str]) -> str:
    """Return `text`, with a number if `counts` shows that it is in use, and count the use."""
    counts[text] += 1
    return text if counts[text] == 1 else _make_unique(f"{text} ({counts[text]})", counts)
