"""The content of a trial that a label is about, and the matching of labels to trials."""

from dataclasses import dataclass
from typing import Any

from agentlab.analysis.judges.labels import Label, TrialKey
from agentlab.cases.case import Case
from agentlab.plain import compute_digest, to_data
from agentlab.results.data import ResultsData, Trial

STALE = "the case or the output changed after labelling"
ABSENT = "the trial is not in these results"
UNJUDGED = "the judge gave no verdict on the trial"


@dataclass(frozen=True)
class LabelMatch:
    """The `labels` that apply, by trial, and the reason for each trial whose label is `ignored`."""

    labels: dict[TrialKey, bool]
    ignored: dict[TrialKey, str]


def get_trial_key(trial: Trial) -> TrialKey:
    """Return the variant, case id and repeat of `trial`."""
    return TrialKey(trial.variant, trial.case, trial.repeat)


def is_judged(trial: Trial, case: Case) -> bool:
    """Return whether graders decided `trial`. One with a wrong ending fails without them."""
    return trial.passed is not None and (trial.passed or trial.status in case.endings)


def extract_content(trial: Trial, case: Case) -> list[tuple[str, Any]]:
    """Return the headings and values that a labeller sees, without the variant or the verdict."""
    replies = [span.input for span in trial.trace.spans if span.ends_turn]
    rows: list[tuple[str, Any]] = [("user" if replies else "input", case.input)]
    for span in trial.trace.spans:
        if span.kind == "tool":
            call = {"name": span.name, "arguments": span.input, "result": span.error or span.output}
            rows.append(("tool", call))
        elif span.kind == "human":
            rows.append(("agent", span.input))
            if span.output is not None:
                rows.append(("user", span.output))
    if trial.status != "ok":
        rows.append(("ending", trial.status))
    elif not replies or trial.output not in (None, replies[-1]):
        rows.append(("output", trial.output))
    if case.expected is not None:
        rows.append(("expected", case.expected))
    return [(heading, to_data(value)) for heading, value in rows]


def digest_content(trial: Trial, case: Case) -> str:
    """Return a digest of `extract_content`. Its prefix stops a spreadsheet parsing a number."""
    return f"sha256:{compute_digest(extract_content(trial, case))}"


def match_labels(results: ResultsData, labels: list[Label]) -> LabelMatch:
    """Match `labels` to the judged trials of `results`.

    A label with a digest applies only to that content, and takes precedence over one without.
    A label with neither a digest nor a trial raises ValueError, since it may be mistyped.
    """
    cases = {case.id: case for case in results.cases}
    trials = {get_trial_key(trial): trial for trial in results.runs}
    matched: dict[TrialKey, bool] = {}
    ignored: dict[TrialKey, str] = {}
    for label in sorted(labels, key=lambda label: label.digest is not None):
        key = label.key
        if key not in trials:
            key = TrialKey(key.variant.strip(), key.case.strip(), key.repeat)
        trial = trials.get(key)
        if trial is None:
            if label.digest is None:
                _validate_key(results, cases, key, label.location)
            ignored[key] = ABSENT
        elif not is_judged(trial, cases[key.case]):
            ignored[key] = UNJUDGED
        elif label.digest is None:
            if matched.setdefault(key, label.passed) != label.passed:
                raise ValueError(f"labels, {label.location}: the label contradicts another.")
        elif label.digest == digest_content(trial, cases[key.case]):
            matched[key] = label.passed
        else:
            ignored[key] = STALE
    return LabelMatch(matched, {key: why for key, why in ignored.items() if key not in matched})


def _validate_key(
    results: ResultsData, cases: dict[str, Case], key: TrialKey, location: str
) -> None:
    """Raise ValueError unless `key` is a planned trial that a partial run did not start."""
    if key.variant not in results.variants:
        cause = f"no variant {key.variant!r}. Choose from: {', '.join(results.variants)}"
    elif key.case not in cases:
        cause = f"no case {key.case!r}"
    elif not results.incomplete:
        cause = f"no repeat {key.repeat} of {key.variant!r} on {key.case!r}. Repeats start at 0"
    else:
        return
    raise ValueError(f"labels, {location}: the results have {cause}.")
