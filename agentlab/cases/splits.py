"""Deterministic splits of cases into a dev set and a test set."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

from agentlab.cases.case import Case, validate_cases
from agentlab.plain import compute_digest, digest_value

if TYPE_CHECKING:
    from pandas import DataFrame

GroupBy = Callable[[Case], Any] | str | None


def split_cases(
    cases: "Iterable[Case] | DataFrame",
    test_fraction: float = 0.5,
    seed: int = 0,
    group_by: GroupBy = None,
) -> tuple[list[Case], list[Case]]:
    """Return the dev cases and the test cases, each non-empty and in the order of `cases`.

    The split depends on the case ids, their groups and `seed`, and not on the order of `cases`.

    Args:
        cases: A list of `Case`, or a DataFrame.
        test_fraction: The fraction of cases in the test set, rounded to whole cases or groups.
        seed: Another seed gives another split.
        group_by: A function of a case, or the name of a DataFrame column, a field of `Case` or
            a field of the input. Cases with equal values stay in one set. A case whose value
            is missing (None, NaN or "") is a group of its own.
    """
    if not (isinstance(test_fraction, Real) and 0 < test_fraction < 1):
        raise ValueError(f"Expected 0 < test_fraction < 1; got test_fraction={test_fraction!r}.")
    if not isinstance(seed, Integral):
        raise TypeError(f"Expected an integer seed; got seed={seed!r}.")
    valid_cases = validate_cases(cases)
    groups = _group_case_ids(valid_cases, _get_group_values(cases, valid_cases, group_by))
    if len(groups) < 2:
        unit = "cases" if group_by is None else "distinct group_by values"
        raise ValueError(f"A split needs at least 2 {unit}; got 1.")
    # Unlike `random.shuffle`, a digest is stable across Python versions and as cases are added.
    groups.sort(key=lambda case_ids: compute_digest([int(seed), min(case_ids)], 32))
    test_ids = _select_test_ids(groups, test_fraction)
    dev_cases = [case for case in valid_cases if case.id not in test_ids]
    test_cases = [case for case in valid_cases if case.id in test_ids]
    return dev_cases, test_cases


def _get_group_values(source: Any, cases: list[Case], group_by: GroupBy) -> list[Any]:
    """Return the `group_by` value of each of `cases`, which were read from `source`."""
    if group_by is None:
        return [None] * len(cases)
    if callable(group_by):
        return [group_by(case) for case in cases]
    if not isinstance(group_by, str):
        raise TypeError(f"Expected a function or a name for group_by; got {group_by!r:.60}.")
    if group_by in Case.model_fields:
        return [getattr(case, group_by) for case in cases]
    if group_by in getattr(source, "columns", ()):
        if len(source) != len(cases):
            raise ValueError("group_by names a column, but some rows have no case. Drop them.")
        return list(source[group_by].astype(object).where(source[group_by].notna(), None))
    inputs = [
        case.input if isinstance(case.input, Mapping) else getattr(case.input, "__dict__", {})
        for case in cases
    ]
    if not any(group_by in fields for fields in inputs):
        raise ValueError(
            f"group_by={group_by!r} is not a column, a field of Case or a field of the input. "
            "Pass a function of a case, such as lambda case: case.tags[0]."
        )
    return [fields.get(group_by) for fields in inputs]


def _group_case_ids(cases: list[Case], values: list[Any]) -> list[list[str]]:
    groups: dict[Hashable, list[str]] = {}
    for case, value in zip(cases, values, strict=True):
        try:
            hash(value)
        except TypeError:
            value = digest_value(value)
        is_missing = value is None or value == "" or value != value  # NaN differs from itself
        key = ("case", case.id) if is_missing else ("group", value)
        groups.setdefault(key, []).append(case.id)
    return list(groups.values())


def _select_test_ids(groups: list[list[str]], test_fraction: float) -> set[str]:
    """Return the ids of the leading `groups` that fit in `test_fraction` of all cases."""
    case_count = sum(map(len, groups))
    target_count = min(max(round(case_count * test_fraction), 1), case_count - 1)
    test_ids: set[str] = set()
    skipped_groups = []
    for group in groups:
        if len(test_ids) + len(group) <= target_count:
            test_ids.update(group)
        else:
            skipped_groups.append(group)
    smallest_group = min(skipped_groups, key=len)
    is_closer = len(smallest_group) < 2 * (target_count - len(test_ids))
    if not test_ids or (is_closer and len(skipped_groups) > 1):
        test_ids.update(smallest_group)
    return test_ids
