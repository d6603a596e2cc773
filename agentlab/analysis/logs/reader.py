"""Conversion of the rows of log files to events, with a report of each damaged row."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from agentlab.analysis.logs.columns import ColumnMapping
from agentlab.analysis.logs.event_log import EventLog
from agentlab.analysis.logs.files import LocatedRow, read_rows
from agentlab.analysis.logs.formats import find_format, spans
from agentlab.analysis.logs.messages import convert_messages, is_message
from agentlab.analysis.logs.records import Row
from agentlab.analysis.logs.values import get_text

_WRAPPER_KEYS = ("data", "rows", "records", "conversations", "calls", "logs", "runs", "spans")
_CONVERSATION_KEYS = ("conversation", "conversation_id", "session_id", "thread_id", "case")
_TRIAL_FIELDS = ("variant", "case", "repeat")


class LogReader:
    """Reads files into `log`, and collects the error of each damaged row in `damaged_rows`."""

    def __init__(self, mapping: ColumnMapping) -> None:
        self.log = EventLog()
        self.damaged_rows: list[str] = []
        self._mapping = mapping
        # Rows that are single messages, as the row of their conversation and its first location
        self._conversations: dict[tuple[str | None, ...], tuple[str, Row]] = {}
        self._latest_conversations: dict[str | None, Row] = {}  # by conversation id

    def read_file(self, path: Path) -> None:
        """Add the events of the file `path`."""
        for file_location, value in read_rows(path):
            with self._report_errors(path, file_location):
                for location, row in self._unwrap_rows(file_location, value):
                    with self._report_errors(path, location):
                        self._read_row(location, row)
        for location, row in self._conversations.values():
            with self._report_errors(path, location):
                self._add_events(row)
        self._conversations.clear()
        self._latest_conversations.clear()

    @contextmanager
    def _report_errors(self, path: Path, location: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self.damaged_rows.append(f"{path}, {location}: {error}")
        except (TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
            cause = f"a field is missing or has an unexpected type ({error!r:.100})."
            self.damaged_rows.append(f"{path}, {location}: {cause}")

    def _unwrap_rows(self, location: str, value: Any) -> Iterator[LocatedRow]:
        """Yield `value`, or its rows if it is a list, a batch of spans or a page of an API."""
        if isinstance(value, dict) and not (self._mapping.has_content(value) or find_format(value)):
            value = _find_wrapped_rows(value)
        if not isinstance(value, list):
            yield location, value
        elif value and is_message(value[0]):
            yield location, {"messages": value}
        else:
            for number, item in enumerate(value, 1):
                row = {"messages": item} if isinstance(item, list) else item
                yield f"{location}, item {number}", row

    def _read_row(self, location: str, row: Any) -> None:
        if isinstance(row, ValueError):
            raise row
        if not isinstance(row, dict):
            raise ValueError(f"expected an object; got {row!r:.60}.")
        if spans.matches(row):
            row = spans.decode_row(row)
        row = self._mapping.map_row(row)
        if is_message(row) and not find_format(row):
            self._add_message(location, row)
        else:
            self._add_events(row)

    def _add_message(self, location: str, row: Row) -> None:
        """Append the message `row` to its conversation. Any of the rows may have its labels."""
        convert_messages([row])  # An error must name this row, and not the first one.
        conversation_id = get_text(row, *_CONVERSATION_KEYS)
        trial_key = [get_text(row, name) for name in _TRIAL_FIELDS]
        conversation = self._latest_conversations.get(conversation_id)
        if conversation is None or any(
            value is not None and get_text(conversation, name) not in (None, value)
            for name, value in zip(_TRIAL_FIELDS, trial_key, strict=True)
        ):
            key = (conversation_id, *trial_key)
            _, conversation = self._conversations.setdefault(key, (location, {"messages": []}))
            self._latest_conversations[conversation_id] = conversation
        conversation.update(self._mapping.select_labels(row), conversation=conversation_id)
        conversation["messages"].append(row)

    def _add_events(self, row: Row) -> None:
        log_format = find_format(row, only_free_layouts=self._mapping.maps_content)
        if log_format is None:
            raise ValueError(
                f"no known log format has the columns {', '.join(row):.200}. "
                'Name the column of the messages, as in columns={"messages": "history"}.'
            )
        events = log_format.read_events(row)
        self._mapping.add_labels(row, events, log_format.has_free_layout)
        for event in events:
            self.log.add_event(event)


def _find_wrapped_rows(value: Row) -> Row | list[Any]:
    """Return the rows that `value` contains, or `value` if it is no container."""
    if "resourceSpans" in value or "resource_spans" in value:
        return list(spans.iter_spans(value))
    if "eval" in value and isinstance(value.get("samples"), list):
        return [sample | {"eval": value["eval"]} for sample in value["samples"]]
    for key in _WRAPPER_KEYS:
        rows = value.get(key)
        if isinstance(rows, list) and not (rows and is_message(rows[0])):
            return rows
    return value
