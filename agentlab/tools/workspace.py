"""File tools that are confined to one directory."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import NonNegativeInt

from agentlab.errors import ToolError
from agentlab.tools.registry import Tools
from agentlab.tools.tool import tool
from agentlab.tools.trial_files import TrialFiles

_PAGE_CHARACTERS = 6_000  # With the continuation hint, this fits the default `max_chars`.


def workspace(folder: str | Path) -> Tools:
    """Return list_files, read_file, create_file and replace_file for the directory `folder`.

    replace_file requires approval. In a comparison, a trial does not see the files that another
    trial writes.
    """
    root = Path(folder).expanduser().resolve()
    if not root.is_dir():
        raise ValueError(f"The workspace {folder} is not a directory.")

    files = TrialFiles()

    @contextmanager
    def resolve_path(path: str) -> Iterator[Path]:
        try:
            target = Path(os.path.realpath(root / path))
            # realpath stops at a symlink loop, and leaves the rest of the path unresolved.
            if not target.is_relative_to(root) or any(
                map(os.path.islink, (target, *target.parents))
            ):
                raise ToolError(f"{path} is outside the workspace.")
            if target.exists() and not (target.is_file() or target.is_dir()):
                raise ToolError(f"{path} is not an ordinary file.")  # A FIFO would block.
            yield target
        except OSError as error:  # str(error) would reveal the absolute path to the model.
            raise ToolError(f"{path}: {error.strerror}.") from None
        except UnicodeError:
            raise ToolError(f"{path}: not UTF-8 text.") from None
        except ValueError:
            raise ToolError(f"{path!r} cannot name a file.") from None

    @tool(risk="read")
    def list_files(path: str = ".") -> list[str]:
        """List a folder of the workspace. Names of folders end in a slash."""
        with resolve_path(path) as target:
            return files.list_directory(target)

    @tool(risk="read")
    def read_file(path: str, start: NonNegativeInt = 0) -> str:
        """Read a text file, from the character `start`."""
        with (
            resolve_path(path) as target,
            io.TextIOWrapper(files.open_file(target), "utf-8-sig", newline="") as file,
        ):
            file.read(start)
            text = file.read(_PAGE_CHARACTERS)
            continuation_hint = (
                f"\n[The file goes on. Read on with start={start + _PAGE_CHARACTERS}.]"
            )
            return text + continuation_hint if file.read(1) else text

    @tool(risk="write")
    def create_file(path: str, text: str) -> str:
        """Write a new text file. It fails if the file exists."""
        with resolve_path(path) as target:
            files.create_file(target, text.encode())
        return f"Created {path}."

    @tool(risk="destructive", idempotent=True)
    def replace_file(path: str, text: str) -> str:
        """Replace all the text of a file that exists."""
        with resolve_path(path) as target:
            if not files.is_file(target):
                raise ToolError(f"There is no file {path}.")
            files.write_file(target, text.encode())
        return f"Replaced {path}."

    return Tools(list_files, read_file, create_file, replace_file)
