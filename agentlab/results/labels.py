"""The names of the models and prices that accompany a study's figures."""

from functools import cache
from typing import TYPE_CHECKING

from agentlab.models.pricing import ListedPrice, Pricing
from agentlab.results.data import ResultsData, Trial
from agentlab.trace import Trace

if TYPE_CHECKING:
    import pandas as pd


def describe_study(results: ResultsData, source: str, price_label: str) -> str:
    """Return a caption from the models of `results`, `source` and `price_label`."""
    parts = [f"{results.model}, {source}, {price_label}"]
    for name, pricing in sorted(results.other_models.items()):
        parts.append(f"{name}, {describe_pricing(pricing)}")
    if results.is_simulated:
        parts.append(f"users simulated by {results.user_model}")
    elif results.user_model:
        parts.append("scripted users only")
    return "; ".join(parts)


def describe_source(traces: list[Trace]) -> str:
    """Return whether the model replies in `traces` were live or recorded."""
    live = {span.live for trace in traces for span in trace.spans if span.kind == "model"}
    if len(live) == 1:
        return "live" if live.pop() else "recorded"
    return "recorded and live" if live else "no model calls"


def describe_log(trials: list[Trial]) -> str:
    """Return the source of `trials` that `load_logs` read, with whether usage is estimated."""
    kinds = {bool(s.usage.estimated) for t in trials for s in t.trace.spans if s.usage}
    if True not in kinds:
        return "logged"
    return "logged, tokens partly estimated" if False in kinds else "logged, tokens estimated"


def has_reported_cost(trials: list[Trial]) -> bool:
    """Return whether the provider reported the cost of any call in `trials`."""
    return any(s.usage and s.usage.cost is not None for t in trials for s in t.trace.spans)


def describe_pricing(pricing: Pricing | None, is_reported: bool = False) -> str:
    """Return the phrase that names `pricing`. `is_reported`: the provider reported costs."""
    if is_reported and not pricing:
        return "cost as reported by the provider"
    if isinstance(pricing, ListedPrice):
        return f"priced as {pricing}" if pricing.borrowed else "at its list price"
    return f"priced at {pricing}" if pricing else "price unknown"


def label_trials(results: ResultsData, trials: "pd.DataFrame") -> "pd.DataFrame":
    """Return the table `trials` of `results` with the columns `model` and `price`."""

    @cache
    def get_labels(models: tuple[str | None, ...]) -> tuple[str, str]:
        names = [name or "" for name in models] or [results.model]
        prices = [describe_pricing(results.get_pricing(name)) for name in names]
        return " + ".join(names), " + ".join(prices)

    rows = [get_labels(tuple({call.model: 0 for call in t.trace.calls})) for t in results.runs]
    return trials.assign(model=[row[0] for row in rows], price=[row[1] for row in rows])
