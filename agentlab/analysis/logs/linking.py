"""Grouping of events into conversations, by their ids and by the messages that calls repeat."""

import math
from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from agentlab.analysis.logs.event_log import EventLog
from agentlab.analysis.logs.histories import Histories
from agentlab.analysis.logs.records import Event, Labels, ModelCall, ToolExecution, Transcript
from agentlab.results.packing import EMPTY_HISTORY

_NO_LABELS = Labels()


@dataclass(slots=True)
class Conversation:
    """The `events` of one trial in order. `main_calls` are its longest chain of continued calls."""

    events: list[Event] = field(default_factory=list)
    main_calls: list[ModelCall] = field(default_factory=list)


def group_conversations(log: EventLog) -> list[Conversation]:
    """Return the conversations of `log`, in the order of their first rows."""
    events = log.events
    groups = _DisjointSets(len(events))
    scopes = _group_by_ids(events, groups)
    predecessors = _find_predecessors(log, scopes)
    for index, predecessor in predecessors.items():
        groups.merge(index, predecessor)
    members: dict[int, list[int]] = defaultdict(list)
    for index in range(len(events)):
        members[groups.find(index)].append(index)
    return [_order_conversation(events, indexes, predecessors) for indexes in members.values()]


class _DisjointSets:
    """Union-find over the integers below `size`."""

    def __init__(self, size: int) -> None:
        self._parents = list(range(size))

    def find(self, index: int) -> int:
        while self._parents[index] != index:
            self._parents[index] = self._parents[self._parents[index]]
            index = self._parents[index]
        return index

    def merge(self, first: int, second: int) -> None:
        self._parents[self.find(first)] = self.find(second)


def _group_by_ids(events: list[Event], groups: _DisjointSets) -> list[Hashable]:
    """Merge the `groups` of events with the same trace or session, and return each event's scope.

    A call can only continue a call that has the same scope.
    """
    identities: dict[Hashable, tuple[Hashable, ...]] = {}
    keys: list[Hashable] = [event.trace or index for index, event in enumerate(events)]
    for key, event in zip(keys, events, strict=True):
        labels = event.labels or _NO_LABELS
        identity: tuple[Hashable, ...] = (
            event.session,
            key if event.is_standalone else None,
            labels.variant,
            labels.task,
            labels.case,
            labels.repeat,
        )
        # Often only the root span of a trace has the session.
        if known := identities.get(key):
            pairs = zip(known, identity, strict=True)
            identity = tuple(new if old is None else old for old, new in pairs)
        identities[key] = identity
    first_indexes: dict[Hashable, int] = {}
    for index, key in enumerate(keys):
        session, _, _, _, case, repeat = identities[key]
        is_identified = session or (case and repeat is not None)
        group_key = identities[key] if is_identified else key
        groups.merge(index, first_indexes.setdefault(group_key, index))
    return [identities[key] for key in keys]


def _find_predecessors(log: EventLog, scopes: list[Hashable]) -> dict[int, int]:
    """Return the index of the call that each call continues or retries, by the call's index."""
    calls = {i: event for i, event in enumerate(log.events) if isinstance(event, ModelCall)}
    if all(call.start is not None for call in calls.values()):
        calls = dict(sorted(calls.items(), key=lambda item: item[1].start or 0.0))
    predecessors: dict[int, int] = {}
    # Link within each trace first, since two traces may have identical messages.
    traces: dict[int, Hashable] = {i: call.trace for i, call in calls.items() if call.trace}
    _link_calls(log, calls, traces, predecessors)
    traces_by_scope: dict[Hashable, set[str | None]] = defaultdict(set)
    for index, call in calls.items():
        traces_by_scope[scopes[index]].add(call.trace)
    remaining = {
        index: scopes[index]
        for index, call in calls.items()
        if call.trace is None or len(traces_by_scope[scopes[index]]) > 1
    }
    _link_calls(log, calls, remaining, predecessors)
    return predecessors


def _link_calls(
    log: EventLog,
    calls: dict[int, ModelCall],
    scopes: dict[int, Hashable],
    predecessors: dict[int, int],
) -> None:
    """Add to `predecessors` the links between those `calls` that have equal `scopes`."""
    by_response_id = {calls[i].response_id: i for i in scopes if calls[i].response_id}
    replies = _ReplyIndex(log.histories, set(predecessors.values()))
    for index, scope in scopes.items():
        if calls[index].reply is not None:
            replies.add_reply(scope, log.get_final_history(calls[index]), index)
    failed: dict[Hashable, deque[int]] = defaultdict(deque)
    retried = set(predecessors.values())
    for index, scope in scopes.items():
        call = calls[index]
        predecessor: int | None
        if index in predecessors:
            predecessor = predecessors[index]
        elif attempts := failed.get((scope, call.history)):
            predecessor = attempts.popleft()
        elif call.previous_response_id:
            predecessor = by_response_id.get(call.previous_response_id)
        else:
            predecessor = replies.claim_reply(scope, call.history)
        if predecessor is not None:
            predecessors[index] = predecessor
        has_failed = call.reply is None and call.error and call.history != EMPTY_HISTORY
        if has_failed and index not in retried:
            failed[scope, call.history].append(index)
        replies.visited.add(index)


class _ReplyIndex:
    """Finds the call whose reply a request repeats.

    `claimed` has the calls that are already continued, and `visited` those that are already linked.
    """

    def __init__(self, histories: Histories, claimed: set[int]) -> None:
        self.visited: set[int] = set()
        self._histories = histories
        self._candidates: dict[Hashable, deque[int] | int] = {}
        self._claimed = claimed

    def add_reply(self, scope: Hashable, history: int, index: int) -> None:
        """Register the call `index`, whose reply is the last message of `history`."""
        for key in self._get_prefix_keys(scope, history) + self._get_window_keys(scope, history):
            known = self._candidates.get(key)
            if known is None:
                self._candidates[key] = index  # a deque for each key would take 600 bytes
            elif isinstance(known, int):
                self._candidates[key] = deque([known, index])
            else:
                known.append(index)

    def claim_reply(self, scope: Hashable, request: int) -> int | None:
        """Return the call that the history `request` continues.

        Conversations with identical beginnings are matched first in, first out. If every matching
        reply has been continued already, the request regenerates or edits a turn of the last one.
        """
        is_last_reply = True
        for history, message in self._histories.iter_backward(request):
            if message["role"] != "assistant":
                continue
            matches = list(map(self._find_candidate, self._get_prefix_keys(scope, history)))
            if is_last_reply and matches == [None, None]:
                windows = map(self._find_candidate, self._get_window_keys(scope, history))
                matches = [i for i in windows if i in self.visited and i not in self._claimed]
            is_last_reply = False
            if found := [index for index in matches if index is not None]:
                index = min(found, key=self._claimed.__contains__)
                self._claimed.add(index)
                return index
        return None

    def _find_candidate(self, key: Hashable) -> int | None:
        candidates = self._candidates.get(key)
        if not isinstance(candidates, deque):
            return candidates
        while len(candidates) > 1 and candidates[0] in self._claimed:
            candidates.popleft()
        return candidates[0]

    def _get_prefix_keys(self, scope: Hashable, history: int) -> list[Hashable]:
        """Return keys for all of `history`, with and without a system prompt that may change."""
        dialogue = self._histories.get_dialogue(history)
        return [(scope, "history", history), (scope, "dialogue", dialogue)]

    def _get_window_keys(self, scope: Hashable, history: int) -> list[Hashable]:
        """Return keys for the end of `history`, which remains when older messages are trimmed."""
        reply = self._histories.get_last_message(history)
        if calls := reply.get("tool_calls"):
            return [(scope, call["id"], call["function"]["arguments"]) for call in calls]
        prefix = self._histories.get_prefix(history)
        if prefix == EMPTY_HISTORY:
            return []
        return [(scope, id(self._histories.get_last_message(prefix)), id(reply))]


def _order_conversation(
    events: list[Event], indexes: list[int], predecessors: dict[int, int]
) -> Conversation:
    depths: dict[int, int] = {}
    for last_index in indexes:
        chain = []
        index: int | None = last_index
        while index is not None and index not in depths:
            depths[index] = 0
            chain.append(index)
            index = predecessors.get(index)
        first_depth = 0 if index is None else depths[index] + 1
        depths.update((member, depth) for depth, member in enumerate(chain[::-1], first_depth))
    calls = {i: event for i in indexes if isinstance(event := events[i], ModelCall)}
    operations = [events[i] for i in indexes if isinstance(events[i], ModelCall | ToolExecution)]
    starts = [event.start for event in operations]
    if None not in starts:
        # At equal times, a tool's execution must not precede the call that requested it.
        indexes.sort(key=lambda i: (events[i].start or math.inf, i not in calls, depths[i]))
    elif any(predecessors.get(i, i) > i for i in calls):
        indexes.sort(key=lambda i: depths[i] if i in calls else math.inf)
    if _has_one_row_per_turn(events, indexes, predecessors):
        return Conversation([events[i] for i in indexes], [calls[i] for i in indexes if i in calls])
    main_calls: dict[int, ModelCall] = {}
    # Of equally long chains, the latest is the one that produced the answer.
    index = max((i for i in reversed(indexes) if i in calls), key=depths.__getitem__, default=None)
    while index is not None and index not in main_calls:
        main_calls[index] = calls[index]
        index = predecessors.get(index)
    return Conversation([events[i] for i in indexes], list(main_calls.values())[::-1])


def _has_one_row_per_turn(
    events: list[Event], indexes: list[int], predecessors: dict[int, int]
) -> bool:
    """Return whether the events at `indexes` are several transcripts that repeat no other."""
    traces = {events[i].trace for i in indexes if isinstance(events[i], Transcript)}
    return len(traces) > 1 and all(
        events[i].trace in traces and events[predecessors.get(i, i)].trace == events[i].trace
        for i in indexes
    )
