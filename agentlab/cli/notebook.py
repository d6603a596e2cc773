"""Execution of a notebook in a kernel of the current interpreter."""

import asyncio
import os
import sys
from contextlib import suppress
from pathlib import Path
from signal import SIGINT, SIGTERM
from tempfile import TemporaryDirectory, gettempdir
from typing import Any

import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, DeadKernelError

from agentlab.cli.outputs import copy_cell_outputs
from agentlab.errors import StudyError
from agentlab.files import write_atomic
from agentlab.study.cli_overrides import CliOptions

_OVERRIDES_MODULE = "__import__('agentlab.study.cli_overrides').study.cli_overrides"
# A Unix socket path holds 103 bytes on macOS and 107 on Linux. The rest is for the socket's name.
_MAX_SOCKET_DIRECTORY_BYTES = 70


class Interrupted(KeyboardInterrupt):
    """Execution was stopped by the signal numbered `signal`."""

    def __init__(self, signal: int) -> None:
        self.signal = signal


class NotebookFailed(StudyError):
    """A notebook could not be read, executed or saved."""

    pass


class NotebookSkipped(NotebookFailed):
    """A cell raised `unittest.SkipTest`, because a requirement of the notebook is missing."""


class _InterruptibleClient(NotebookClient):
    signal: int | None = None

    async def async_start_new_kernel(self, **kwargs: Any) -> None:
        """Replace nbclient's signal handlers, which shut down the kernel while a cell runs."""
        task = asyncio.current_task()

        def cancel_task(signal: int) -> None:
            if task and not self.signal:
                self.signal = signal
                task.cancel()

        with suppress(RuntimeError):  # on Windows, or outside the main thread
            for signal in (SIGINT, SIGTERM):
                asyncio.get_running_loop().add_signal_handler(signal, cancel_task, signal)
        await super().async_start_new_kernel(**kwargs)

    def output(self, outs: Any, msg: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Forward stderr (progress and warnings) to the terminal instead of the notebook."""
        if msg["msg_type"] == "stream" and msg["content"]["name"] == "stderr":
            print(msg["content"]["text"], end="", file=sys.stderr, flush=True)
            return None
        return super().output(outs, msg, *args, **kwargs)


def execute_notebook(path: Path, options: CliOptions) -> Any:
    """Execute the notebook at `path` with `options`, and return it. The file is not changed."""
    notebook = _read_notebook(path)
    with TemporaryDirectory(dir=_get_socket_parent()) as socket_directory:
        client = _create_client(notebook, Path(socket_directory))
        try:
            asyncio.run(_execute_cells(client, path, options))
        except (DeadKernelError, asyncio.CancelledError):
            if client.signal:
                raise Interrupted(client.signal) from None
            raise NotebookFailed(
                f"The kernel of {path} died. The replies so far are recorded."
            ) from None
    return notebook


def find_audit_cell(path: Path) -> int | None:
    """Return the index of the cell tagged "audit" in the notebook at `path`, if it has one."""
    tags = (cell.metadata.get("tags", ()) for cell in _read_notebook(path).cells)
    return next((index for index, cell_tags in enumerate(tags) if "audit" in cell_tags), None)


def save_outputs(path: Path, executed: Any) -> None:
    """Write the outputs of `executed` into `path`, keeping edits that were saved during the run."""
    try:
        notebook = _read_notebook(path)
    except NotebookFailed:
        raise NotebookFailed(
            f"{path} was removed or became unreadable during the run, so it was not saved."
        ) from None
    copy_cell_outputs(executed.cells, notebook.cells)
    if "language_info" in executed.metadata:
        notebook.metadata.language_info = executed.metadata.language_info
    write_atomic(path.resolve(), [nbformat.writes(notebook).encode(), b"\n"])


def _get_socket_parent() -> str:
    """Return the temporary directory, or /tmp if a socket path in it would be too long."""
    directory = gettempdir()
    if os.name == "posix" and len(os.fsencode(directory)) > _MAX_SOCKET_DIRECTORY_BYTES:
        return "/tmp"
    return directory


def _read_notebook(path: Path) -> Any:
    if not path.is_file():
        raise NotebookFailed(f"There is no notebook {path}. `agentlab init` copies the examples.")
    try:
        return nbformat.read(path, as_version=4)
    except (ValueError, AttributeError, nbformat.ValidationError):
        raise NotebookFailed(f"{path} is not a Jupyter notebook.") from None


def _create_client(notebook: Any, socket_directory: Path) -> _InterruptibleClient:
    # With no kernel directories to search, "python3" can only mean this interpreter.
    specs = KernelSpecManager(kernel_dirs=[])
    manager = AsyncKernelManager(kernel_name="python3", kernel_spec_manager=specs)
    if os.name == "posix":  # socket files that only this user can open, instead of TCP ports
        manager.transport = "ipc"
        manager.ip = str(socket_directory / "kernel")
    client = _InterruptibleClient(notebook, manager, store_widget_state=False, record_timing=False)
    client.shutdown_kernel = "immediate"
    return client


async def _execute_cells(client: _InterruptibleClient, path: Path, options: CliOptions) -> None:
    environment = os.environ | {"AGENTLAB_PROGRESS": "text"}
    if options.mode == "replay":
        environment["AGENTLAB_MODE"] = "replay"
    cells = client.nb.cells
    main_cell = next((cell for cell in cells if "main" in cell.metadata.get("tags", ())), None)

    async def call_overrides(call: str) -> None:
        assert client.kc is not None
        reply = await client.async_wait_for_reply(
            client.kc.execute(f"{_OVERRIDES_MODULE}.{call}", silent=True)
        )
        if reply and reply["content"]["status"] != "ok":
            raise NotebookFailed(f"{path}: {reply['content'].get('evalue')}")

    async with client.async_setup_kernel(cwd=str(path.parent), env=environment, cleanup_kc=True):
        await call_overrides(
            f"begin({options.model_dump_json()!r}, main_is_next={main_cell is None})"
        )
        for index, cell in enumerate(cells):
            if cell is main_cell:
                await call_overrides("expect_main()")
            try:
                execution_count = client.code_cells_executed + 1
                await client.async_execute_cell(cell, index, execution_count=execution_count)
            except CellExecutionError as error:
                if error.ename == "SkipTest":
                    raise NotebookSkipped(f"{path} was skipped: {error.evalue}") from None
                raise NotebookFailed(
                    f"{path}, cell [{execution_count}]: {error.ename}: {error.evalue}"
                ) from None
        await call_overrides("end()")
