"""Turning a Jupyter kernel's interrupt into partial results."""

import asyncio
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_cell_was_interrupted = threading.Event()


@contextmanager
def handle_kernel_interrupt(on_interrupt: Callable[[], None]) -> Iterator[None]:
    """Call `on_interrupt` instead of raising CancelledError, if a kernel interrupt caused it.

    The cell can then assign its partial results. It still ends as interrupted, so that neither
    a later comparison in it nor a queued cell continues to spend. Any other cancellation
    propagates.
    """
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    previous_handler = signal.getsignal(signal.SIGINT)
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not (getattr(shell, "kernel", None) and is_main_thread and callable(previous_handler)):
        yield
        return
    if _cell_was_interrupted.is_set():
        raise asyncio.CancelledError
    signal_received = threading.Event()

    def forward_signal(number: int, frame: FrameType | None) -> None:
        signal_received.set()
        previous_handler(number, frame)

    signal.signal(signal.SIGINT, forward_signal)
    try:
        yield
    except asyncio.CancelledError:
        task = asyncio.current_task()
        if not (task and signal_received.is_set()):
            raise
        task.uncancel()
        _fail_current_cell(shell)
        on_interrupt()
    finally:
        if signal.getsignal(signal.SIGINT) is forward_signal:
            signal.signal(signal.SIGINT, previous_handler)


def _fail_current_cell(shell: Any) -> None:
    def mark_interrupted(result: Any) -> None:
        shell.events.unregister("post_run_cell", mark_interrupted)
        _cell_was_interrupted.clear()
        if result and result.success:
            result.error_in_exec = KeyboardInterrupt()

    _cell_was_interrupted.set()
    shell.events.register("post_run_cell", mark_interrupted)
