"""Naming variants, and rejecting those that cannot work before any call is paid for."""

import ast
import inspect
import textwrap
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import FunctionType

from agentlab.errors import UsageError
from agentlab.run.execution import Variant
from agentlab.tools.wrappers import get_function_name

# A coroutine is useless as the direct child of these nodes.
_NEEDS_VALUE = (ast.Expr, ast.Compare, ast.FormattedValue, ast.BinOp, ast.If, ast.Subscript)


def get_named_variants(variants: Iterable[Variant] | Mapping[str, Variant]) -> dict[str, Variant]:
    """Return `variants` by name, after checking each one."""
    if isinstance(variants, Mapping):
        pairs = [(str(name), variant) for name, variant in variants.items()]
    else:
        listed = [variants] if callable(variants) else variants
        pairs = [(get_function_name(variant), variant) for variant in listed]
    named = dict(pairs)
    if not named:
        raise ValueError("There are no variants.")
    if len(named) < len(pairs):
        raise ValueError('Two variants have the same name. Name them with {"name": variant, ...}.')
    for name, variant in pairs:
        check_variant(name, variant)
    return named


def check_variant(name: str, variant: Variant) -> None:
    """Raise UsageError if `variant` has the wrong signature or an evident missing `await`."""
    expected = "async def f(run, input)"
    if not callable(variant):
        raise UsageError(f"Variant {name!r} must be a function: {expected}.")
    if inspect.isasyncgenfunction(variant) or inspect.isgeneratorfunction(variant):
        raise UsageError(f"Variant {name!r} is a generator. Return its output: {expected}.")
    try:
        signature = inspect.signature(variant, follow_wrapped=False)
    except ValueError:  # a built-in
        return
    names = list(signature.parameters)
    is_valid = names[1:2] != ["run"]
    try:
        signature.bind(None, None)
    except TypeError:
        is_valid = False
    if not is_valid:
        raise UsageError(
            f"Variant {name!r} takes ({', '.join(names)}). "
            f"It is called with the run and then the input: {expected}."
        )
    if isinstance(variant, FunctionType) and (call := _find_missing_await(variant)):
        raise UsageError(
            f"Variant {name!r} calls {call}(...) without awaiting it. Write: await {call}(...)"
        )


def _find_missing_await(function: FunctionType) -> str | None:
    """Return the name of an async function whose coroutine `function` uses as a plain value."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))
    except (OSError, SyntaxError):
        return None
    code = function.__code__
    visible = {name: function.__globals__.get(name) for name in code.co_names}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            visible[name] = cell.cell_contents
    for name in (*code.co_varnames, *code.co_cellvars):
        visible.pop(name, None)
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    for node, parent in parents.items():
        match node:
            case ast.Call(ast.Name(name)) if inspect.iscoroutinefunction(visible.get(name)):
                if all(isinstance(user, _NEEDS_VALUE) for user in _find_users(parent, parents)):
                    return name
    return None


def _find_users(parent: ast.AST, parents: dict[ast.AST, ast.AST]) -> list[ast.AST]:
    """Return the nodes that use a call's value: `parent`, or those that read its variable."""
    match parent:
        case ast.Assign([ast.Name(variable)]):
            users = [
                user
                for node, user in parents.items()
                if isinstance(node, ast.Name)
                and node.id == variable
                and isinstance(node.ctx, ast.Load)
            ]
            return users or [parent]
    return [parent]
