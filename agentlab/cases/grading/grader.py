"""Grade a trial on its status, its grader functions and its tool call path, in that order."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from numbers import Real
from typing import Any, Literal

from agentlab import threads
from agentlab.captures import digest_captures
from agentlab.cases.case import Case
from agentlab.cases.grading.answers import matches
from agentlab.cases.grading.fields import compare_fields
from agentlab.cases.grading.flow import path_fault
from agentlab.errors import UsageError
from agentlab.plain import compute_digest
from agentlab.run import Run
from agentlab.trace import Trace

Function = Callable[..., Any]
Graders = Function | Sequence[Function] | Mapping[str, Function]
DEFAULT_REASON = "wrong answer"
_PARAMETER_NAMES = ("output", "expected", "case", "trace", "world", "judge")
_IMMUTABLE_TYPES = frozenset({str, int, float, bool, bytes, type(None)})


@dataclass(frozen=True)
class Grade:
    """A result that a grader can return instead of True or False.

    Args:
        passed: Whether the trial passes this grader.
        reason: The reason for a failure.
        score: A quality score, for which higher is better.
        scores: Further quality scores, by name.
    """

    passed: bool = True
    reason: str | None = None
    score: float | None = None
    scores: dict[str, float] | None = None


@dataclass
class Grading:
    """The combined results of all graders for one trial. The fields are those of `Trial`."""

    passed: bool = False
    reason: str | None = None
    score: float | None = None
    checks: dict[str, bool] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)
    measurements: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class _GraderFunction:
    """A grader function, its unique name, and the names of the arguments that it takes."""

    function: Function
    name: str
    positional: list[str]
    keywords: list[str]

    async def grade_trial(self, values: dict[str, Any]) -> Any:
        """Call the function with `values`, and with its own copy of `expected` and `case`."""
        arguments = {name: values[name] for name in (*self.positional, *self.keywords)}
        if "case" in arguments:
            case = arguments["case"]
            arguments["case"] = case.model_copy()
            # `model_copy(update=...)` would add every field to `model_fields_set`.
            vars(arguments["case"]).update({name: _copy_if_mutable(value) for name, value in case})
        if "expected" in arguments:
            arguments["expected"] = _copy_if_mutable(arguments["expected"])
        positional = [arguments.pop(name) for name in self.positional]
        return await threads.await_if_needed(self.function(*positional, **arguments))


class Grader:
    """Each function receives (output, expected), or the trial values that its parameters name."""

    def __init__(self, grade: Graders | None) -> None:
        functions = _name_functions(grade)
        self.names = list(functions) if isinstance(grade, Mapping) else []
        self._graders = [
            _GraderFunction(function, name, *_get_parameters(function, name))
            for name, function in functions.items()
        ]
        self._steps_only = bool(functions) and all(
            hasattr(function, "grades_one_step") for function in functions.values()
        )
        self._is_measurement: dict[str, bool] = {}
        self.needs_judge = bool(self.find_graders_with_parameter("judge"))

    @property
    def reads_values(self) -> bool:
        """Whether a grader, or the default comparison, reads the output or the case."""
        names = ("output", "expected", "case")
        return not self._graders or any(map(self.find_graders_with_parameter, names))

    def find_graders_with_parameter(self, parameter: str) -> list[str]:
        """Return the names of the graders that take `parameter`."""
        return [
            grader.name
            for grader in self._graders
            if parameter in (*grader.positional, *grader.keywords)
        ]

    def infer_kinds(self) -> dict[str, Literal["check", "score"]]:
        """Return the kind of each named grader whose code shows that it is no measurement."""
        kinds: dict[str, Literal["check", "score"]] = {}
        for grader in self._graders if self.names else ():
            annotation = inspect.signature(grader.function).return_annotation
            code = getattr(grader.function, "__code__", None)
            if annotation in (bool, "bool"):
                kinds[grader.name] = "check"
            elif annotation in (Grade, "Grade") or (code and "Grade" in code.co_names):
                kinds[grader.name] = "score"
        return kinds

    def digest_code(self) -> str:
        """Return a digest of the graders' code and constants, but not of their mutable state."""
        digests = [
            getattr(grader.function, "settings_digest", None)
            or digest_captures(grader.function, with_mutable=False)
            for grader in self._graders
        ]
        return compute_digest(
            sorted(zip(self.names, digests, strict=True)) if self.names else digests
        )

    async def __call__(
        self, status: str, output: Any, case: Case, trace: Trace, world: Any, judge: Run | None
    ) -> Grading:
        if status not in case.endings and not (self._steps_only and case.endings == ["ok"]):
            endings = " or ".join(case.endings)
            return Grading(reason=f"wrong ending: not {endings}" if status == "ok" else None)
        values = (output, case.expected, case, trace, world, judge)
        arguments = dict(zip(_PARAMETER_NAMES, values, strict=True))
        grading = Grading()
        grades: dict[str, Grade] = {}
        for grader in self._graders:
            result = await grader.grade_trial(arguments)
            if not (self.names and self._classify_result(result, grader.name)):
                grades[grader.name] = _convert_to_grade(result, grader.name)
            elif math.isfinite(result):
                grading.measurements[grader.name] = float(result)
        self._collect_scores(grades, grading)
        reasons = [grade.reason or DEFAULT_REASON for grade in grades.values() if not grade.passed]
        has_default = not grades and status == "ok" and "expected" in case.model_fields_set
        if has_default and not matches(output, case.expected):
            reasons.append(_describe_mismatch(output, case.expected))
        if path_error := path_fault(trace, case):
            reasons.append(f"wrong path: {path_error}")
        grading.passed = not reasons
        grading.reason = "; ".join(reasons) or None
        return grading

    def _classify_result(self, result: Any, name: str) -> bool:
        """Return whether `result` of the grader `name` is a measurement, as all or none must be."""
        if getattr(result, "ndim", None) == 0:  # a NumPy scalar
            result = result.item()
        is_number = isinstance(result, Real | Decimal) and not isinstance(result, bool)
        if self._is_measurement.setdefault(name, is_number) != is_number:
            raise UsageError(
                f"The grader {name!r} must return a number for every trial or for none; got "
                f"{result!r:.80} after another type. A number is a measurement, and NaN omits it."
            )
        return is_number

    def _collect_scores(self, grades: dict[str, Grade], grading: Grading) -> None:
        """Add the checks and scores of `grades`, which is keyed by grader name, to `grading`."""
        scores: dict[str, Any] = {}
        for name, grade in grades.items():
            scores[name] = grade.score
            scores |= {f"{name}_{part}": score for part, score in (grade.scores or {}).items()}
        for name, score in scores.items():
            if score is not None and not math.isnan(number := _convert_score(score, name)):
                grading.scores[name] = number
        if len(grading.scores) == 1 and grading.scores.keys() <= grades.keys():
            (grading.score,) = grading.scores.values()
        if self.names or len(self._graders) > 1:
            grading.checks = {name: bool(grade.passed) for name, grade in grades.items()}
        elif grading.score is not None:
            grading.scores = {}


def _describe_mismatch(output: Any, expected: Any) -> str:
    comparison = compare_fields(output, expected)
    has_fields = any(path for path, _, _ in comparison.differences)
    return comparison.describe_differences() if has_fields else DEFAULT_REASON


def _copy_if_mutable(value: Any) -> Any:
    if type(value) in _IMMUTABLE_TYPES:
        return value
    try:
        copied = copy.deepcopy(value)
    except (TypeError, copy.Error):  # It contains a lock, a connection or a similar resource.
        if type(value) is dict:
            return {key: _copy_if_mutable(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(_copy_if_mutable, value))
        return value
    # A sentinel has no state to mutate, and a copy would not equal it.
    return value if type(value) is object else copied


def _name_functions(grade: Any) -> dict[str, Function]:
    """Return the functions of `grade`, the argument of `compare`, by unique name."""
    if grade is None:
        return {}
    if isinstance(grade, Mapping):
        _validate_names(list(grade))
        functions = dict(grade)
    else:
        is_iterable = hasattr(grade, "__iter__") and not (callable(grade) or isinstance(grade, str))
        functions = {}
        for function in grade if is_iterable else [grade]:
            functions[_make_unique_name(function, list(functions))] = function
    if not all(map(callable, functions.values())):
        raise UsageError(
            f"grade must be a function, or a list or dict of functions; got {grade!r:.80}."
        )
    return functions


def _validate_names(names: list[Any]) -> None:
    reserved = {"completion", *(f"{name}_{bound}" for name in names for bound in ("low", "high"))}
    for name in names:
        if not (isinstance(name, str) and name and name.isprintable()):
            raise UsageError(f"Each key of grade must be a printable string; got {name!r:.80}.")
        if name in reserved:
            raise UsageError(f"The results already use the name {name!r}. Rename it in grade.")


def _make_unique_name(function: Function, used_names: list[str]) -> str:
    function = getattr(function, "func", function)  # functools.partial
    base_name = str(getattr(function, "__name__", type(function).__name__)).strip("<>")
    name = base_name
    suffix = 1
    while name in used_names:
        suffix += 1
        name = f"{base_name}_{suffix}"
    return name


def _convert_to_grade(result: Any, grader_name: str) -> Grade:
    if isinstance(result, Grade):
        return result
    passed = result.item() if getattr(result, "ndim", None) == 0 else result  # a NumPy scalar
    if not isinstance(passed, int | float) or passed not in (0, 1):
        raise UsageError(
            f"grade must return True, False or a Grade; {grader_name} returned {result!r:.80}. "
            "Return a quality score as Grade(score=...), or a measurement as a number from a "
            'named grader: grade={"name": function}.'
        )
    return Grade(bool(passed))


def _convert_score(score: Any, name: str) -> float:
    if not hasattr(score, "__float__") or math.isinf(score):
        raise UsageError(f"Grade.score must be a finite number; {name} returned {score!r:.80}.")
    return float(score)


def _get_parameters(function: Function, grader_name: str) -> tuple[list[str], list[str]]:
    """Return the names of the values to pass to `function` by position and by keyword."""
    signature = inspect.signature(function)
    keywords = []
    names = []
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and name in _PARAMETER_NAMES:
            keywords.append(name)
        elif parameter.kind is parameter.POSITIONAL_OR_KEYWORD and (
            parameter.default is not parameter.empty
        ):
            # By keyword, because an earlier optional parameter may be skipped.
            if name in _PARAMETER_NAMES:
                keywords.append(name)
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD) and (
            parameter.default is parameter.empty or name in _PARAMETER_NAMES
        ):
            names.append(name)
    unused = [name for name in _PARAMETER_NAMES[:2] if name not in names + keywords]
    try:
        positional = [name if name in _PARAMETER_NAMES else unused.pop(0) for name in names]
        if not positional and not keywords:
            positional = list(_PARAMETER_NAMES[:2])
        signature.bind(*positional, **dict.fromkeys(keywords))
    except (IndexError, TypeError):
        raise UsageError(
            f"grade takes (output, expected), or any of {', '.join(_PARAMETER_NAMES)} by name; "
            f"got {grader_name}{signature}."
        ) from None
    return positional, keywords
