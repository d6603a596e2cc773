"""File access in which each trial sees the original files and its own writes only."""

import errno
import io
import os
import threading
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import BinaryIO

from agentlab import trial_context
from agentlab.files import write_atomic


class Entry(Enum):
    """The state of a path whose content is not in memory. ON_DISK defers to the file system."""

    ON_DISK = auto()
    DIRECTORY = auto()
    MISSING = auto()


@dataclass(frozen=True)
class _Write:
    content: bytes | Entry
    is_on_disk: bool = False


@dataclass(frozen=True)
class _Original:
    """The content of a path before a trial wrote to disk. It holds while `version` is current."""

    content: bytes | Entry
    version: tuple[int, ...] | None


_SCOPE_KEY = "workspace files"
_originals: dict[Path, _Original] = {}
_lock = threading.RLock()


class TrialFiles:
    """Outside a trial, every operation goes to disk.

    An instance that is created outside a trial is shared, so a trial's writes stay in memory.
    One that a trial creates also writes to disk, where its grader or other tools may read.
    """

    def __init__(self) -> None:
        self._writes_to_disk = trial_context.get_isolated_context() is not None

    def is_file(self, path: Path) -> bool:
        """Return whether `path` is a regular file for the current trial."""
        entry = _get_entry(path)
        return path.is_file() if entry is Entry.ON_DISK else isinstance(entry, bytes)

    def exists(self, path: Path) -> bool:
        """Return whether `path` exists for the current trial."""
        entry = _get_entry(path)
        return os.path.lexists(path) if entry is Entry.ON_DISK else entry is not Entry.MISSING

    def list_directory(self, path: Path) -> list[str]:
        """Return the sorted names in `path`, with a slash after each directory."""
        with _lock:
            entry = _get_entry(path)
            if isinstance(entry, bytes):
                raise _create_error(errno.ENOTDIR)
            if entry is Entry.MISSING:
                raise _create_error(errno.ENOENT)
            children = {child for child in _get_writes() if child.parent == path}
            if entry is Entry.ON_DISK or path.is_dir():
                children.update(path.iterdir())
            names = []
            for child in filter(self.exists, children):
                entry = _get_entry(child)
                is_directory = entry is Entry.DIRECTORY
                if entry is Entry.ON_DISK:
                    is_directory = child.is_dir() and not child.is_symlink()
                names.append(f"{child.name}/" if is_directory else child.name)
            return sorted(names)

    def open_file(self, path: Path) -> BinaryIO:
        """Open `path` for binary reading."""
        with _lock:
            entry = _get_entry(path)
            if isinstance(entry, bytes):
                return io.BytesIO(entry)
            if entry is Entry.ON_DISK:
                return path.open("rb")
        raise _create_error(errno.ENOENT if entry is Entry.MISSING else errno.EISDIR)

    def create_file(self, path: Path, data: bytes) -> None:
        """Write `data` to the new file `path`, or raise FileExistsError."""
        if trial_context.get_isolated_context() is None:
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                file.write(data)
            return
        with _lock:
            if self.exists(path):
                raise _create_error(errno.EEXIST)
            if any(map(self.is_file, path.parents)):
                raise _create_error(errno.ENOTDIR)
            self.write_file(path, data)

    def write_file(self, path: Path, data: bytes) -> None:
        """Create or replace the file `path` with `data`."""
        trial = trial_context.get_isolated_context()
        if trial is None:
            write_atomic(path, [data])
            return
        with _lock:
            directories = [parent for parent in path.parents if not self.exists(parent)]
            is_on_disk = False
            if self._writes_to_disk:
                # Another trial may have created a directory for this file's name, or the reverse.
                with suppress(FileExistsError, NotADirectoryError, IsADirectoryError):
                    _write_to_disk(path, data)
                    is_on_disk = True
            writes = trial.own.setdefault(_SCOPE_KEY, {})
            writes.update(dict.fromkeys(directories, _Write(Entry.DIRECTORY)))
            writes[path] = _Write(data, is_on_disk)
            trial.changed_others = True


def _write_to_disk(path: Path, data: bytes) -> None:
    content: bytes | Entry = Entry.MISSING
    if original := _get_original(path):
        content = original.content
    elif path.exists():
        content = path.read_bytes()
    directories = [parent for parent in path.parents if not parent.exists()]
    write_atomic(path, [data])
    _originals[path] = _Original(content, _get_version(path))
    for directory in directories:
        _originals[directory] = _Original(Entry.MISSING, _get_version(directory))


def _get_entry(path: Path) -> bytes | Entry:
    """Return what the current trial sees at `path`."""
    if trial_context.get_isolated_context() is None:
        return Entry.ON_DISK
    with _lock:
        original = _get_original(path)
        if write := _get_writes().get(path):
            was_modified_externally = write.is_on_disk and original is None
            return Entry.ON_DISK if was_modified_externally else write.content
        if original is None:
            return Entry.ON_DISK
        if path.is_dir():
            entries = [_get_entry(child) for child in path.iterdir()]
            if not entries or any(entry is not Entry.MISSING for entry in entries):
                return Entry.ON_DISK
        return original.content


def _get_writes() -> dict[Path, _Write]:
    writes: dict[Path, _Write] = {}
    if trial := trial_context.get_isolated_context():
        for layer in [*trial.inherited, trial]:
            writes |= layer.own.get(_SCOPE_KEY, {})
    return writes


def _get_original(path: Path) -> _Original | None:
    if path in _originals and _originals[path].version != _get_version(path):
        del _originals[path]
    return _originals.get(path)


def _get_version(path: Path) -> tuple[int, ...] | None:
    with suppress(OSError):
        status = path.stat()
        if path.is_dir():
            return (status.st_ino,)
        return (status.st_ino, status.st_mtime_ns, status.st_size)
    return None


def _create_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))
