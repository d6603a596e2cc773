"""The cheapest variant that is shown to complete enough cases with no loss of quality."""

from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from agentlab.results import score_statistics, statistics
from agentlab.results.data import DEFAULT_MARGIN
from agentlab.results.metrics import CaseValues, list_scores
from agentlab.results.paired_tests import get_alpha
from agentlab.results.verdicts import Measurements, validate_fraction


@dataclass(frozen=True, repr=False)
class Recommendation:
    """The recommended variant and the reason. It is falsy if no variant qualifies."""

    variant: str | None
    reason: str

    def __bool__(self) -> bool:
        return self.variant is not None

    def __repr__(self) -> str:
        return self.reason


def recommend_variant(results: Measurements, min_completion: float) -> Recommendation:
    """Return the cheapest variant of `results` that is shown to reach `min_completion`.

    A variant is passed over if another that qualifies is shown to have a higher quality score.
    There is no recommendation if the missing trials could change it.
    """
    validate_fraction(min_completion=min_completion)
    summary = results.summary()
    # Bonferroni correction of the one-sided bounds, since any variant can be selected.
    alpha = get_alpha(results.sequential) * min(1, 2 / max(1, len(summary)))
    scores = [results.values_by_case[metric.name] for metric in list_scores(results.metrics)]
    choice = _choose_cheapest(summary, scores, min_completion, alpha)
    missing = results.missing_trials
    counts = missing.count_trials(*results.variants)
    notes = [f"The run is partial. {results.stopped}"] if results.stopped else []
    if counts["excluded"]:
        notes.append(f"Excluded trials: {counts['excluded_causes']}.")
    if (counts["excluded"] or counts["unfinished"]) and any(
        other.variant != choice.variant
        for other in _impute_choices(results, scores, min_completion, alpha)
    ):
        choice = Recommendation(None, "No recommendation: the missing trials could change it.")
    return Recommendation(choice.variant, " ".join([choice.reason, *notes]))


def _impute_choices(
    results: Measurements, scores: list[CaseValues], min_completion: float, alpha: float
) -> list[Recommendation]:
    """Return the choices if every missing trial had failed, and if every one had passed."""
    summary = results.summary().copy()
    missing = results.missing_trials
    summary.loc[summary["trials"] == 0, ["cost", "tokens", "calls"]] = 0.0  # it may be cheapest
    return [
        _choose_cheapest(
            summary.assign(completion=rates.mean(), cases=rates.count()),
            [replace(values, mean=getattr(values, bound)) for values in scores],
            min_completion,
            alpha,
        )
        for bound, rates in (("low", missing.low), ("high", missing.high))
    ]


def _choose_cheapest(
    summary: pd.DataFrame, scores: list[CaseValues], min_completion: float, alpha: float
) -> Recommendation:
    summary = summary[summary["cases"] > 0]
    low, _ = statistics.compute_completion_interval(summary["completion"], summary["cases"], alpha)
    measure = next((name for name in ("cost", "tokens") if summary[name].notna().all()), "calls")
    ranked = summary.assign(lower_bound=low)
    ranked = ranked.sort_values([measure, "lower_bound"], ascending=[True, False])
    qualified = ranked[ranked["lower_bound"] >= min_completion]
    if qualified.empty:
        reason = f"No design is shown to complete {min_completion:.0%} of cases."
        for name, row in ranked.nlargest(1, "lower_bound").iterrows():
            reason += f" The nearest is {name}: {_describe_evidence(row)}."
        return Recommendation(None, reason)
    candidates = list(qualified.index)
    rejections = []
    for name in candidates:
        deficits = _find_deficits(name, candidates, scores)
        shown = [text for text, p_value in deficits if p_value <= statistics.ALPHA]
        if not shown:
            break
        rejections.append(f"{name} is passed over: {shown[0]}.")
    else:
        reason = f"Every design that completes {min_completion:.0%} of cases loses on a score."
        return Recommendation(None, " ".join([reason, *rejections]))
    row = qualified.loc[name]
    condition = " with no significant loss of quality" if scores else ""
    qualifier = "" if measure == "cost" else f" by {measure}"
    reason = (
        f"{name} is the cheapest design{qualifier} that is shown to complete "
        f"{min_completion:.0%} of cases{condition}: {_describe_evidence(row)}."
    )
    caveats = [f"However, {text}, which may be chance." for text, _ in deficits]
    reason = " ".join([reason, *rejections, *caveats])
    cheaper = ranked[(ranked[measure] < row[measure]) & (ranked["completion"] >= min_completion)]
    cheaper = cheaper[~cheaper.index.isin(candidates)]
    if len(cheaper):
        reason += f" More cases might show the same of {', '.join(cheaper.index)}, for less."
    return Recommendation(name, reason)


def _find_deficits(
    name: str, candidates: list[str], scores: list[CaseValues]
) -> list[tuple[str, float]]:
    """Describe each of `scores` on which `name` trails the best of `candidates` by the margin.

    Each has a one-sided p-value, with Bonferroni's correction for all scores and candidates.
    """
    deficits = []
    for values in scores:
        means = values.mean[candidates].mean().dropna()
        if name not in means:
            continue
        best = str(means.idxmax())
        differences = values.subtract(values.mean, name, values.mean, best).to_numpy()
        if len(differences) and differences.mean() < -DEFAULT_MARGIN:
            p_value = score_statistics.compute_loss_p_value(differences)
            comparison = f"{means[name]:.2f} against {means[best]:.2f} for {best}"
            text = f"its {values.metric.name} is {comparison}"
            deficits.append((text, p_value * len(scores) * (len(candidates) - 1)))
    return deficits


def _describe_evidence(row: Any) -> str:
    return f"it completed {row.completion:.0%}, which shows at least {int(row.lower_bound * 100)}%"
