"""The input and output types of a step, read from its type hints.

A type is identified by its name and fields, so it survives a rerun of its notebook cell.
"""

import inspect
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from numbers import Number
from types import NoneType, UnionType
from typing import Annotated, Any, NewType, Union, get_args, get_origin

from typing_extensions import is_protocol, is_typeddict

from agentlab.callables import takes_run
from agentlab.flows.engine import Flow
from agentlab.flows.outcomes import Outcome
from agentlab.flows.step_calls import Function

_NO_HINT = inspect.Signature.empty
_SCALARS = (str, int, float, bool, NoneType)  # As items, these are not checked against each other.


@dataclass(frozen=True)
class FlowType:
    """A type that a flow can dispatch on.

    Args:
        key: The identity, which is stable across redefinitions.
        name: The display name.
        runtime: The class of its values.
        hint: The original type hint.
    """

    key: str
    name: str = field(compare=False)
    runtime: type = field(compare=False)
    hint: Any = field(compare=False)


@dataclass(frozen=True)
class StepTypes:
    """The types of a step.

    Args:
        inputs: The accepted types, by parameter name.
        outputs: The return types.
        defaulted: The types of parameters with defaults, which a flow does not pass.
    """

    inputs: dict[str, tuple[FlowType, ...]]
    outputs: tuple[FlowType, ...]
    defaulted: tuple[FlowType, ...] = ()


def infer_step_types(function: Function, name: str) -> StepTypes:
    """Return the types of the step `function`. Error messages call it `name`."""
    step = f"The step {name}"
    if inner := getattr(function, "wrapped_function", None):
        hints = infer_step_types(inner, name)
        outputs = hints.outputs
        for other in getattr(
            function, "alternative_steps", ()
        ):  # A fallback can return another type.
            if not callable(other):
                outputs += () if match_type(other, outputs, step) else parse_hint(type(other), step)
            elif (hint := get_step_signature(other, step).return_annotation) is not _NO_HINT:
                outputs += parse_hint(hint, f"{step}'s fallback")
        return replace(hints, outputs=tuple(dict.fromkeys(outputs)))
    if isinstance(function, Flow):
        if None in function.hints:
            raise TypeError(f"{step} needs types: rules(..., start=Type, end=Type).")
        return StepTypes(
            {"given": parse_hint(function.hints[0], step)}, parse_hint(function.hints[1], step)
        )
    signature = get_step_signature(function, step)
    inputs = {}
    defaulted: list[FlowType] = []
    for parameter in list(signature.parameters.values())[takes_run(function) :]:
        subject = f"{step}'s parameter {parameter.name}"
        if parameter.default is _NO_HINT:
            inputs[parameter.name] = parse_hint(parameter.annotation, subject)
        else:
            with suppress(TypeError):
                defaulted += parse_hint(parameter.annotation, subject)
    return StepTypes(
        inputs, parse_hint(signature.return_annotation, f"{step}'s result"), tuple(defaulted)
    )


def get_step_signature(function: Function, subject: str) -> inspect.Signature:
    """Return the evaluated signature of `function`. Error messages call it `subject`."""
    try:
        return inspect.signature(function, eval_str=True)
    except NameError as error:
        raise TypeError(f"{subject} has a hint that cannot be resolved: {error}.") from None
    except ValueError:  # A built-in has no signature.
        return inspect.Signature()


def parse_hint(hint: Any, subject: str) -> tuple[FlowType, ...]:
    """Return the members of the union `hint`, or its one type. Errors name `subject`."""
    origin = get_origin(hint)
    arguments = get_args(hint)
    if origin in (Annotated, Outcome):
        return parse_hint(arguments[0], subject)
    if isinstance(hint, tuple) or origin in (Union, UnionType):
        types = tuple(
            dict.fromkeys(k for part in arguments or hint for k in parse_hint(part, subject))
        )
        require_distinct([(subject, kind) for kind in types])
        return types
    if hint in (_NO_HINT, Any, object, Outcome):
        raise TypeError(f"{subject} needs a type hint that names its type.")
    if _holds_untyped_dict(hint):
        raise TypeError(f"{subject} is an untyped dict. Use a pydantic model or a dataclass.")
    if hint is None:
        hint = NoneType
    runtime = hint
    while isinstance(runtime, NewType):
        runtime = runtime.__supertype__
    runtime = dict if is_typeddict(runtime) else get_origin(runtime) or runtime
    if not isinstance(runtime, type):
        raise TypeError(
            f"{subject} must be a class (an Enum, for a choice) or a union, not {hint!r}."
        )
    return (
        FlowType(repr(hint) if origin else get_class_key(hint), _format_hint(hint), runtime, hint),
    )


def _holds_untyped_dict(hint: Any) -> bool:
    base = get_origin(hint) or hint
    arguments = get_args(hint)
    is_mapping = isinstance(base, type) and issubclass(base, Mapping) and not is_typeddict(base)
    if is_mapping and (not arguments or arguments[-1] in (Any, object)):
        return True
    return any(map(_holds_untyped_dict, arguments))


def is_related(actual: type, expected: type) -> bool:
    """Return whether `actual` is `expected`, a subclass of it, or a redefinition of either."""
    return get_class_key(expected) in map(get_class_key, actual.__mro__)


def get_class_key(kind: Any) -> str:
    """Return the identity of the class `kind`, which is the same after a redefinition."""
    return f"{kind.__module__}.{kind.__qualname__}"


def _format_hint(hint: Any) -> str:
    argument_names = ", ".join(map(_format_hint, get_args(hint)))
    return str(getattr(hint, "__name__", hint)) + (f"[{argument_names}]" if argument_names else "")


def get_type_names(types: Iterable[FlowType]) -> tuple[str, ...]:
    """Return the display name of each of `types`."""
    return tuple(kind.name for kind in types)


def format_types(types: Iterable[FlowType]) -> str:
    """Return the display names of `types`, joined by "or"."""
    return " or ".join(get_type_names(types))


def _get_field_names(kind: type) -> set[str]:
    return {name for base in kind.__mro__ for name in inspect.get_annotations(base)}


def require_same_fields(old: type, new: type, subject: str) -> None:
    """Raise TypeError, naming `subject`, if `old` and `new` have different fields."""
    if old is not new and (changed := _get_field_names(old) ^ _get_field_names(new)):
        raise TypeError(
            f"{subject} has another definition of {new.__name__}, which differs in "
            f"{', '.join(sorted(changed))}. The class was defined again: run the cells that "
            "define the steps, the flow and its input again."
        )


def require_distinct(type_uses: list[tuple[str, FlowType]]) -> None:
    """Raise TypeError if two different types in `type_uses` have the same runtime class."""
    first: dict[str, FlowType] = {}
    for subject, kind in type_uses:
        if (other := first.setdefault(get_class_key(kind.runtime), kind)) != kind:
            raise TypeError(
                f"{subject} has the type {kind.name}, whose values cannot be told from those of "
                f"{other.name}. Give each a class of its own."
            )


def require_one_definition(type_uses: list[tuple[str, FlowType]]) -> None:
    """Raise TypeError if `type_uses` has conflicting definitions of one class."""
    latest = {kind: kind.runtime for _, kind in type_uses}
    for subject, kind in type_uses:
        require_same_fields(kind.runtime, latest[kind], subject)


def match_type(value: Any, candidates: tuple[FlowType, ...], subject: str) -> FlowType | None:
    """Return the most specific of `candidates` for `value`, or None. Errors name `subject`."""
    classes = tuple(kind.runtime for kind in candidates)
    return _match_class(type(value), candidates, classes, subject)  # type: ignore[arg-type]


@lru_cache(maxsize=4096)
def _match_class(
    actual: type, candidates: tuple[FlowType, ...], _classes: object, subject: str
) -> FlowType | None:
    for base in actual.__mro__:
        for kind in candidates:
            if get_class_key(base) == get_class_key(kind.runtime):
                require_same_fields(kind.runtime, base, subject)
                return kind
    # A list is a Sequence, and for type hints an int is a float.
    compatible = (
        k
        for k in candidates
        if issubclass(actual, k.runtime) or (actual, k.runtime) == (int, float)
    )
    return next(compatible, None)


def validate_result_type(value: Any, outputs: tuple[FlowType, ...], step: str) -> FlowType:
    """Return the member of `outputs` that `value` has, or raise TypeError naming `step`."""
    kind = match_type(value, outputs, step)
    actual = _find_mismatch(value, kind)
    if kind and not actual:
        return kind
    raise TypeError(f"{step} returned {actual}, and declares {format_types(outputs)}.")


def validate_input_type(value: Any, allowed: tuple[FlowType, ...], flow: str) -> FlowType:
    """Return the member of `allowed` that `value` has, or raise TypeError naming `flow`."""
    kind = match_type(value, allowed, flow)
    actual = _find_mismatch(value, kind)
    if kind and not actual:
        return kind
    raise TypeError(f"{flow} takes {format_types(allowed)}, not {actual}.")


def _find_mismatch(value: Any, kind: FlowType | None) -> str | None:
    """Return a description of the type of `value` if it, or an item in it, is not of `kind`."""
    if kind is None:
        return type(value).__name__
    if kind.hint is kind.runtime:
        return None
    return _find_unrelated_class(value, kind.hint)


def _find_unrelated_class(value: Any, hint: Any) -> str | None:
    """Return the class in `value` that is unrelated to `hint`, if any. No iterator is read."""
    while isinstance(hint, NewType):
        hint = hint.__supertype__
    origin = get_origin(hint)
    arguments = get_args(hint)
    if origin is Annotated:
        return _find_unrelated_class(value, arguments[0])
    if origin in (Union, UnionType):
        mismatches = [_find_unrelated_class(value, member) for member in arguments]
        return mismatches[0] if all(mismatches) else None
    expected = dict if is_typeddict(hint) else origin or hint
    if hint is Any or not isinstance(expected, type) or is_protocol(expected):
        return None
    actual = type(value)
    if not (issubclass(actual, expected) or is_related(actual, expected)):
        is_number = issubclass(actual, Number) and expected in (int, float)
        is_scalar = actual in _SCALARS or actual.__module__ == "numpy"
        return None if is_number or (is_scalar and expected in _SCALARS) else actual.__name__
    for item, item_hint in _pair_item_hints(value, hint):
        if mismatch := _find_unrelated_class(item, item_hint):
            return f"{actual.__name__} containing {mismatch}"
    return None


def _pair_item_hints(value: Any, hint: Any) -> Iterable[tuple[Any, Any]]:
    arguments = get_args(hint)
    if is_typeddict(hint):
        hints = hint.__annotations__
        return [(item, hints[key]) for key, item in value.items() if key in hints]
    is_standard = getattr(hint, "__module__", "").startswith(("builtins", "collections", "typing"))
    if not (arguments and is_standard and isinstance(value, Collection)):
        return ()
    if isinstance(value, Mapping) and len(arguments) == 2:
        return [pair for entry in value.items() for pair in zip(entry, arguments, strict=True)]
    if get_origin(hint) is tuple and arguments[-1] is not Ellipsis:
        return zip(value, arguments, strict=False)
    return ((item, arguments[0]) for item in value)
