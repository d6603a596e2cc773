"""Traced copies of a flow's values, in which an unchanged large part exists only once."""

import hashlib
import marshal
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from agentlab.plain import to_data
from agentlab.run import Run

_MIN_SHARED_BYTES = 512
_MARSHAL_VERSION = 2  # Later versions encode object identity, so equal data can differ.
# The key is the clock, which all views of one run share and which is released with the run.
_parts_by_run: WeakKeyDictionary[object, dict[bytes, Any]] = WeakKeyDictionary()


def take_snapshot(run: Run, value: Any) -> Any:
    """Return `to_data(value)`, sharing its large parts with the earlier snapshots of `run`."""
    data = to_data(value)
    with suppress(ValueError, RecursionError):  # The data is too deep for marshal.
        return _share_parts(run, data)
    return data


def _share_parts(run: Run, data: Any) -> Any:
    if not isinstance(data, dict | list | str):
        return data
    encoded = marshal.dumps(data, _MARSHAL_VERSION)
    if len(encoded) < _MIN_SHARED_BYTES:
        return data
    parts = _parts_by_run.setdefault(run.state.clock, {})
    key = hashlib.sha256(encoded).digest()
    if key not in parts:
        if isinstance(data, dict):
            data = {name: _share_parts(run, item) for name, item in data.items()}
        elif isinstance(data, list):
            data = [_share_parts(run, item) for item in data]
        parts[key] = data
    return parts[key]
