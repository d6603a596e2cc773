"""Tables of usage per step, per shared setup and per shadow."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from agentlab.garbage_collection import pause_garbage_collector
from agentlab.results.costs import PricingLookup, calculate_usage
from agentlab.results.data import Trial
from agentlab.statuses import NOT_FAILED
from agentlab.trace import Span, Trace

StepPath = tuple[str, ...]
_USAGE_COLUMNS = ["calls", "tokens", "cost"]


@pause_garbage_collector()
def build_steps_table(
    trials: Iterable[Trial], get_pricing: PricingLookup, setups: list[Trace]
) -> pd.DataFrame:
    """Return the usage per scored trial of each step in `trials`, and of their `setups`.

    A row includes its nested steps, so the rows of depth 0 sum to the variant's mean.
    `get_pricing` returns the pricing for a model name.
    """
    scored_counts: Counter[str] = Counter()
    spans_by_path: dict[StepPath, list[Span]] = defaultdict(list)
    calls: dict[StepPath, list[Span]] = defaultdict(list)
    setup_fractions: dict[str, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    variants: dict[str, None] = {}
    for trial in trials:
        variants[trial.variant] = None
        if not trial.is_measured:
            continue
        scored_counts[trial.variant] += 1
        for share in trial.trace.shares:
            setup_fractions[trial.variant][share.setup] += 1 / share.among
        root = (trial.variant,)
        paths: dict[int | None, StepPath] = {}
        for span in trial.trace.spans:
            path = paths.get(span.parent, root)
            if path is root or span.kind == "step":
                path = (*path, span.name)
                spans_by_path[path].append(span)
            paths[span.id] = path
            if span.kind == "model":
                while len(path) > 1:
                    calls[path].append(span)
                    path = path[:-1]
    path_indexes = {path: index for index, path in enumerate(spans_by_path)}
    step_usage = calculate_usage([calls[path] for path in spans_by_path], get_pricing)[
        _USAGE_COLUMNS
    ].to_numpy()
    setup_usage = calculate_usage([setup.calls for setup in setups], get_pricing)[
        _USAGE_COLUMNS
    ].to_numpy()
    rows: list[list[Any]] = []

    def get_sort_key(path: StepPath) -> list[int]:
        """Order steps depth-first, with siblings in order of first appearance."""
        return [path_indexes.get(path[:length], 0) for length in range(2, len(path) + 1)]

    for path in sorted(spans_by_path, key=get_sort_key):
        spans = spans_by_path[path]
        count = scored_counts[path[0]]
        failures = len([span for span in spans if span.status not in NOT_FAILED])
        # Notes, recorded values and tools outside any step have no usage.
        if calls[path] or (spans[0].kind == "step" and (failures or spans[0].input is not None)):
            shares = step_usage[path_indexes[path]] / count
            rows.append(
                [path[0], " › ".join(path[1:]), len(path) - 2, len(spans), failures, *shares]
            )
    for variant, fractions in setup_fractions.items():
        total = np.sum([setup_usage[index] * fraction for index, fraction in fractions.items()], 0)
        rows.append([variant, "set-up", 0, len(fractions), 0, *total / scored_counts[variant]])
    for variant in variants.keys() - scored_counts.keys():
        rows.append([variant, "(no scored trial)", 0, 0, 0, *[np.nan] * len(_USAGE_COLUMNS)])
    rows.sort(key=lambda row: list(variants).index(row[0]))
    columns = ["variant", "step", "depth", "runs", "failures", *_USAGE_COLUMNS]
    return pd.DataFrame(rows, columns=columns).set_index(["variant", "step"])


def build_setups_table(
    trials: Iterable[Trial], get_pricing: PricingLookup, setups: list[Trace]
) -> pd.DataFrame:
    """Return the one-time usage of `setups` by each variant of `trials`, using `get_pricing`."""
    users = {(trial.variant, share.setup) for trial in trials for share in trial.trace.shares}
    setup_usage = calculate_usage([setup.calls for setup in setups], get_pricing)[
        ["tokens", "cost"]
    ].to_numpy()
    rows = [
        (variant, *setup_usage[index], sum(c.seconds for c in setups[index].calls))
        for variant, index in users
    ]
    table = pd.DataFrame(rows, columns=["variant", "tokens", "cost", "seconds"])
    return table.groupby("variant").sum().astype("float64")


def build_shadows_table(trials: Iterable[Trial], get_pricing: PricingLookup) -> pd.DataFrame:
    """Return a row per shadow in `trials`, with its cost according to `get_pricing`."""
    shadow_fields = ["step", "primary", "shadow", "agree", "status", "error"]
    shadows = [(trial, shadow) for trial in trials for shadow in trial.trace.shadows]
    rows = [
        [
            trial.variant,
            trial.case,
            trial.repeat,
            *(getattr(shadow, name) for name in shadow_fields),
        ]
        for trial, shadow in shadows
    ]
    table = pd.DataFrame(rows, columns=["variant", "case", "repeat", *shadow_fields], dtype=object)
    table = table.join(
        calculate_usage([shadow.trace.calls for _, shadow in shadows], get_pricing)[_USAGE_COLUMNS]
    )
    agree = "boolean" if table["agree"].isna().any() else "bool"
    return table.astype({"repeat": "int64", "agree": agree, "calls": "int64", "tokens": "Int64"})
