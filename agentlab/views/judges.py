"""The public `validate_judge` and `label_trials`. Each imports its libraries when it is called."""

import warnings
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

    from agentlab.results.analysis import ResultsAnalysis
    from agentlab.views.judge_validation import JudgeValidation
    from agentlab.views.labelling import TrialLabeller


def validate_judge(
    results: "ResultsAnalysis",
    labels: "Mapping[Any, bool] | pd.DataFrame | str | PathLike[str]",
    *,
    metric: str | None = None,
    columns: Mapping[str, str] | None = None,
    sheet: str | None = None,
) -> "JudgeValidation":
    """Compare the verdicts in `results` with `labels`, and correct each variant's completion.

    Args:
        results: The results of `compare`.
        labels: `{(variant, case_id): bool}`, or a DataFrame or file with the columns `variant`,
            `case` and `label`. A third key item or a `repeat` column selects a repeat other than 0.
        metric: The name of one grader. By default, the verdict of all graders together.
        columns: The column of each field that has another name, such as `{"label": "Correct?"}`.
        sheet: Which sheet of a workbook, if several hold labels.
    """
    from agentlab.analysis.judges.content import STALE
    from agentlab.analysis.judges.labels import read_labels
    from agentlab.analysis.judges.validation import describe_ignored
    from agentlab.views.judge_validation import JudgeValidation

    parsed_labels = read_labels(labels, results.variants, columns, sheet)
    validation = JudgeValidation.from_labels(results, parsed_labels, metric)
    stale = validation.ignored[validation.ignored["reason"] == STALE]
    if len(stale):
        warnings.warn(f"{describe_ignored(stale)} Label these trials again.", stacklevel=2)
    return validation


def label_trials(
    results: "ResultsAnalysis",
    path: str | PathLike[str],
    *,
    question: str = "Does this trial pass?",
    seed: int = 0,
    show_tool_calls: bool = True,
) -> "TrialLabeller":
    """Return a widget that labels the trials of `results`, for `validate_judge`.

    Args:
        results: The results of `compare`.
        path: The .jsonl file that receives each label at once. Labelling resumes from it.
        question: The text above the Pass and Fail buttons.
        seed: Another seed gives another order of trials.
        show_tool_calls: False hides tool calls, which can reveal the variant.
    """
    from agentlab.views.labelling import TrialLabeller

    # Absolute, since the working directory can change while the widget is open.
    path = Path(path).expanduser().resolve()
    if path.suffix.lower() != ".jsonl":
        raise ValueError(f"Expected a path that ends in .jsonl; got {path.name!r}.")
    if all(case.input is None for case in results.cases) and all(
        trial.output is None for trial in results.runs
    ):
        raise ValueError("A baseline has no outputs to label. Pass the full results.")
    return TrialLabeller(results, path, question, seed, show_tool_calls)
