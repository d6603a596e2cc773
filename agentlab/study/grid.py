"""Variants for every combination of parameter values."""

import inspect
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from itertools import product
from typing import Any

from agentlab import threads
from agentlab.models.model import Model
from agentlab.run import Run
from agentlab.run.execution import Variant
from agentlab.study.variants import check_variant
from agentlab.tools.wrappers import get_function_name

_MAX_LABEL_CHARS = 24  # of a value in a variant name


def grid(
    variant: Variant | Any, /, **axes: Iterable[Any] | Mapping[str, Any]
) -> dict[str, Variant]:
    """Return a version of `variant` for each combination of `axes`. A dict names an axis's values.

    `model` takes `Model`s, and `settings` dicts of request fields. Any other axis is a keyword
    parameter of `variant`.
    """
    keywords = {axis: None for axis in axes if axis not in ("model", "settings")}
    try:
        inspect.signature(variant).bind(None, None, **keywords)
    except TypeError as error:
        hint = "Request fields go in settings=[{...}, ...]."
        raise TypeError(
            f"{get_function_name(variant)} does not fit these axes: {error}. {hint}"
        ) from None
    variants = {}
    for combination in product(*(_get_axis_choices(axis, values) for axis, values in axes.items())):
        values = {axis: value for axis, (_, value) in zip(axes, combination, strict=True)}
        model = values.pop("model", None)
        settings = values.pop("settings", {})
        name = ", ".join(label for label, _ in combination) or get_function_name(variant)
        check_variant(name, partial(variant, **values))
        variants[name] = _bind_model(partial(variant, **values), model, settings)
        vars(variants[name])["grid_axes"] = {
            axis: _get_column_value(axes[axis], *choice)
            for axis, choice in zip(axes, combination, strict=True)
        }
    return variants


def get_axes(variant: Variant) -> dict[str, Any]:
    """Return the value of each axis for `variant`, which is empty unless it came from `grid`."""
    axes = getattr(variant, "grid_axes", None)
    return axes if isinstance(axes, dict) else {}


def _get_column_value(axis_values: Any, label: str, value: Any) -> Any:
    """Return `value` if it is an unnamed number, or else its text in the variant name, `label`."""
    if isinstance(axis_values, Mapping) or isinstance(value, Model | dict):
        return label
    if getattr(value, "ndim", None) == 0:  # a NumPy scalar
        value = value.item()
    if value is None or type(value) in (bool, int, float):
        return value
    return label.partition("=")[2] if "=" in label else label


def _bind_model(variant: Variant, model: Model | None, settings: dict[str, Any]) -> Variant:
    async def call_with_model(run: Run, variant_input: Any) -> Any:
        return await threads.call_function(variant, run.using(model, **settings), variant_input)

    vars(call_with_model)["fingerprint_parts"] = (variant,)
    return call_with_model


def _get_axis_choices(axis: str, values: Any) -> list[tuple[str, Any]]:
    if isinstance(values, str) or not isinstance(values, Collection) or not len(values):
        raise TypeError(f"The axis {axis} needs a list of values, or a dict that names them.")
    if isinstance(values, Mapping):
        named = [(str(name), value) for name, value in values.items()]
    else:
        named = [
            (_format_axis_value(axis, index, value), value) for index, value in enumerate(values, 1)
        ]
    expected_type = {"model": Model, "settings": dict}.get(axis, object)
    if not all(isinstance(value, expected_type) for _, value in named):
        raise TypeError(f"Each value of the axis {axis} must be a {expected_type.__name__}.")
    if len(dict(named)) < len(named):
        raise ValueError(f"Two values of {axis} have the same name. Name them with a dict.")
    return named


def _format_axis_value(axis: str, index: int, value: Any) -> str:
    if isinstance(value, Model):
        return value.name
    if axis == "settings" and isinstance(value, dict):
        return " ".join(f"{name}={field}" for name, field in value.items()) or "default"
    text = get_function_name(value) if callable(value) else str(value)
    is_short = len(text) <= _MAX_LABEL_CHARS and text.isprintable() and "<" not in text
    return f"{axis}={text}" if is_short else f"{axis} {index}"
