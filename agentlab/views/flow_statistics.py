"""Per-step statistics of a flow, aggregated from traces."""

from collections import Counter
from dataclasses import dataclass, field

from agentlab.flows.engine import CompiledRule, Flow
from agentlab.statuses import BILLABLE, NOT_FAILED
from agentlab.trace import Span, Trace


@dataclass
class StepStatistics:
    """The totals of one step."""

    fire_count: int = 0
    path_positions: list[int] = field(default_factory=list)  # 1-based
    tokens: int = 0
    unmetered_calls: int = 0  # calls whose usage is unknown
    failures: Counter[str] = field(default_factory=Counter)  # by status
    rescued: int = 0
    handed_over: int = 0
    sources: Counter[str] = field(default_factory=Counter)
    targets: Counter[str] = field(default_factory=Counter)


class FlowStatistics:
    """The totals of each step of `flow`. With `numbered`, path positions are recorded too."""

    def __init__(self, flow: Flow, numbered: bool = False) -> None:
        self.flow = flow
        self.numbered = numbered
        self.steps = {rule.name: StepStatistics() for rule in flow.compiled_rules}
        self.trace_count = 0
        self.entered_count = 0  # traces in which a step fired
        self.fire_count = 0
        self._rules = {rule.name: rule for rule in flow.compiled_rules}

    def add(self, trace: Trace) -> None:
        """Add the spans of `trace` to the totals."""
        previous_fire_count = self.fire_count
        # The enclosing steps of each span. A recursive flow has several.
        enclosing_steps: dict[int | None, dict[str, Span]] = {}
        nearest_attempt: dict[int | None, Span] = {}  # the closest step or attempt, by span id
        counted_span_ids: set[int] = set()
        current_states: dict[int | None, str | None] = {}
        for span in trace.spans:
            steps = enclosing_steps.get(span.parent, {})
            transition = span.transition
            if transition and transition.flow == self.flow.name and span.name in self._rules:
                self._record_firing(span, current_states.get(span.parent), transition.target)
                current_states[span.parent] = transition.target
                enclosing_steps[span.id] = steps | {span.name: span}
                nearest_attempt[span.id] = span
            elif steps:
                outer = nearest_attempt[span.parent]
                nearest_attempt[span.id] = outer
                enclosing_steps[span.id] = steps
                if span.kind == "model":
                    self._record_usage(span, steps)
                elif (span.kind, span.name, transition) == ("step", "attempt", None):
                    nearest_attempt[span.id] = span
                    is_same_error = (span.status, span.error) == (outer.status, outer.error)
                    if is_same_error and outer.id not in counted_span_ids:
                        # A propagated error counts once.
                        counted_span_ids.add(outer.id)
                    elif _has_failed(span):
                        for name, step in steps.items():
                            self.steps[name].failures[span.status] += 1
                            self.steps[name].rescued += step.status in NOT_FAILED
        self.trace_count += 1
        self.entered_count += self.fire_count > previous_fire_count

    def _record_firing(self, span: Span, state: str | None, target: str | None) -> None:
        statistics = self.steps[span.name]
        self.fire_count += 1
        statistics.fire_count += 1
        if self.numbered:
            statistics.path_positions.append(self.fire_count)
        if _has_failed(span):
            statistics.failures[span.status] += 1
        statistics.handed_over += span.status == "handed_over"
        for source in self._infer_sources(self._rules[span.name], state):
            statistics.sources[source] += 1
        if target is not None:
            statistics.targets[target] += 1

    def _infer_sources(self, rule: CompiledRule, state: str | None) -> tuple[str, ...]:
        if len(rule.sources) == 1 or self.flow.joins:
            return rule.sources
        if state is not None and state in rule.sources:
            return (state,)
        # A trace does not say which of several starts the flow was given.
        starts = tuple(source for source in rule.sources if source in self.flow.starts)
        return starts if len(starts) == 1 else ()

    def _record_usage(self, call: Span, steps: dict[str, Span]) -> None:
        for name in steps:
            if call.usage:
                self.steps[name].tokens += call.usage.input + call.usage.output
            else:
                self.steps[name].unmetered_calls += call.status in BILLABLE


def _has_failed(span: Span) -> bool:
    return span.status not in NOT_FAILED
