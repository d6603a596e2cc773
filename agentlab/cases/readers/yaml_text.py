"""Parse YAML without lossy conversions, such as 007 to 7, no to False and 1.10 to 1.1.

Values are built from the parser's events, so that the size limits apply during parsing.
"""

import re
from dataclasses import dataclass
from typing import Any

import yaml

from agentlab.cases.readers import limits
from agentlab.cases.readers.limits import LocatedError

_NUMBER = re.compile(r"-?[0-9]{1,300}(\.[0-9]+)?")
_KEYWORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_TAGS = {None, "!", *(f"tag:yaml.org,2002:{name}" for name in ("str", "seq", "map"))}


@dataclass(slots=True)
class _Node:
    """A value, and its size with every alias expanded."""

    value: Any
    text: str | None = None
    value_count: int = 1
    character_count: int = 0
    depth: int = 0


def read_yaml(text: str) -> Any:
    parser = getattr(yaml, "CBaseLoader", yaml.BaseLoader)(text)
    anchors: dict[str, _Node] = {}
    documents = []
    try:
        parser.get_event()
        while not isinstance(parser.get_event(), yaml.StreamEndEvent):
            documents.append(_parse_node(parser, parser.get_event(), anchors, 0))
            parser.get_event()
    except yaml.MarkedYAMLError as error:
        line_number = error.problem_mark.line + 1 if error.problem_mark else 1
        raise LocatedError(f"line {line_number}", f"not valid YAML ({error.problem}).") from None
    except yaml.reader.ReaderError as error:
        line_number = text.encode().count(b"\n", 0, error.position) + 1
        raise LocatedError(f"line {line_number}", f"not valid YAML ({error.reason}).") from None
    _merge_sizes(documents, "all documents")
    values = [node.value for node in documents if node.value is not None]
    return values[0] if len(values) == 1 else values


def _parse_node(parser: Any, event: Any, anchors: dict[str, _Node], depth: int) -> _Node:
    location = f"line {event.start_mark.line + 1}"
    if isinstance(event, yaml.AliasEvent):
        if event.anchor not in anchors:
            raise LocatedError(
                location, f"*{event.anchor} names no finished value. If it is text, quote it."
            )
        return anchors[event.anchor]
    if event.tag not in _TAGS:
        raise LocatedError(location, f"the tag {event.tag} is not read. If it is text, quote it.")
    if isinstance(event, yaml.ScalarEvent):
        value = event.value if event.style or event.tag else _parse_scalar(event.value)
        node = _Node(value, event.value, character_count=len(event.value))
    elif depth >= limits.MAX_DEPTH:
        raise LocatedError(location, limits.DEPTH_ERROR)
    else:
        children = []
        while not isinstance(child_event := parser.get_event(), yaml.CollectionEndEvent):
            children.append(_parse_node(parser, child_event, anchors, depth + 1))
        node = _merge_sizes(children, location)
        is_list = isinstance(event, yaml.SequenceStartEvent)
        node.value = (
            [child.value for child in children] if is_list else _build_mapping(children, location)
        )
    if event.anchor:
        anchors[event.anchor] = node
    return node


def _parse_scalar(text: str) -> Any:
    if match := _NUMBER.fullmatch(text):
        number = float(text) if match[1] else int(text)
        return number if str(number) == text else text
    return _KEYWORDS.get(text, text)


def _merge_sizes(children: list[_Node], location: str) -> _Node:
    node = _Node(None, depth=1)
    for child in children:
        node.value_count += child.value_count
        node.character_count += child.character_count
        node.depth = max(node.depth, child.depth + 1)
    if node.value_count > limits.MAX_VALUES or node.character_count > limits.MAX_BYTES:
        raise LocatedError(
            location,
            f"with its aliases written out, it is over the limit of {limits.MAX_VALUES:,} values "
            f"or {limits.MAX_BYTES // 10**6} MB.",
        )
    if node.depth > limits.MAX_DEPTH:
        raise LocatedError(location, limits.DEPTH_ERROR)
    return node


def _build_mapping(children: list[_Node], location: str) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, item in zip(children[::2], children[1::2], strict=True):
        if key.text is None:
            raise LocatedError(
                location, "a key must be text. Quote any text that starts with a brace."
            )
        if key.text in entries:
            raise LocatedError(location, f"the key {key.text!r} is given twice. Is a '-' missing?")
        entries[key.text] = item.value
    bases = entries.pop("<<", [])
    for base in bases if isinstance(bases, list) else [bases]:
        if not isinstance(base, dict):
            raise LocatedError(location, "<< merges only mappings.")
        entries = base | entries
    return entries
