"""Statements and Python sketches for rules. Text from a log enters code only as a literal."""

import math
from collections.abc import Iterable
from typing import Any

from agentlab.analysis.patterns.text_patterns import WHOLE_TEXT_PATTERN
from agentlab.loops.rules import (
    Argument,
    CallRule,
    Constant,
    Field,
    Match,
    Path,
    ReplyTemplate,
    Rule,
    Source,
    get_list_key,
)

_INDENT = "    "
_CONVERSION_FORMATS = {
    "str": "{}",
    "int": "int({})",
    "float": "float({})",
    "upper": "{}.upper()",
    "lower": "{}.lower()",
}


def format_literal(value: Any) -> str:
    """Return the JSON `value` as a Python expression, with unprintable characters escaped."""
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    is_pattern = isinstance(value, str) and "\\" in value and not value.endswith("\\")
    if is_pattern and value.isprintable() and "'" not in value:
        return f"r'{value}'"
    return repr(value)


def format_path(path: Path) -> str:
    """Return `path` in the form `items[*].id`."""
    pieces = []
    for key in path:
        if isinstance(key, str):
            pieces.append(f".{key}")
        else:
            pieces.append("[*]" if key is ... else f"[{key}]")
    return "".join(pieces).removeprefix(".")


def get_trigger_tool(trigger: str) -> str | None:
    """Return the tool that `trigger` names, if any."""
    return trigger.partition(":")[2] or None


def describe_trigger(trigger: str) -> str:
    """Return the start of a sentence that says when `trigger` occurs."""
    kind, _, tool = trigger.partition(":")
    descriptions = {
        "user": "After a user message",
        "reply": "After a reply",
        "result": f"After {tool}",
        "empty": f"After an empty result of {tool}",
        "error": f"After an error of {tool}",
    }
    return descriptions[kind]


def describe_call_rule(rule: CallRule) -> str:
    """Return a sentence that says when `rule` calls its tool, and with which arguments."""
    start = describe_trigger(rule.after)
    if rule.when == "continues":
        start = f"Once {rule.tool} has been called for one item of a list"
    sources = [f"{name} = {_describe_source(source)}" for name, source in rule.arguments]
    arguments = f" with {' and '.join(sources)}" if sources else ""
    condition = ", unless it has been called before" if rule.when == "first" else ""
    return f"{start}, code can call {rule.tool}{arguments}{condition}."


def _describe_source(source: Source) -> str:
    if isinstance(source, Constant):
        return "a constant"
    if isinstance(source, Argument):
        return f"the {source.name} that {source.tool} was given"
    if isinstance(source, Field):
        value = f"{format_path(source.path)} in the result" if source.path else "the result"
        return f"{'each ' if get_list_key(source) else ''}{value} of {source.tool}"
    text = f"the result of {source.tool}" if source.tool else "the user's message"
    return text if source.pattern == WHOLE_TEXT_PATTERN else f"a pattern in {text}"


def sketch_rules(rules: Iterable[Rule], condition: str | None = None) -> str:
    """Return code that applies each of `rules`, if the Python expression `condition` holds."""
    return "\n".join(_sketch_rule(rule, condition) for rule in rules)


def sketch_declaration(tool: str) -> str:
    """Return the call that declares `tool` read-only."""
    return f"audit_traces(logs, read_only_tools=[*read_only_tools, {format_literal(tool)}])"


def _sketch_rule(rule: Rule, condition: str | None) -> str:
    conditions = [_sketch_trigger(rule.after), *([condition] if condition else [])]
    if isinstance(rule, ReplyTemplate):
        parts = [
            format_literal(part) if isinstance(part, str) else f"str({_sketch_scalar(part)})"
            for part in rule.parts
        ]
        return _nest_blocks([f"if {' and '.join(conditions)}:"], f"reply({' + '.join(parts)})")
    tool = format_literal(rule.tool)
    if rule.when == "first":
        conditions.append(f"{tool} not in results")
    loops: dict[Any, tuple[str, str]] = {}
    items = [
        f"{format_literal(name)}: {_sketch_value(source, name, loops)}"
        for name, source in rule.arguments
    ]
    headers = [f"if {' and '.join(conditions)}:"]
    if rule.when == "continues":
        headers[0] += "  # and that call was for one item of this list"
    headers += [f"for {variable} in {values}:" for variable, values in loops.values()]
    return _nest_blocks(headers, f"call_once({tool}, {{{', '.join(items)}}})")


def _nest_blocks(headers: list[str], body: str) -> str:
    return "\n".join(_INDENT * depth + line for depth, line in enumerate([*headers, body]))


def _sketch_trigger(trigger: str) -> str:
    kind, _, tool = trigger.partition(":")
    if not tool:
        return f"event == {format_literal(kind)}"
    if kind == "error":
        return f"event == 'error' and tool == {format_literal(tool)}"
    emptiness = " and not results[tool]" if kind == "empty" else ""
    return f"event == 'result' and tool == {format_literal(tool)}{emptiness}"


def _sketch_matches(source: Match) -> str:
    text = f"results[{format_literal(source.tool)}]" if source.tool else "message"
    return f"re.findall({format_literal(source.pattern)}, {text})"


def _sketch_scalar(source: Source) -> str:
    if isinstance(source, Match):
        return _CONVERSION_FORMATS[source.convert].format(f"{_sketch_matches(source)}[0]")
    return _sketch_value(source, "", {})


def _sketch_value(source: Source, name: str, loops: dict[Any, tuple[str, str]]) -> str:
    """Return an expression for `source`, and add the variable and iterable of each of its loops."""

    def get_variable(key: Any, values: str) -> str:
        return loops.setdefault(key, (f"item_{len(loops) + 1}" if loops else "item", values))[0]

    if isinstance(source, Constant):
        return format_literal(source.value)
    if isinstance(source, Argument):
        return f"arguments[{format_literal(source.tool)}][{format_literal(source.name)}]"
    if isinstance(source, Match):
        if source.pattern == WHOLE_TEXT_PATTERN and not source.tool:
            return "message"
        variable = get_variable(name, _sketch_matches(source))
        return _CONVERSION_FORMATS[source.convert].format(variable)
    expression = f"results[{format_literal(source.tool)}]"
    for index, key in enumerate(source.path):
        if key is ...:
            expression = get_variable((source.tool, source.path[:index]), expression)
        else:
            expression += f"[{format_literal(key)}]"
    return expression
