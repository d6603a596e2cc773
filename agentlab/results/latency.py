"""Detecting latencies that depend on how a study was run rather than on the design.

Every check reads recorded values only, so a replay reports what the live run did.
"""

import heapq
from collections import defaultdict
from statistics import median, median_low
from typing import NamedTuple

from agentlab.results.data import Trial

_MAX_RELATIVE_ERROR = 0.1  # of a variant's total latency
_MIN_ERROR_SECONDS = 0.02  # per trial; below this, scheduling noise dominates
_MIN_COLD_START_SECONDS = 0.5
_COLD_START_FACTOR = 3
_QUEUE_FACTOR = 1.2
_MIN_EXPECTED_OVERTAKES = 10

_BLOCKED = "Other trials held the event loop. Use concurrency=1 to measure latency."
_QUEUED = (
    "The server queued concurrent requests, which also counts toward time limits. "
    'Use concurrency=1 and mode="fresh" to measure latency.'
)
_COLD = 'The first request met a cold server. Use mode="fresh" to measure latency again.'


class _Call(NamedTuple):
    start: float
    seconds: float
    variant: str
    name: str
    trial_index: int
    uncached_tokens: int


def find_latency_issues(trials: list[Trial]) -> dict[str, str]:
    """Return the reason for each variant of `trials` whose latency ratio must be withheld."""
    latencies: dict[str, list[float]] = defaultdict(list)
    loop_delays: dict[str, float] = defaultdict(float)
    calls_by_model: dict[str | None, list[_Call]] = defaultdict(list)
    for index, trial in enumerate(trials):
        if trial.passed is None or trial.latency is None:
            continue
        latencies[trial.variant].append(trial.latency)
        loop_delays[trial.variant] += trial.loop_delay or 0.0
        for span in trial.trace.spans:
            if span.usage and span.at and not span.retries:
                start = span.at.timestamp() + span.waited
                uncached = max(1, span.usage.input - (span.usage.cached or 0))
                call = _Call(start, span.seconds, trial.variant, span.name, index, uncached)
                calls_by_model[span.model].append(call)

    issues: dict[str, str] = {}

    def report_errors(error_seconds: dict[str, float], reason: str) -> None:
        for variant, seconds in error_seconds.items():
            variant_latencies = latencies[variant]
            if seconds > max(
                _MAX_RELATIVE_ERROR * sum(variant_latencies),
                _MIN_ERROR_SECONDS * len(variant_latencies),
            ):
                issues.setdefault(variant, reason)

    report_errors(loop_delays, _BLOCKED)
    for all_calls in calls_by_model.values():
        # A reply that two trials share was one request, and did not queue behind itself.
        calls = list({(call.start, call.seconds): call for call in sorted(all_calls)}.values())
        report_errors(_measure_cold_start(calls), _COLD)
        if _has_server_queue(calls):
            for call in calls:
                issues.setdefault(call.variant, _QUEUED)
    return issues


def _count_initial_calls(calls: list[_Call]) -> int:
    """Return how many of `calls` started before the first reply arrived."""
    first_reply = calls[0].start + calls[0].seconds
    for index, call in enumerate(calls):
        if index and call.start >= first_reply:
            return index
        first_reply = min(first_reply, call.start + call.seconds)
    return len(calls)


def _group_durations(calls: list[_Call]) -> dict[tuple[str, str], list[float]]:
    """Return the sorted durations of `calls`, by variant and call name."""
    durations: dict[tuple[str, str], list[float]] = defaultdict(list)
    for call in calls:
        durations[call.variant, call.name].append(call.seconds)
    return {key: sorted(values) for key, values in durations.items()}


def _measure_cold_start(calls: list[_Call]) -> dict[str, float]:
    """Return, by variant, the extra seconds of initial calls that are slower than any later one."""
    initial_count = _count_initial_calls(calls)
    later = _group_durations(calls[initial_count:])
    later_tokens = [call.uncached_tokens for call in calls[initial_count:]]
    typical_tokens = median(later_tokens) if later_tokens else 1
    extra_seconds: dict[str, float] = defaultdict(float)
    slow_count = 0
    for call in calls[:initial_count]:
        if durations := later.get((call.variant, call.name)):
            # Filling the prompt cache is the design's own cost, and not a cold start.
            typical = median(durations) * max(1, call.uncached_tokens / typical_tokens)
            threshold = max(_COLD_START_FACTOR * typical, typical + _MIN_COLD_START_SECONDS)
            if call.seconds > max(threshold, durations[-1]):
                extra_seconds[call.variant] += call.seconds - typical
                slow_count += 1
    # A cold start delays all initial calls. One slow call among many is ordinary variation.
    return extra_seconds if slow_count > initial_count / 2 else {}


def _has_server_queue(calls: list[_Call]) -> bool:
    """Return whether `calls` took longer when more calls of other trials were ahead of them."""
    loads = _count_calls_ahead(calls)
    peak_load = max(loads)
    if not peak_load:
        return False
    return _is_faster_when_idle(calls, loads) or _is_first_in_first_out(calls, peak_load)


def _is_first_in_first_out(calls: list[_Call], peak_load: int) -> bool:
    """Return whether calls end in the order of their starts, although their durations vary.

    Exchanging the durations of nearby calls gives the number of overtakes that a parallel
    server would be expected to show.
    """
    observed_count = 0
    expected_count = 0
    for call, successor, nearby in zip(calls, calls[1:], calls[2 * peak_load + 3 :], strict=False):
        if call.trial_index != successor.trial_index:
            remaining = call.start + call.seconds - successor.start - _MIN_ERROR_SECONDS
            observed_count += successor.seconds < remaining
            expected_count += nearby.seconds < remaining
    return expected_count >= _MIN_EXPECTED_OVERTAKES and observed_count <= expected_count / 20


def _is_faster_when_idle(calls: list[_Call], loads: list[int]) -> bool:
    """Return whether most calls that started with few others ahead were exceptionally fast."""
    peak_load = max(loads)
    # Under constant load, only the calls that found the server idle show its service time.
    busy = [call for call, load in zip(calls, loads, strict=True) if load > peak_load / 2]
    busy_durations = _group_durations(busy)
    speedups = []
    for call, load in zip(calls, loads, strict=True):
        durations = busy_durations.get((call.variant, call.name))
        if durations and load <= peak_load // 3:
            lower_quartile = durations[len(durations) // 4]
            is_outlier = call.seconds < durations[len(durations) // 50]
            speedup = lower_quartile / (call.seconds + _MIN_ERROR_SECONDS)
            speedups.append(speedup if is_outlier else 1.0)
    # One or two fast calls can be chance, so they need a larger effect.
    threshold = _QUEUE_FACTOR if len(speedups) >= 3 else 2.0
    return bool(speedups) and median_low(speedups) > threshold


def _count_calls_ahead(calls: list[_Call]) -> list[int]:
    """Return, for each call, the number of other trials' calls in progress when it started."""
    in_progress: list[tuple[float, int]] = []
    counts_by_trial: dict[int, int] = defaultdict(int)
    loads = []
    for call in calls:
        while in_progress and in_progress[0][0] <= call.start:
            counts_by_trial[heapq.heappop(in_progress)[1]] -= 1
        loads.append(len(in_progress) - counts_by_trial[call.trial_index])
        heapq.heappush(in_progress, (call.start + call.seconds, call.trial_index))
        counts_by_trial[call.trial_index] += 1
    return loads
