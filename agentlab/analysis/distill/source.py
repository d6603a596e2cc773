"""A rule policy as Python source. Text from traces enters it only through `format_value`."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

from agentlab.analysis.distill.validation import ValidatedRule, get_kind
from agentlab.loops.rule_conditions import Between, Vocabulary
from agentlab.loops.rule_policy import Rule, RulePolicy
from agentlab.loops.rules import (
    Argument,
    CallRule,
    Constant,
    Field,
    LinearClassifier,
    Match,
    ReplyTemplate,
)

_LINE_WIDTH = 100
_INDENT = "    "
_TEXT_PIECE = re.compile(r"(?s).{1,72}(?: |\Z)|.{1,72}")
_CLASSES = (
    *(Between, Vocabulary, Rule, RulePolicy),
    *(Argument, CallRule, Constant, Field, LinearClassifier, Match, ReplyTemplate),
)
_DOCSTRING = '''\
"""Rules distilled from an agent's traces. Run them with `POLICY.wrap_agent(agent)`.

At each step of `react`, the first rule whose conditions hold acts. Otherwise the model does.
Support and precision were measured on held-out cases.
"""'''


def format_source(policy: RulePolicy, rules: Sequence[ValidatedRule]) -> str:
    """Return a module that defines `policy` as `POLICY`. `rules` has its rules' evidence."""
    lines = ["RULES = ["]
    for item in rules:
        evidence = f"support {item.support} cases, precision {item.precision:.0%}"
        lines.append(f"{_INDENT}# A {get_kind(item.rule).replace('_', '-')}: {evidence}.")
        lines.append(f"{_INDENT}{format_value(item.rule, 1)},")
    sections = ["\n".join([*lines, "]"]) if rules else "RULES = []"]
    arguments = _get_arguments(policy)
    texts = {name: format_value(value, 1, len(name) + 1) for name, value in arguments.items()}
    texts["rules"] = "RULES"
    comments = {
        "vocabulary": "A message that is not like these goes to the model.",
        "classifiers": "Softmax weights for the next action: one column per label.",
    }
    for name, comment in comments.items():
        if name in arguments:
            value = format_value(arguments[name], 0, len(name) + 3)
            sections.append(f"# {comment}\n{name.upper()} = {value}")
            texts[name] = name.upper()
    body = "".join(f"{_INDENT}{name}={text},\n" for name, text in texts.items())
    sections.append(f"POLICY = RulePolicy(\n{body})")
    return "\n\n".join([_DOCSTRING, _format_imports(_list_classes(policy)), *sections]) + "\n"


def load_policy(source: str) -> RulePolicy:
    """Execute `source`, which `format_source` returned, and return its `POLICY`."""
    namespace: dict[str, Any] = {}
    exec(compile(source, "<distilled>", "exec"), namespace)
    policy: RulePolicy = namespace["POLICY"]
    return policy


def format_value(value: Any, depth: int = 0, prefix_width: int = 0) -> str:
    """Return an expression for `value`, which starts at `depth` indents plus `prefix_width`."""
    flat = _format_flat(value)
    if len(_INDENT) * depth + prefix_width + len(flat) < _LINE_WIDTH:
        return flat
    if isinstance(value, str):
        return _format_block("(", map(_format_flat, _TEXT_PIECE.findall(value)), ")", depth)
    if not (parts := _split_value(value)):
        return flat
    opening, items, closing = parts
    lines = [f"{label}{format_value(item, depth + 1, len(label))}," for label, item in items]
    if isinstance(value, list | dict) and not any("\n" in line for line in lines):
        lines = _pack_lines(lines, _LINE_WIDTH - len(_INDENT) * (depth + 1))
    return _format_block(opening, lines, closing, depth)


def _format_flat(value: Any) -> str:
    if parts := _split_value(value):
        opening, items, closing = parts
        text = ", ".join(label + _format_flat(item) for label, item in items)
        comma = "," if isinstance(value, tuple) and len(value) == 1 else ""
        return opening + text + comma + closing
    if value is ...:
        return "..."
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    if isinstance(value, str):
        return _format_text(value)
    if value is None or type(value) in (bool, int, float):
        return repr(value)
    raise TypeError(f"A value of type {type(value).__name__} has no literal.")


def _format_text(text: str) -> str:
    if '"' in text or not text.isprintable() or text.endswith("\\"):
        return str.__repr__(text)
    return f'r"{text}"' if "\\" in text else f'"{text}"'


def _split_value(value: Any) -> tuple[str, list[tuple[str, Any]], str] | None:
    """Return the opening text, the labelled items and the closing text of a container."""
    if isinstance(value, _CLASSES):
        required = {
            field.name
            for field in fields(value)
            if field.default is MISSING and field.default_factory is MISSING
        }
        is_positional = not isinstance(value, Vocabulary | LinearClassifier)
        items = [
            ("" if is_positional and name in required and name != "after" else f"{name}=", item)
            for name, item in _get_arguments(value).items()
        ]
        if isinstance(value, ReplyTemplate):  # No positional argument may follow `after=`.
            items[1] = ("parts=", value.parts)
        return f"{type(value).__name__}(", items, ")"
    if isinstance(value, Mapping):
        return "{", [(f"{_format_flat(key)}: ", item) for key, item in value.items()], "}"
    if isinstance(value, list | tuple):
        opening, closing = "[]" if isinstance(value, list) else "()"
        return opening, [("", item) for item in value], closing
    return None


def _get_arguments(instance: Any) -> dict[str, Any]:
    """Return the constructor arguments of the dataclass `instance` that are not defaults."""
    arguments = {}
    for field in fields(instance):
        value = getattr(instance, field.name)
        default = field.default if field.default_factory is MISSING else field.default_factory()
        if field.init and value != default and not (value == [] and default == ()):
            arguments[field.name] = value
    return arguments


def _format_block(opening: str, lines: Iterable[str], closing: str, depth: int) -> str:
    body = "".join(f"{_INDENT * (depth + 1)}{line}\n" for line in lines)
    return f"{opening}\n{body}{_INDENT * depth}{closing}"


def _pack_lines(items: list[str], width: int) -> list[str]:
    lines: list[str] = []
    for item in items:
        if lines and len(lines[-1]) + 1 + len(item) <= width:
            lines[-1] += f" {item}"
        else:
            lines.append(item)
    return lines


def _list_classes(value: Any) -> set[type]:
    parts = _split_value(value)
    own = {type(value)} if is_dataclass(value) else set()
    return own.union(*(_list_classes(item) for _, item in (parts[1] if parts else ())))


def _format_imports(classes: set[type]) -> str:
    lines = []
    for module in sorted({item.__module__ for item in classes}):
        names = sorted(item.__name__ for item in classes if item.__module__ == module)
        line = f"from {module} import {', '.join(names)}"
        if len(line) > _LINE_WIDTH:
            line = _format_block(f"from {module} import (", (f"{name}," for name in names), ")", 0)
        lines.append(line)
    return "\n".join(lines)
