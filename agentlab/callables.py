"""The single decision whether a user's function takes the run."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import NoneType, UnionType
from typing import Annotated, Any, ForwardRef, Union, get_args, get_origin

from typing_extensions import is_protocol

_RUN_NAMES = ("run", "_run")


def takes_run(function: Callable[..., Any]) -> bool:
    """Return whether the first parameter of `function` is the run."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # A built-in, such as int, has no signature.
        return False
    first = next(iter(parameters.values()), None)
    return first is not None and is_run_parameter(first, function)


def is_run_parameter(
    parameter: inspect.Parameter, function: Callable[..., Any] | None = None
) -> bool:
    """Return whether `parameter` receives the run.

    It does if it is annotated as `Run`, or if it is named `run` or `_run` and its annotation
    names no other concrete type. `run: int` is an ordinary parameter.

    Args:
        parameter: One parameter of a signature.
        function: The function whose globals resolve a string annotation.
    """
    hint = _resolve_hint(parameter.annotation, function)
    if isinstance(hint, str):  # For example, a name imported under TYPE_CHECKING.
        names = {part.strip(" '\"").rpartition(".")[2] for part in hint.split("|")}
        return "Run" in names or parameter.name in _RUN_NAMES
    if hint in (parameter.empty, Any, object) or is_protocol(hint):
        return parameter.name in _RUN_NAMES
    return any(
        base.__name__ == "Run" and base.__module__.startswith("agentlab.")
        for base in getattr(hint, "__mro__", ())
    )


def _resolve_hint(hint: Any, function: Any) -> Any:
    """Return `hint` evaluated, and without `Annotated` or `| None`."""
    if isinstance(hint, ForwardRef):
        hint = hint.__forward_arg__
    if isinstance(hint, str):
        with suppress(Exception):
            hint = eval(hint, _get_globals(function))
    arguments = [argument for argument in get_args(hint) if argument is not NoneType]
    is_optional = get_origin(hint) in (Union, UnionType) and len(arguments) == 1
    if is_optional or get_origin(hint) is Annotated:
        return _resolve_hint(arguments[0], function)
    return hint


def _get_globals(function: Any) -> dict[str, Any]:
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return _get_globals(function.func)
    if not inspect.isroutine(function):
        function = type(function).__call__
    return getattr(function, "__globals__", {})
