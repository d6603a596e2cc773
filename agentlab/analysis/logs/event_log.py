"""The events of a log. Repeated messages and settings are stored once, as each row is read."""

from collections.abc import Hashable, Iterator
from dataclasses import fields, replace

from agentlab.analysis.logs.histories import Histories
from agentlab.analysis.logs.records import Event, Labels, ModelCall, Row, Transcript
from agentlab.models.usage import measure_text
from agentlab.plain import to_text
from agentlab.results.packing import EMPTY_HISTORY
from agentlab.trace import Message, Usage


class EventLog:
    """Collects `events`, and counts those that were logged twice in `duplicate_count`."""

    def __init__(self) -> None:
        self.histories = Histories()
        self.events: list[Event] = []
        self.duplicate_count = 0
        self._indexes: dict[Hashable, int] = {}
        self._session_replies: set[Hashable] = set()
        self._settings: dict[str, Row] = {}
        self._tool_sizes: dict[int, int] = {}  # quarter tokens, by the id of the settings
        self._instructions: dict[int, list[Message]] = {}  # by the id of a call

    def add_event(self, event: Event) -> None:
        """Store `event`. It replaces an earlier event that has the same ids, start and request."""
        if isinstance(event, ModelCall | Transcript):
            event.settings = self._share_settings(event.settings)
        if isinstance(event, Transcript):
            self._add_transcript(event)
            return
        if isinstance(event, ModelCall) and not event.previous_response_id:
            self._store_messages(event, event.messages)
        key = (event.trace, event.id, event.start, isinstance(event, ModelCall) and event.history)
        index = len(self.events)
        if event.id is not None:
            index = self._indexes.setdefault(key, index)
        if index == len(self.events):
            self.events.append(event)
        else:
            self.events[index] = event
            self.duplicate_count += 1

    def _share_settings(self, settings: Row) -> Row:
        shared = self._settings.setdefault(repr(settings), settings)
        if id(shared) not in self._tool_sizes:
            self._tool_sizes[id(shared)] = measure_text(to_text(settings.get("tools", "")))
        return shared

    def _store_messages(
        self, call: ModelCall, messages: list[Message], prefix: int = EMPTY_HISTORY
    ) -> None:
        call.history = self.histories.add_messages(messages, prefix)
        call.messages = []
        if call.reply is not None:
            call.reply = self.histories.get_last_message(self.get_final_history(call))

    def get_final_history(self, call: ModelCall) -> int:
        """Return the history of the request of `call`, followed by its reply if it has one."""
        return self.histories.add_messages([call.reply] if call.reply else [], call.history)

    def _add_transcript(self, transcript: Transcript) -> None:
        # Without a session, equal messages are separate runs, and not a snapshot of the same one.
        transcript.is_standalone = transcript.session is None
        labels = transcript.labels or Labels()
        session = (transcript.session, labels.variant, labels.case, labels.repeat)
        transcript.trace = transcript.trace or f"transcript {len(self.events)}"
        calls = []
        for index, message in enumerate(transcript.messages):
            history = transcript.history
            transcript.history = self.histories.add_messages([message], history)
            is_repeated = (session, transcript.history) in self._session_replies
            if message["role"] == "assistant" and not is_repeated:
                if transcript.session:
                    self._session_replies.add((session, transcript.history))
                call = transcript.calls.get(index) or ModelCall()
                call.trace = transcript.trace
                call.history = history
                call.reply = self.histories.get_last_message(transcript.history)
                call.settings = transcript.settings
                call.model = call.model or transcript.model
                calls.append(call)
        if transcript.usage and not any(call.usage for call in calls):
            self._allocate_usage(transcript.usage, calls)
        transcript.messages = []
        transcript.calls = {}
        self.events += [*calls, transcript]

    def _allocate_usage(self, total: Usage, calls: list[ModelCall]) -> None:
        """Divide `total` among `calls` in proportion to their estimated sizes."""
        if len(calls) == 1:
            calls[0].usage = total
            return
        estimates = [self.estimate_usage(call) for call in calls]
        inputs = list(_divide_count(total.input, [usage.input for usage in estimates]))
        outputs = list(_divide_count(total.output, [usage.output for usage in estimates]))
        cached = list(_divide_count(total.cached or 0, inputs))
        uncached = [count - read for count, read in zip(inputs, cached, strict=True)]
        written = list(_divide_count(total.cache_write or 0, uncached))
        reasoning = list(_divide_count(total.reasoning or 0, outputs))
        total_size = sum(usage.input + usage.output for usage in estimates)
        for index, (call, estimate) in enumerate(zip(calls, estimates, strict=True)):
            call.usage = replace(
                total,
                input=inputs[index],
                output=outputs[index],
                cached=total.cached and cached[index],
                cache_write=total.cache_write and written[index],
                reasoning=total.reasoning and reasoning[index],
                cost=total.cost and total.cost * (estimate.input + estimate.output) / total_size,
                estimated=True,
            )

    def estimate_usage(self, call: ModelCall) -> Usage:
        """Estimate the tokens of `call` from its messages and tool definitions."""
        request_size = self.histories.get_size(call.history)
        reply_size = self.histories.get_size(self.get_final_history(call)) - request_size
        input_size = request_size + self._tool_sizes[id(call.settings)]
        return Usage(max(1, input_size // 4), max(1, reply_size // 4), estimated=True)

    def remove_wrapper_calls(self) -> None:
        """Keep one call where a framework and the client that it wraps have both logged it."""
        calls = {
            (event.trace, event.id): event
            for event in self.events
            if isinstance(event, ModelCall) and event.id
        }
        wrappers: dict[int, Event] = {}
        for call in calls.values():
            if (outer := calls.get((call.trace, call.parent_id or ""))) and outer is not call:
                if call.reply is None and not call.error:
                    call.history = outer.history
                    call.reply = outer.reply
                    call.settings = outer.settings
                shared = {name.name: getattr(outer, name.name) for name in fields(Event)}
                wrappers[id(outer)] = Event(**shared)
        self.events = [wrappers.get(id(event), event) for event in self.events]

    def resolve_previous_responses(self) -> int:
        """Complete the requests that have a `previous_response_id`.

        Return the number of calls whose previous response is not in the log.
        """
        calls = [event for event in self.events if isinstance(event, ModelCall)]
        by_response_id = {call.response_id: call for call in calls if call.response_id}
        visited: set[int] = set()
        missing_count = 0
        for last_call in calls:
            chain = []
            call: ModelCall | None = last_call
            while call and call.previous_response_id and id(call) not in visited:
                visited.add(id(call))
                chain.append(call)
                call = by_response_id.get(call.previous_response_id)
            for call in reversed(chain):
                previous = by_response_id.get(call.previous_response_id or "")
                missing_count += previous is None
                self._continue_response(call, previous)
        return missing_count

    def _continue_response(self, call: ModelCall, previous: ModelCall | None) -> None:
        """Prepend the conversation of `previous`, whose instructions the API does not reuse."""
        messages = call.messages
        instructions = messages[:1] if call.has_instructions else []
        self._instructions[id(call)] = instructions
        if previous is None:
            self._store_messages(call, messages)
            return
        history = self.get_final_history(previous)
        new_messages = messages[len(instructions) :]
        if self._instructions.get(id(previous)) == instructions:
            self._store_messages(call, new_messages, history)
            return
        earlier = [message for _, message in self.histories.iter_backward(history)][::-1]
        if earlier and previous.has_instructions:
            del earlier[0]
        self._store_messages(call, instructions + earlier + new_messages)


def _divide_count(total: int, weights: list[int]) -> Iterator[int]:
    """Yield integers in proportion to `weights` that add up to `total`."""
    remaining_weight = sum(weights)
    for weight in weights:
        part = total * weight // remaining_weight if remaining_weight else 0
        yield part
        total -= part
        remaining_weight -= weight
