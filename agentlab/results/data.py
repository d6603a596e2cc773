"""The data of a comparison's results, with no analysis."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Literal, Self

from agentlab.cases.case import Case
from agentlab.models.pricing import Pricing
from agentlab.run.budget import Spending
from agentlab.statuses import get_status_info
from agentlab.trace import Trace

DEFAULT_MARGIN = 0.05
MetricKind = Literal["check", "score", "measurement"]


@dataclass(slots=True)
class Trial:
    """The outcome and trace of one variant on one repeat of one case."""

    variant: str
    case: str
    repeat: int
    trace: Trace
    status: str = "stopped"
    passed: bool | None = None  # None if it was stopped, excluded, or logged with no label
    output: Any = None
    error: str | None = None
    latency: float | None = None
    traceback: str | None = None
    reason: str | None = None  # why the grader failed it
    score: float | None = None
    judging: Trace | None = None
    confidence: float | None = None  # if the variant returned success(value, confidence)
    scores: dict[str, float] | None = None  # quality scores, by grader name
    loop_delay: float | None = None  # seconds for which other trials held the event loop
    user_trace: Trace | None = None  # the calls of a simulated user
    checks: dict[str, bool] | None = None  # whether it passed each grader, by name
    measurements: dict[str, float] | None = None  # by grader name
    output_types: Any = None  # the type tree of `output`, for `regrade`
    ending: str | None = None  # the status before a grader error

    def clear_grade(self) -> None:
        """Discard what the graders found, and undo a grader error."""
        if self.status == "grader_error":
            self.status = self.ending or "ok"
            self.ending = None
            self.error = None
            self.traceback = None
        self.passed = None
        self.reason = None
        self.score = None
        self.scores = None
        self.checks = None
        self.measurements = None

    @property
    def is_measured(self) -> bool:
        """Whether the trial's usage counts. It does for a logged trial that has no label."""
        return self.passed is not None or get_status_info(self.status).category == "design"

    def abandon(self) -> None:
        """Mark the trial as stopped, and discard any outcome."""
        self.clear_grade()
        self.status = "stopped"
        self.output = None
        self.output_types = None
        self.error = None


@dataclass(repr=False, eq=False)
class ResultsData:
    """The fields of `Results`, which are also those of its file format."""

    model: str
    pricing: Pricing | None
    variants: list[str]
    cases: list[Case]
    runs: list[Trial]
    spent: Spending
    stopped: str | None = None
    judge: str | None = None
    judge_pricing: Pricing | None = None
    setups: list[Trace] = field(default_factory=list)  # the traces of `run.shared`
    other_models: dict[str, Pricing | None] = field(default_factory=dict)  # from `run.using`
    sequential: bool = False  # run with stop_early, so tests must be anytime-valid
    pilot_of: int | None = None  # the case count of the full study
    case_digests: dict[str, str] = field(default_factory=dict)  # of each case's content, by id
    grader_digest: str | None = None
    input_digests: dict[str, str] = field(default_factory=dict)  # a baseline's, in place of inputs
    repeat_count: int | None = None  # planned trials for each variant and case
    created_at: datetime | None = None  # when the study started, in UTC
    git_commit: str | None = None  # HEAD of the working directory at that time
    log_notes: list[str] | None = None  # from `load_logs`, such as skipped rows; otherwise None
    user_model: str | None = None  # the model that simulated users
    user_pricing: Pricing | None = None
    grader_names: list[str] = field(default_factory=list)  # the keys of a `grade` dict
    # The kind of each metric, by name. It is used if no trial has a value, as after crashes.
    metric_kinds: dict[str, MetricKind] = field(default_factory=dict)
    axes: dict[str, dict[str, Any]] = field(default_factory=dict)  # from `grid`, by variant
    case_types: dict[str, dict[str, Any]] = field(default_factory=dict)  # type trees, by case id

    def __post_init__(self) -> None:
        self.origin: Any = None  # the Comparison, which cannot be serialized

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"origin": None}

    def _copy_with(self, **fields: Any) -> Self:
        other = replace(self, **fields)
        other.origin = self.origin
        return other

    def get_pricing(self, model: str | None) -> Pricing | None:
        """Return the pricing of the model named `model`, or else that of the main model."""
        return self.other_models.get(model or "", self.pricing)

    def trial(self, variant: str, case: str, repeat: int = 0) -> Trial:
        """Return the trial of `variant` on the case id `case` and `repeat`, or raise KeyError."""
        for trial in self.runs:
            if (trial.variant, trial.case, trial.repeat) == (variant, case, repeat):
                return trial
        raise KeyError(f"No trial of variant {variant!r} on case {case!r}, repeat {repeat}.")

    @property
    def incomplete(self) -> str | None:
        """The reason why some of the study's trials may be absent, or None."""
        if self.stopped:
            return self.stopped
        if self.pilot_of:
            return "It was run with pilot."
        if self.sequential:
            return "It was run with stop_early."
        return None

    @property
    def is_simulated(self) -> bool:
        """Whether every case has a simulated user."""
        return bool(self.user_model) and all(case.user_instructions for case in self.cases)

    @property
    def tags(self) -> list[str]:
        """The distinct tags of all cases, sorted."""
        return sorted({tag for case in self.cases for tag in case.tags})


def select_names(requested: Iterable[str] | str | None, known: list[str], kind: str) -> list[str]:
    """Return the `requested` names in the order of `known`. None selects all.

    An unknown name raises ValueError, whose message calls it a `kind`, such as "variant".
    """
    if requested is None:
        return list(known)
    names = [requested] if isinstance(requested, str) else list(requested)
    for name in names:
        if name not in known:
            raise ValueError(f"There is no {kind} {name!r}. Choose from: {', '.join(known)}.")
    return [name for name in known if name in names]
