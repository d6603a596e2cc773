"""Introspection of functions through decorators and partials."""

import inspect
from collections.abc import Iterator
from functools import partial
from typing import Any


def iter_wrapped_functions(function: Any) -> Iterator[Any]:
    """Yield `function` and each function that it wraps, outermost first."""
    while function is not None:
        yield function
        wrapped = getattr(function, "__wrapped__", None)
        function = function.func if isinstance(function, partial) else wrapped


def get_function_name(function: Any) -> str:
    """Return the name of `function`, or its class name if it is a callable object."""
    original = _unwrap_partials(function)
    return str(getattr(original, "__name__", type(original).__name__))


def get_docstring(function: Any) -> str:
    """Return the docstring of `function`, or of its `__call__` method, or ""."""
    original = _unwrap_partials(function)
    call = type(original).__call__
    if inspect.isfunction(call) and call.__doc__:  # a callable object
        original = call
    return inspect.getdoc(original) or ""


def _unwrap_partials(function: Any) -> Any:
    """Return the target of the innermost partial, since a partial has no name or docstring."""
    parts = [part for part in iter_wrapped_functions(function) if isinstance(part, partial)]
    return parts[-1].func if parts else function
