"""Matching a study to its baseline: cases by content, and trials by their model replies."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from agentlab.plain import compute_digest, digest_value
from agentlab.results.data import ResultsData, Trial
from agentlab.trace import Span, Trace


@dataclass
class CaseMatch:
    """How the cases of a study correspond to those of its baseline.

    Args:
        current_ids: The current id of each unchanged case, by its id in the baseline.
        by_content: False if the baseline has no case digests, so that only ids were compared.
        changed_inputs: Ids whose input changed.
        changed_expectations: Ids with the same input and another changed field.
    """

    current_ids: dict[str, str]
    by_content: bool
    changed_inputs: list[str] = field(default_factory=list)
    changed_expectations: list[str] = field(default_factory=list)


def get_case_digests(results: ResultsData) -> dict[str, str]:
    """Return the content digest of each case of `results`, by id. Format 1 has none."""
    if results.case_digests:
        return {case.id: results.case_digests[case.id] for case in results.cases}
    if all(case.input is None for case in results.cases):
        return {}
    return {case.id: case.digest_content() for case in results.cases}


def get_input_digests(results: ResultsData) -> dict[str, str]:
    """Return the input digest of each case of `results`, by id."""
    return results.input_digests or {case.id: digest_value(case.input) for case in results.cases}


def match_cases(now: ResultsData, before: ResultsData) -> CaseMatch:
    """Pair the cases of `now` and `before` by content. Among duplicates, equal ids pair first."""
    old = get_case_digests(before)
    new = get_case_digests(now)
    if not (old and new):
        ids = {case.id for case in now.cases}
        return CaseMatch({c.id: c.id for c in before.cases if c.id in ids}, by_content=False)
    match = CaseMatch({key: key for key in old if old[key] == new.get(key)}, by_content=True)
    unmatched: dict[str, deque[str]] = defaultdict(deque)
    for case_id, content in new.items():
        if case_id not in match.current_ids:
            unmatched[content].append(case_id)
    for case_id, content in old.items():
        if case_id not in match.current_ids and unmatched[content]:
            match.current_ids[case_id] = unmatched[content].popleft()
    remaining = [case_id for ids in unmatched.values() for case_id in ids]
    if not remaining:
        return match
    old_inputs = get_input_digests(before)
    new_inputs = get_input_digests(now)
    removed_inputs = {old_inputs[key] for key in old if key not in match.current_ids}
    for case_id in remaining:
        if new_inputs[case_id] in removed_inputs:
            match.changed_expectations.append(case_id)
        elif case_id in old and case_id not in match.current_ids:
            match.changed_inputs.append(case_id)
    return match


def get_sampled_spans(trace: Trace) -> list[Span]:
    """Return the nondeterministic spans of `trace`: model calls and recorded values.

    `run.now` is omitted: it differs on every fresh run, so no two trials would be equal.
    """
    return [s for s in trace.spans if s.kind == "model" or (s.kind == "value" and s.name != "now")]


def digest_reply(call: Span) -> str:
    """Return a digest of the output of `call`, without tool call ids. A baseline stores it."""
    output = call.output or {}
    if not call.name and "digest" in output:  # a baseline's spans have no name
        return str(output["digest"])
    if call.kind == "value":
        return compute_digest([call.status, call.output])
    message = output.get("message") or {}
    functions = [tool_call.get("function") for tool_call in message.get("tool_calls") or ()]
    return compute_digest([call.status, message.get("content"), functions])


def find_deterministic_cause(
    now: list[Trial], before: list[Trial], now_setups: list[Trace], before_setups: list[Trace]
) -> str | None:
    """Return why sampling cannot explain a new failure of one case, or None if it can.

    Args:
        now: The scored trials of one variant on the case.
        before: The baseline's scored trials of that variant on the case.
        now_setups: `Results.setups` of the study.
        before_setups: `Results.setups` of the baseline.
    """
    failed = [trial for trial in now if not trial.passed]
    if not failed or not any(trial.passed for trial in before):
        return None
    had_crashed = any(trial.status == "error" for trial in before)
    if not had_crashed and any(trial.status == "error" for trial in failed):
        return "raises a new exception"
    old = [(_count_replies(trial, before_setups), trial.passed) for trial in before]
    passing = [_count_replies(trial, now_setups) for trial in now if trial.passed]
    for trial in failed:
        replies = _count_replies(trial, now_setups)
        outcomes = {passed for old_replies, passed in old if replies <= old_replies}
        if outcomes == {True} and replies not in passing:
            return "now fails on the same replies" if replies else "now fails with no model call"
    return None


def have_same_replies(
    now: list[Trial], before: list[Trial], now_setups: list[Trace], before_setups: list[Trace]
) -> bool:
    """Return whether the trials `now` and `before` of one case received the same replies.

    `now_setups` and `before_setups` are the `Results.setups` of each side.
    """
    new, old = (
        Counter(frozenset(_count_replies(trial, setups).items()) for trial in trials)
        for trials, setups in ((now, now_setups), (before, before_setups))
    )
    return new == old or len(new | old) == 1


def _count_replies(trial: Trial, setups: list[Trace]) -> Counter[str]:
    """Count the digests of every reply that affects `trial`, with the judge's and the user's."""
    traces = [trial.trace, trial.judging, trial.user_trace]
    traces += [setups[share.setup] for share in trial.trace.shares]
    spans = [span for trace in traces if trace for span in get_sampled_spans(trace)]
    return Counter(map(digest_reply, spans))
