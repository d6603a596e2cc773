"""Live progress of a comparison: a widget with a Stop button, or a line in a terminal."""

import asyncio
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

from agentlab.run.budget import Spending
from agentlab.views.formatting import format_money, format_plural

ProgressCallback = Callable[[int, Spending], None]
_Update = Callable[[int, str], None]
DISPLAY_DELAY_SECONDS = 30.0  # applies while a comparison has made no live call


@contextmanager
def display_progress(
    total: int, stop: Callable[[], None], enabled: bool, is_embedded: bool = False
) -> Iterator[ProgressCallback]:
    """Yield a callback that shows progress through `total` trials, if `enabled`.

    The Stop button calls `stop`. `is_embedded` means that the study's model is free. Nothing
    appears during a replay, so that notebook outputs are reproducible.
    """
    kernel = _get_kernel()
    forwarded = os.environ.get("AGENTLAB_PROGRESS") == "text"
    in_browser = not forwarded and has_front_end()
    is_interactive = in_browser or (not kernel and sys.stderr is not None and sys.stderr.isatty())
    may_be_slow = is_interactive and os.environ.get("AGENTLAB_MODE") != "replay"
    if enabled and (may_be_slow or forwarded):  # keeps the import out of trial latency
        import_module("ipywidgets" if in_browser else "tqdm")
    start_time = time.monotonic()
    update: _Update | None = None

    def report_progress(completed_count: int, spend: Spending) -> None:
        nonlocal update
        is_due = spend.started or (
            may_be_slow and time.monotonic() - start_time > DISPLAY_DELAY_SECONDS
        )
        if (
            update is None
            and is_due
            and completed_count < total
            and enabled
            and (is_interactive or forwarded)
        ):
            display = (
                _open_widget(total, stop)
                if in_browser
                else _open_text_bar(total, completed_count, forwarded)
            )
            update = stack.enter_context(display)
        if update:
            update(completed_count, describe_spend(spend, is_embedded))

    with ExitStack() as stack:
        yield report_progress


def _get_kernel() -> Any:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return getattr(shell, "kernel", None)


def has_front_end() -> bool:
    """Return whether the current kernel allows stdin, which nbclient and nbval disable."""
    kernel = _get_kernel()
    return bool(kernel and kernel.get_parent().get("content", {}).get("allow_stdin"))


def describe_spend(spend: Spending, is_embedded: bool = False) -> str:
    """Return the tokens and cost in `spend`. `is_embedded` means that the study's model is free."""
    tokens = format_plural(spend.tokens, "token")
    if spend.cost is not None:
        return f"{tokens}, {format_money(spend.cost)}"
    if not spend.capped_tokens:  # every call has a price, though not a confirmed bill
        return f"{tokens}, about {format_money(spend.capped_cost)}"
    if spend.capped_cost:
        return f"{tokens}, about {format_money(spend.capped_cost)} for the calls that have a price"
    return f"{tokens}, on the embedded model" if is_embedded else f"{tokens}, cost unknown"


@contextmanager
def _open_text_bar(total: int, initial_count: int, forwarded: bool) -> Iterator[_Update]:
    from tqdm import tqdm

    refresh_options = {"mininterval": 2.0 if forwarded else 0.2, "miniters": 0, "smoothing": 0}
    with tqdm(
        total=total, initial=initial_count, unit="trial", leave=False, **refresh_options
    ) as bar:

        def update_bar(completed_count: int, spent: str) -> None:
            bar.set_postfix_str(spent, refresh=False)
            bar.update(completed_count - bar.n)

        yield update_bar


@contextmanager
def _open_widget(total: int, stop: Callable[[], None]) -> Iterator[_Update]:
    import ipywidgets
    from IPython.display import display

    bar = ipywidgets.IntProgress(max=total)
    button = ipywidgets.Button(description="Stop", icon="stop", tooltip="Keep what has finished")
    status = ipywidgets.HTML()
    box = ipywidgets.HBox([bar, button, status], layout={"grid_gap": "8px"})
    loop = asyncio.get_running_loop()
    # A front end may deliver clicks on another thread.
    button.on_click(lambda _: loop.call_soon_threadsafe(stop))

    def update_bar(completed_count: int, spent: str) -> None:
        bar.value = completed_count
        status.value = (
            f"{completed_count:,} of {format_plural(total, 'trial')}. Spent so far: {spent}"
        )

    handle = display(box, display_id=True)  # type: ignore[no-untyped-call]
    try:
        yield update_bar
    finally:
        # An empty output, where a closed widget would be saved as "model not found".
        handle.update({}, raw=True)
        for widget in (box, bar, button, status):
            widget.close()
