"""Under nbval, a cell that raises `unittest.SkipTest` skips the rest of its notebook."""

import re
from collections.abc import Generator

import pytest

_SKIPPED = pytest.StashKey[str]()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    assert item.parent
    if reason := item.parent.stash.get(_SKIPPED, None):
        pytest.skip(reason)
    try:
        return (yield)
    except Exception as error:
        trace = re.sub(r"\x1b\[[\d;]*m", "", getattr(error, "inner_traceback", None) or "")
        if not (found := re.search(r"^SkipTest: (.*)", trace, re.MULTILINE)):
            raise
        item.parent.stash[_SKIPPED] = found[1]
        pytest.skip(found[1])
