"""Saving a flow state, and loading it with migration to the current version of its class."""

import json
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from agentlab.files import write_atomic
from agentlab.flows.type_hints import format_types, parse_hint
from agentlab.models.structured_output import format_validation_errors
from agentlab.plain import to_json_line

FORMAT_VERSION = 1


def get_state_version(kind: type) -> int:
    """Return the `state_version` class variable of `kind`. The default is 1."""
    fields = getattr(kind, "model_fields", ())
    if "state_version" in fields:
        raise TypeError(f"Hint {kind.__name__}.state_version as ClassVar[int], or it is a field.")
    return int(getattr(kind, "state_version", 1))


def save_state(state: Any, path: str | Path) -> None:
    """Write `state` to `path` as JSON. Raise ValueError if it would not load unchanged."""
    kind = type(state)
    parse_hint(kind, "A saved state")
    data = TypeAdapter(kind).dump_python(state, mode="json", round_trip=True, by_alias=False)
    if _validate_state(kind, data, "The state") != state:
        raise ValueError(f"JSON cannot hold all of this {kind.__name__}, so it was not saved.")
    saved = {
        "format": FORMAT_VERSION,
        "state": kind.__name__,
        "version": get_state_version(kind),
        "data": data,
    }
    write_atomic(Path(path).expanduser(), [to_json_line(saved)])


def load_state(path: str | Path, state: Any) -> Any:
    """Return the state saved at `path`. `state` is its class, or a union of classes.

    An older state is upgraded by the class method `migrate(data, version)`, once per version.
    """
    try:
        saved = json.loads(Path(path).expanduser().read_bytes())
        is_newer_format = saved["format"] > FORMAT_VERSION
        name = saved["state"]
        version = int(saved["version"])
        data = saved["data"]
    except (ValueError, LookupError, TypeError):
        raise ValueError(f"{path} is not a saved state, or it is damaged.") from None
    if is_newer_format:
        raise ValueError(f"{path} has format {saved['format']}. Upgrade agentlab.")
    allowed = parse_hint(state, "state")
    kind = next((kind.runtime for kind in allowed if kind.runtime.__name__ == name), None)
    if kind is None:
        raise ValueError(f"{path} holds a {name}, not {format_types(allowed)}.")
    description = f"{path} holds version {version} of {name}"
    current_version = get_state_version(kind)
    if version > current_version:
        raise ValueError(f"{description}, and this code has only version {current_version}.")
    for old_version in range(version, current_version):
        data = kind.migrate(data, old_version) if hasattr(kind, "migrate") else None
        if data is None:
            raise ValueError(
                f"{description}, and {name}.migrate(data, version) does not take {old_version}."
            )
    return _validate_state(kind, data, f"{description}, which")


def _validate_state(kind: type, data: Any, subject: str) -> Any:
    # Forbid extra fields, so that a removed field is not dropped silently.
    allows_extra = getattr(kind, "model_config", {}).get("extra") == "allow"
    try:
        return TypeAdapter(kind).validate_json(
            to_json_line(data),
            by_name=True,
            by_alias=False,
            extra=None if allows_extra else "forbid",
        )
    except ValidationError as error:
        details = format_validation_errors(error.errors())
        message = f"{subject} does not fit version {get_state_version(kind)}. {details}"
        raise ValueError(message) from None
