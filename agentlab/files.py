"""Atomic file writes."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from uuid import uuid4


def write_atomic(path: Path, chunks: Iterable[bytes], mode: int = 0o666) -> None:
    """Replace `path` with `chunks` atomically. `mode` is the permissions of a new file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid4().hex}.tmp")
    try:
        temporary_path.touch(mode)
        with temporary_path.open("wb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, temporary_path)
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
