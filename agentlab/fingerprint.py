"""A digest of a user's own code, which says when something recorded is out of date."""

import dis
import inspect
import site
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from agentlab.plain import digest
from agentlab.tools import Tool, Tools

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parent / "_")[:-1],
    "<frozen",
    "<string>",
)


def fingerprint(variant: Any) -> str:
    """Covers the user's functions, modules and constants that it reaches, but no library."""
    return digest(list(_sources(variant, {})))


def _sources(thing: Any, seen: dict[int, Any]) -> Iterator[Any]:
    if isinstance(thing, str | int | float):
        yield thing
    elif id(thing) not in seen:
        seen[id(thing)] = thing
        if isinstance(thing, FunctionType) and _is_own(thing):
            yield _source(thing.__code__)
        elif isinstance(thing, ModuleType):
            file = getattr(thing, "__file__", None)
            if file and file.endswith(".py") and not file.startswith(_LIBRARIES):
                with suppress(OSError):
                    yield inspect.getsource(thing)
        for part in _reached(thing):
            yield from _sources(part, seen)


def _is_own(function: FunctionType) -> bool:
    file = function.__code__.co_filename
    # `python -c` has no file, like the methods that dataclasses generate.
    typed_in = file == "<string>" and not function.__name__.startswith("__")
    return typed_in or not file.startswith(_LIBRARIES)


def _source(code: CodeType) -> Any:
    # Source, where there is any, because bytecode differs between Python versions.
    try:
        return inspect.getsource(code).strip()
    except OSError:
        return [
            (
                part.co_code.hex(),
                part.co_names,
                [c for c in part.co_consts if type(c) in (str, int, float)],
            )
            for part in _nested(code)
        ]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _reached(thing: Any) -> list[Any]:
    match thing:
        case partial():
            return [thing.func, *thing.args, *thing.keywords.values()]
        case _ if callable(thing) and isinstance(getattr(thing, "made_of", None), tuple):
            return list(thing.made_of)  # a flow, a team or a wrapped step
        case Tools() | tuple():
            return list(thing)
        case Tool():
            return [thing.function]
        case MethodType():
            return [thing.__func__, type(thing.__self__)]
        case FunctionType() if _is_own(thing):
            return [
                *_named_by(thing),
                *(thing.__defaults__ or ()),
                *(thing.__kwdefaults__ or {}).values(),
            ]
        case type():
            return [part for part in vars(thing).values() if isinstance(part, FunctionType)]
        case _ if callable(thing):
            return [getattr(thing, "__wrapped__", type(thing))]
    return []


def _named_by(function: FunctionType) -> list[Any]:
    steps = [step for code in _nested(function.__code__) for step in dis.get_instructions(code)]
    scope = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
    values = {name: function.__globals__[name] for name in scope & function.__globals__.keys()}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            values[name] = cell.cell_contents
    # A name that the function assigns is a counter or a cache, not part of its design.
    assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    return [values[name] for name in sorted(values.keys() - assigned)]
