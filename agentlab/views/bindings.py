"""Tracks the notebook variables behind a playground's variants, which a cell may rebind."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from IPython.core.getipython import get_ipython

from agentlab.study.variants import get_named_variants

_MAX_DEPTH = 8


class Bindings:
    """The global names of the functions and variants that existed when it was created.

    Args:
        argument: The `variants` argument of `playground`.
        variants: The same variants, by name.
    """

    def __init__(self, argument: Any, variants: dict[str, Any]) -> None:
        self._argument = argument
        self._variants = variants
        shell = get_ipython()
        namespaces = [shell.user_ns] if shell else []
        for variant in variants.values():
            function = inspect.unwrap(variant.func if isinstance(variant, partial) else variant)
            if inspect.isfunction(function):
                namespaces.append(function.__globals__)
        tracked_ids = {id(argument), *map(id, variants.values())}
        # By id. Each entry holds its value, so that the id is not reused.
        self._globals: dict[int, tuple[Any, dict[str, Any], str]] = {}
        for namespace in namespaces:
            for name, value in list(namespace.items()):
                is_definition = inspect.isfunction(value) and value.__name__ == name
                if is_definition:  # takes precedence over an alias, such as a loop variable
                    self._globals[id(value)] = (value, namespace, name)
                elif id(value) in tracked_ids and not name.startswith("_"):
                    self._globals.setdefault(id(value), (value, namespace, name))

    def resolve_variants(self) -> dict[str, Any]:
        """Return the variants by name, each in its current definition."""
        variants = self._variants
        argument = self._resolve(self._argument)
        if isinstance(argument, Mapping | list | tuple):
            variants = get_named_variants(argument)
        return {name: self._resolve(variant) for name, variant in variants.items()}

    def find_stale_names(self, variants: dict[str, Any]) -> list[str]:
        """Return the names of redefined functions that `variants` still hold, as in a closure."""
        names = set()
        for value in _iter_references(list(variants.values()), set(), _MAX_DEPTH):
            if inspect.isfunction(value) and value.__qualname__ == value.__name__:
                current = value.__globals__.get(value.__name__, value)
                if id(value) in self._globals and current is not value:
                    names.add(value.__name__)
            elif inspect.isfunction(value):  # the result of a factory function
                factory = value.__qualname__.partition(".")[0]
                names.update(self._find_rebound(value.__globals__, factory))
        return sorted(names)

    def _find_rebound(self, namespace: dict[str, Any], name: str) -> Iterator[str]:
        for value, owner, bound_name in self._globals.values():
            if owner is namespace and bound_name == name and namespace.get(name) is not value:
                yield name

    def _resolve(self, value: Any) -> Any:
        if id(value) in self._globals:
            _, namespace, name = self._globals[id(value)]
            value = namespace.get(name, value)
        if type(value) is partial and (function := self._resolve(value.func)) is not value.func:
            return partial(function, *value.args, **value.keywords)
        return value


def _iter_references(value: Any, seen: set[int], depth: int) -> Iterator[Any]:
    """Yield `value` and the objects in its closure, attributes or items, to `depth` levels."""
    if depth < 0 or id(value) in seen or inspect.ismodule(value) or inspect.isclass(value):
        return
    seen.add(id(value))
    yield value
    children: list[Any] = []
    if inspect.isfunction(value):
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # an empty cell
                children.append(cell.cell_contents)
    elif isinstance(value, partial):
        children = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, dict):
        children = list(value.values())
    elif isinstance(value, list | tuple):
        children = list(value)
    elif callable(value) or type(value).__module__.startswith("agentlab."):
        children = list(getattr(value, "__dict__", {}).values())
    for child in children:
        if not isinstance(child, str | int | float):
            yield from _iter_references(child, seen, depth - 1)
