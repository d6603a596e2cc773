"""The trials of a report: an index of all of them, and the traces of as many as fit."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from markupsafe import Markup

from agentlab.results.analysis import ResultsAnalysis
from agentlab.results.data import Trial
from agentlab.results.redaction import Redactor
from agentlab.views.formatting import format_line, format_money, format_seconds
from agentlab.views.trace import describe_kind, render_trace_html

MAX_TRACES = 500
MAX_TRACE_CHARACTERS = 5_000_000
MAX_EXCERPTS = 10_000  # trials whose input and result are in the index
_EXCERPT_LIMIT = 160
_TEXT_LIMIT = 4_000
_OUTCOME_CLASSES = {False: "bad", None: "unscored", True: "good"}


class RenderedTrace(NamedTuple):
    """The trace `html` of the trial at `row` of the index, and its one-line `heading`."""

    row: int
    heading: str
    html: Markup


@dataclass
class TrialListing:
    """The `index` for the report's script, the `traces`, and the prompts that they link to."""

    index: dict[str, Any] = field(default_factory=dict)
    traces: list[RenderedTrace] = field(default_factory=list)
    prompt_prefixes: dict[Markup, int] = field(default_factory=dict)


class _Table(dict[Any, int]):
    """Numbers each distinct key in the order of first use."""

    def __missing__(self, key: Any) -> int:
        self[key] = len(self)
        return self[key]


def list_trials(
    original: ResultsAnalysis, shown: ResultsAnalysis, redactor: Redactor | None
) -> TrialListing:
    """List the trials of `shown`, failures first, with their content from `original`.

    With a `redactor`, `shown` is its copy of `original`, and it also redacts the content.
    """
    order = _rank_trials(shown.runs)
    outcomes = list(map(describe_kind, shown.runs, shown.failure_kinds))
    listing = TrialListing(_build_index(shown, order, outcomes))
    cases = {case.id: case for case in original.cases}
    size = 0
    for row, position in enumerate(order[:MAX_TRACES]):
        trial = original.runs[position]
        case = cases[trial.case]
        if redactor:
            trial = redactor.redact_trial(trial)
            case = redactor.redact_case(case)
        html = render_trace_html(
            trial,
            case,
            outcome=outcomes[position],
            text_limit=_TEXT_LIMIT,
            shared=listing.prompt_prefixes,
        )
        heading = f"{trial.variant} on {trial.case}: {outcomes[position]}"
        listing.traces.append(RenderedTrace(row, heading, html))
        size += len(html)
        if size + sum(map(len, listing.prompt_prefixes)) > MAX_TRACE_CHARACTERS:
            break
    texts = _Table()
    excerpts = []
    for position in order[:MAX_EXCERPTS]:
        trial = original.runs[position]
        values = [cases[trial.case].input, trial.error or trial.output]
        reason = trial.reason
        if redactor:
            values = list(map(redactor.redact_value, values))
            reason = redactor.redact_reason(reason)
        excerpts.append([texts[_format_excerpt(value)] for value in (*values, reason)])
    listing.index |= {"texts": list(texts), "excerpts": excerpts}
    return listing


def _format_excerpt(value: Any) -> str:
    if isinstance(value, str):
        value = value[: 10 * _EXCERPT_LIMIT]
    return "" if value is None else format_line(value, _EXCERPT_LIMIT)


def _rank_trials(trials: list[Trial]) -> list[int]:
    """Return the indexes of `trials`, failures first, and round-robin among the variants."""
    ranks = {passed: rank for rank, passed in enumerate(_OUTCOME_CLASSES)}
    counts: Counter[tuple[str, bool | None]] = Counter()
    keys = []
    for trial in trials:
        counts[trial.variant, trial.passed] += 1
        keys.append((ranks[trial.passed], counts[trial.variant, trial.passed]))
    return sorted(range(len(trials)), key=keys.__getitem__)


def _build_index(results: ResultsAnalysis, order: list[int], outcomes: list[str]) -> dict[str, Any]:
    """Return a row for each trial in `order`. A row refers to tables of its repeated values."""
    table = results.trials
    tokens = (table["input_tokens"] + table["output_tokens"]).fillna(-1).tolist()
    # Three significant digits, so that each distinct figure is formatted and stored once.
    costs, latencies = (
        [f"{value:.3g}" for value in table[column].tolist()] for column in ("cost", "latency")
    )
    variants = {name: index for index, name in enumerate(results.variants)}
    cases = {case.id: index for index, case in enumerate(results.cases)}
    tags = {tag: index for index, tag in enumerate(results.tags)}
    outcome_table = _Table()
    cost_table = _Table()
    latency_table = _Table()
    rows = []
    for position in order:
        trial = results.runs[position]
        outcome = outcome_table[outcomes[position], _OUTCOME_CLASSES[trial.passed]]
        usage = (tokens[position], cost_table[costs[position]], latency_table[latencies[position]])
        rows.append((variants[trial.variant], cases[trial.case], trial.repeat, outcome, *usage))
    return {
        "rows": rows,
        "variants": [format_line(name) for name in variants],
        "cases": [(format_line(c.id), *(tags[tag] for tag in c.tags)) for c in results.cases],
        "tags": [format_line(tag, 80) for tag in tags],
        "outcomes": list(outcome_table),
        "costs": [format_money(float(cost)) for cost in cost_table],
        "latencies": [format_seconds(float(seconds)) for seconds in latency_table],
    }
