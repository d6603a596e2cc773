"""The workload of every contestant, and the functions that time it."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

Figures = dict[str, float]

MODEL = "stub"
KEY = "unused"
STEPS = 3
CONCURRENCY = 64
DELAY_MS = 50
LOOP_STEPS = 50
LOOPS = 5
DISTINCT = 250  # inputs of a large study, whose other cases get copies of their replies
SYSTEM = (
    "You keep the ledger of a small workshop. Each message gives one entry from the ledger and "
    "says what to do with it. Work only from that message, never guess at a figure that it does "
    "not give, and keep the reply short, since a program reads it and passes it to the next step."
)
PAGE = "Two crates of brass hinges came in on Monday, and one went back with a split lid. " * 2


@dataclass
class Job:
    url: str
    size: int  # cases, or trials

    @property
    def cases(self) -> dict[str, str]:
        """The expected output of each input. No two steps send the same prompt."""
        return {str(10 * n): str(10 * n + STEPS) for n in range(self.size)}


def build_question(number: str) -> str:
    return f"Add one to {number}"


def build_page_request(ledger: int, steps: int = LOOP_STEPS) -> tuple[str, str]:
    """Return a task that takes `steps` model calls, all but one a tool call, and its answer."""
    return f"Open ledger {ledger} and read up to page {steps - 1}", f"Read {steps - 1} pages"


async def read_page(page: int) -> str:
    """Read one page of the ledger."""
    return f"Page {page}: {PAGE}"


def read_page_plainly(page: int) -> str:
    """Read one page of the ledger."""
    return f"Page {page}: {PAGE}"


def check_answers(actual: object, expected: object) -> None:
    if actual != expected:
        raise SystemExit(f"Wrong result: expected {expected!r:.200}, got {actual!r:.200}")


class Clock:
    def __init__(self) -> None:
        self._started = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started


async def measure_cpu_per_step(solve_all: Callable[[list[str]], Awaitable[list[str]]]) -> Figures:
    """Measure the CPU time of all threads, after a warm-up loop for imports and connections."""
    warm_up, *tasks = (build_page_request(ledger)[0] for ledger in range(1 + LOOPS))
    answers = await solve_all([warm_up])
    started = time.process_time()
    answers += await solve_all(tasks)
    seconds = time.process_time() - started
    check_answers(answers, [build_page_request(0)[1]] * (1 + LOOPS))
    return {"step": seconds / (LOOPS * LOOP_STEPS) * 1000}


async def measure_loop_cpu(solve: Callable[[str], Awaitable[str]]) -> Figures:
    async def solve_all(tasks: list[str]) -> list[str]:
        return [await solve(task) for task in tasks]

    return await measure_cpu_per_step(solve_all)
