"""Reading and writing results as JSON, and writing the trials table as CSV or Parquet."""

import json
import re
from collections.abc import Iterator
from dataclasses import fields, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
from pydantic import TypeAdapter

from agentlab.cases.case import Case
from agentlab.files import write_atomic
from agentlab.garbage_collection import pause_garbage_collector
from agentlab.plain import to_data, to_json_line, to_text
from agentlab.results.case_matching import (
    digest_reply,
    get_case_digests,
    get_input_digests,
    get_sampled_spans,
)
from agentlab.results.data import ResultsData, Trial
from agentlab.results.migration import migrate_trial
from agentlab.results.packing import Packer, Unpacker, is_large
from agentlab.trace import Span, Trace

FORMAT = 2
_NON_JSON_SPAN_FIELDS = ("output", "transition", "edited", "error_details")
_TRACE_FIELDS = ("trace", "judging", "user_trace")
ResultsT = TypeVar("ResultsT", bound=ResultsData)
_FORMULA = re.compile(r"[\t\r]|[\s\0\ufeff]*[=+\-@＝＋－＠]")
# A spreadsheet that splits at semicolons or tabs starts cells there, and rows at line breaks.
# A sign with no function call after it, as in a bulleted list, needs no escaping.
_INNER_FORMULA = re.compile(r'(?<=[;\t\r\n])(?=[ "]*(?:[=@]|[+-][^;\t\r\n(|]*[(|]))')


@pause_garbage_collector()
def save_results(results: ResultsData, path: Path) -> None:
    """Write `results` to the JSON file `path` atomically."""
    packer = Packer()

    def pack_span(span: Span) -> dict[str, Any]:
        data = _get_stored_fields(span, omitted="messages")
        if span.kind == "model":
            data["input"] = packer.add_value(span.input, split_depth=0)
        else:
            data["input"] = packer.add_value(span.input)
            if is_large(span.output):
                data["shared_output"] = packer.add_value(data.pop("output"))
        for name in _NON_JSON_SPAN_FIELDS:
            if name in data:
                data[name] = to_data(data[name])
        return data | {
            "at": span.at and span.at.isoformat(),
            "usage": span.usage and _get_stored_fields(span.usage),
            "messages": packer.add_history(span),
        }

    def pack_trace(trace: Trace | None) -> dict[str, Any] | None:
        if trace is None:
            return None
        spans = list(map(pack_span, trace.spans))
        shadows = [
            _get_stored_fields(shadow) | {"trace": pack_trace(shadow.trace)}
            for shadow in trace.shadows
        ]
        return {
            "task_id": trace.task_id,
            "spans": spans,
            "shadows": shadows,
            "shares": list(map(_get_stored_fields, trace.shares)),
        }

    def generate_chunks() -> Iterator[bytes]:
        """Serialize one trial at a time, to avoid a second copy of the study in memory."""
        header = to_data(_get_stored_fields(results) | {"runs": None, "setups": None})
        header["setups"] = list(map(pack_trace, results.setups))
        del header["runs"]
        yield to_json_line({"format": FORMAT, **header}).removesuffix(b"}\n") + b',"runs":['
        for index, trial in enumerate(results.runs):
            traces = {"trace": pack_trace(trial.trace), "judging": pack_trace(trial.judging)}
            if trial.user_trace:
                traces["user_trace"] = pack_trace(trial.user_trace)
            separator = b"," if index else b""
            yield separator + to_json_line(_get_stored_fields(trial) | traces)
        yield b'],"histories":' + to_json_line(list(packer.histories))
        yield b',"shared":[' + b",".join(packer.shared) + b"]}\n"

    write_atomic(path, generate_chunks())


def save_baseline(results: ResultsData, path: Path) -> None:
    """Write `results` to `path` with only outcomes, metrics, usage and digests."""

    def redact_trace(trace: Trace) -> Trace:
        calls = [
            Span(
                call.kind,
                "",
                model=call.model,
                at=call.at,
                usage=call.usage,
                status=call.status,
                sent=call.sent,
                output={"digest": digest_reply(call)},
            )
            for call in get_sampled_spans(trace)
        ]
        return Trace("", calls, shares=trace.shares)

    runs = [
        Trial(
            trial.variant,
            trial.case,
            trial.repeat,
            redact_trace(trial.trace),
            status=trial.status,
            passed=trial.passed,
            latency=trial.latency,
            score=trial.score,
            scores=trial.scores,
            checks=trial.checks,
            measurements=trial.measurements,
            judging=trial.judging and redact_trace(trial.judging),
            user_trace=trial.user_trace and redact_trace(trial.user_trace),
        )
        for trial in results.runs
    ]
    baseline = replace(
        results,
        runs=runs,
        cases=list(map(_redact_case, results.cases)),
        setups=list(map(redact_trace, results.setups)),
        judge=None,
        log_notes=results.log_notes and [],  # A note quotes a damaged row.
        case_types={},
        case_digests=get_case_digests(results),
        input_digests=get_input_digests(results),
    )
    save_results(baseline, path)


def _redact_case(case: Case) -> Case:
    instructions = case.user_instructions and "(redacted)"
    return Case(id=case.id, input=None, tags=case.tags, user_instructions=instructions)


def _get_stored_fields(instance: Any, omitted: str = "") -> dict[str, Any]:
    """Return the fields of the dataclass `instance`, except `omitted` and any default of None."""
    return {
        name: value
        for name, optional in _get_field_optionality(instance.__class__).items()
        if name != omitted and ((value := getattr(instance, name)) is not None or not optional)
    }


@cache
def _get_field_optionality(dataclass_type: Any) -> dict[str, bool]:
    return {field.name: field.default is None for field in fields(dataclass_type)}


@pause_garbage_collector()
def load_results(results_type: type[ResultsT], path: Path) -> ResultsT:
    """Read the file `path`, in any released format, as an instance of `results_type`."""
    try:
        data = json.loads(path.read_bytes())
        if (version := data["format"]) <= FORMAT:
            return _unpack_results(results_type, data)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a saved Results file, or it is damaged.") from error
    raise ValueError(
        f"{path} has format {version}, and this agentlab reads up to {FORMAT}. Upgrade agentlab."
    )


def _unpack_results(results_type: type[ResultsT], data: dict[str, Any]) -> ResultsT:
    """Validate `data`, then insert the shared values, which validation would copy."""
    is_format_1 = data["format"] == 1
    if is_format_1:
        unpacker = Unpacker([[value] for value in data["shared"]], [])
    else:
        unpacker = Unpacker(data["shared"], data["histories"])
    stored = [trial.get(key) for trial in data["runs"] for key in _TRACE_FIELDS]
    stored += data.get("setups", [])
    references = []
    for packed in filter(None, stored):
        stored += [shadow["trace"] for shadow in packed.get("shadows", [])]
        references += [(s.pop("messages"), s.get("shared_output")) for s in packed["spans"]]
    results = TypeAdapter(results_type).validate_python(data)
    traces = [getattr(trial, key) for trial in results.runs for key in _TRACE_FIELDS]
    traces += results.setups
    remaining = iter(references)
    for trace in filter(None, traces):
        traces += [shadow.trace for shadow in trace.shadows]
        for index, span in enumerate(trace.spans):
            messages, output = next(remaining)
            span.input = unpacker.values[span.input]
            if output is not None:
                span.output = unpacker.values[output]
            if is_format_1:
                span.messages = [unpacker.values[message] for message in messages]
            else:
                trace.spans[index] = unpacker.attach_messages(span, messages)
    for case in results.cases:
        # The file has a null `expected` also for a case that has no expected value.
        if case.expected is None and "expected" not in results.case_types.get(case.id, ()):
            case.model_fields_set.discard("expected")
    if is_format_1:
        endings = {case.id: case.endings for case in results.cases}
        for trial in results.runs:
            migrate_trial(trial, endings[trial.case])
    return results


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write `table` to `path`, escaping cells that a spreadsheet would evaluate as formulas."""
    text = table.select_dtypes(["object", "str"])
    escaped = table.assign(**{str(name): _escape_column(text[name]) for name in text})
    # With CRLF as the row's end, every Python version quotes a cell that holds a lone CR.
    csv_text = escaped.to_csv(index=False, lineterminator="\r\n")
    write_atomic(path, [csv_text.encode(errors="backslashreplace")])


def _escape_column(column: "pd.Series[Any]") -> "pd.Series[Any]":
    escape = _escape_cell if column.dtype == object else cache(_escape_cell)  # strings repeat often
    return pd.Series([escape(value) for value in column.to_numpy(object)], dtype=object)


def _escape_cell(value: object) -> str | float | None:
    if value is None or isinstance(value, int | float):
        return value
    text = _INNER_FORMULA.sub("'", to_text(value))
    return f"'{text}" if _FORMULA.match(text) else text


def write_parquet(table: pd.DataFrame, path: Path) -> None:
    """Write `table` to `path`, with its `output` column as JSON text."""
    if not find_spec("pyarrow"):
        raise ImportError(
            'to_parquet needs the `parquet` extra: in the checkout, pip install ".[parquet]"'
        )
    outputs = [to_json_line(output).decode().rstrip("\n") for output in table["output"]]
    table = table.assign(output=pd.array(outputs, dtype="str"))
    write_atomic(path, [table.to_parquet(engine="pyarrow", index=False)])
