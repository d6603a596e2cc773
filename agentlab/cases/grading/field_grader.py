"""A grader that gives partial credit for the matching fields of a nested output."""

from collections.abc import Callable, Iterable
from typing import Any

from agentlab.cases.case import Case
from agentlab.cases.grading.fields import compare_fields
from agentlab.cases.grading.grader import Grade
from agentlab.plain import digest_value


def grade_fields(
    *, pass_mark: float = 1.0, ignore: Iterable[str] | str = (), ordered: bool = True
) -> Callable[[Any, Case], Grade]:
    """A grader whose score is the fraction of leaf fields that match the case's `expected`.

    Args:
        pass_mark: The lowest score that passes.
        ignore: Field names, or dotted paths without list indexes, to leave out.
        ordered: Whether list items are paired by index, or else by similarity.
    """
    if not 0 <= pass_mark <= 1:
        raise ValueError(f"pass_mark must be from 0 to 1; got {pass_mark}.")
    ignored = frozenset([ignore] if isinstance(ignore, str) else ignore)

    def by_fields(output: Any, case: Case) -> Grade:
        if "expected" not in case.model_fields_set:
            return Grade(True)
        comparison = compare_fields(output, case.expected, ignored, ordered)
        reason = comparison.describe_differences() if comparison.differences else None
        return Grade(comparison.score >= pass_mark, reason, comparison.score)

    vars(by_fields)["settings_digest"] = digest_value(
        ("grade_fields", float(pass_mark), sorted(ignored), ordered)
    )
    return by_fields
