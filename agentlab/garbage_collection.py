"""Temporary changes to the garbage collector, for code that creates very many objects."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def pause_garbage_collector() -> Iterator[None]:
    """Disable cycle collection in the block, where repeated full collections double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def freeze_survivors() -> Iterator[Callable[[bool], None]]:
    """Yield a function that exempts all live objects from collection until the block ends.

    A full collection over the traces of a long comparison takes seconds, which would be added to
    some trial's latency. If the host has frozen objects, the function does nothing, because
    `gc.unfreeze` would release those too. Its argument is whether to collect garbage first.
    """
    has_frozen = False

    def freeze_objects(collect: bool) -> None:
        nonlocal has_frozen
        if has_frozen or not gc.get_freeze_count():
            if collect:
                gc.collect()
            gc.freeze()
            has_frozen = True

    try:
        yield freeze_objects
    finally:
        if has_frozen:
            gc.unfreeze()
