"""Import of an agent's logs as results.

Files are read as rows, each format's adapter converts rows to events, the events are grouped into
conversations, and each conversation becomes a trial.
"""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from os import PathLike
from typing import TypeVar

from agentlab.analysis.logs.columns import ColumnMapping
from agentlab.analysis.logs.files import list_files
from agentlab.analysis.logs.reader import LogReader
from agentlab.analysis.logs.trials import build_study
from agentlab.garbage_collection import pause_garbage_collector
from agentlab.models.pricing import Price, Pricing, resolve_pricing
from agentlab.results.data import ResultsData
from agentlab.run.budget import Spending

LogSource = str | PathLike[str] | Iterable[str | PathLike[str]]
ResultsT = TypeVar("ResultsT", bound=ResultsData)
UNKNOWN_MODEL = "unknown model"
_MAX_LISTED_ROWS = 5


@pause_garbage_collector()
def read_logs(
    results_type: type[ResultsT],
    source: LogSource,
    columns: Mapping[str, str] | None = None,
    *,
    model: str | None = None,
    price: Price | str | None = None,
    skip_damaged: bool = False,
) -> ResultsT:
    """Read `source` as an instance of `results_type`. `load_logs` describes the parameters."""
    if not (model is None or isinstance(model, str)):
        raise TypeError(f"Expected model to be a model's name; got {type(model).__name__}.")
    chosen_pricing = None if price is None else resolve_pricing(price)
    mapping = ColumnMapping(columns or {})
    reader = LogReader(mapping)
    files = list_files(source)
    for path in files:
        reader.read_file(path)
    mapping.validate_columns()
    notes = _report_damaged_rows(reader, skip_damaged)
    reader.log.remove_wrapper_calls()
    if missing_count := reader.log.resolve_previous_responses():
        notes.append(
            f"Calls whose previous_response_id is not in the log: {missing_count:,}. "
            "Their requests lack the earlier messages."
        )
    if reader.log.duplicate_count:
        notes.append(f"Spans logged twice and counted once: {reader.log.duplicate_count:,}.")
    study = build_study(reader.log, model or UNKNOWN_MODEL)
    if not study.trials:
        raise ValueError(f"No model call or conversation is in {', '.join(map(str, files)):.300}.")
    traces = [trial.trace for trial in study.trials] + study.setups
    traces += [shadow.trace for trial in study.trials for shadow in trial.trace.shadows]
    call_counts = Counter(str(call.model) for trace in traces for call in trace.calls)
    names = [name for name, _ in call_counts.most_common()] or [model or UNKNOWN_MODEL]
    pricings = {name: chosen_pricing or find_logged_pricing(name) for name in names}
    judges = (call.model for t in study.trials if t.judging for call in t.judging.calls)
    judge = next(judges, None)
    return results_type(
        model=names[0],
        pricing=pricings.pop(names[0]),
        other_models=pricings,
        variants=list(dict.fromkeys(trial.variant for trial in study.trials)),
        cases=list(study.cases.values()),
        runs=study.trials,
        setups=study.setups,
        judge=judge,
        judge_pricing=find_logged_pricing(judge) if judge else None,
        spent=Spending(max_cost=0.0, max_tokens=0),
        log_notes=notes,
    )


def _report_damaged_rows(reader: LogReader, skip_damaged: bool) -> list[str]:
    """Raise ValueError for the damaged rows of `reader`, or warn and return a note for each."""
    rows = reader.damaged_rows
    if not rows:
        return []
    if not reader.log.events:
        raise ValueError(rows[0])
    listed = rows[:_MAX_LISTED_ROWS]
    if len(rows) > len(listed):
        listed.append(f"{len(rows) - len(listed):,} more rows are damaged.")
    if not skip_damaged:
        raise ValueError("\n".join([*listed, "Pass skip_damaged=True to load the other rows."]))
    summary = f"Damaged rows that were skipped: {len(rows):,}."
    warnings.warn("\n".join([summary, *rows]), stacklevel=5)
    return [summary, *listed]


def find_logged_pricing(name: str) -> Pricing | None:
    """Return the list price of the logged model `name`, such as "openai/gpt-4o", or None."""
    if name == UNKNOWN_MODEL:
        return None
    for candidate in dict.fromkeys([name.replace("/", ":", 1), name]):
        with suppress(ValueError):
            # The price is not borrowed from another model, so a logged cost takes precedence.
            return resolve_pricing(candidate).model_copy(update={"borrowed": False})
    return None
