"""Latency does not depend on how a study was run, or its ratio is withheld."""

import asyncio
import heapq
import random
import time
from datetime import UTC, datetime, timedelta

import pytest
from helpers import asks, make_cases, run_single_trial

from agentlab import Budget, compare
from agentlab.results.data import Trial
from agentlab.results.latency import find_latency_issues
from agentlab.trace import Span, Trace, Usage


def simulate_trials(concurrency, server_slots, *, seed=0, noise=0.1, cold_start=0.0, count=60):
    """Return one-call trials against a first-in, first-out server with `server_slots` workers."""
    generator = random.Random(seed)
    clients = [index * 1e-4 for index in range(concurrency)]
    slots = [cold_start] * server_slots
    trials = []
    for index in range(count):
        variant, mean_seconds = [("slow", 2.0), ("fast", 0.4)][(index + index // 2) % 2]
        start = heapq.heappop(clients)
        end = max(start, heapq.heappop(slots)) + mean_seconds * generator.lognormvariate(0, noise)
        heapq.heappush(slots, end)
        heapq.heappush(clients, end + 1e-3)
        at = datetime(2027, 1, 1, tzinfo=UTC) + timedelta(seconds=start)
        span = Span("model", "ask", at=at, seconds=end - start, usage=Usage(9, 1))
        trace = Trace("", [span])
        trials.append(Trial(variant, str(index), 0, trace, "ok", True, latency=span.seconds))
    return trials


@pytest.mark.parametrize(("concurrency", "server_slots"), [(8, 1), (8, 2), (8, 4), (32, 4)])
def test_a_server_queue_is_detected(concurrency, server_slots):
    issues = find_latency_issues(simulate_trials(concurrency, server_slots, count=120))
    assert "queued" in issues["fast"]


@pytest.mark.parametrize("concurrency", [1, 2, 8, 32])
def test_queue_detection_has_few_false_positives_on_a_noisy_server(concurrency):
    studies = [simulate_trials(concurrency, 64, seed=seed, noise=0.5) for seed in range(100)]
    assert sum(bool(find_latency_issues(trials)) for trials in studies) <= 6


def test_cold_start_is_attributed_to_the_affected_variant():
    issues = find_latency_issues(simulate_trials(1, 1, cold_start=30))
    assert list(issues) == ["slow"]
    assert "cold" in issues["slow"]


@pytest.mark.parametrize("location", ["variant", "grader", "world"])
async def test_blocking_code_elsewhere_causes_no_timeout_and_withholds_the_ratio(stub, location):
    def block_loop(where):
        if where == location:
            time.sleep(1.5)
        return True

    async def sleep_briefly(run, question):
        await asyncio.sleep(0.05)

    async def block_others(run, question):
        block_loop("variant")
        return "blocker"

    worlds = []

    def make_world():
        worlds.append(None)
        return len(worlds) == 2 and block_loop("world")

    results = await compare(
        [sleep_briefly, block_others],
        make_cases(),
        model=stub.model(),
        grade=lambda output: output != "blocker" or block_loop("grader"),
        world=make_world,
    )
    assert results.runs[0].latency < 1
    assert "event loop" in find_latency_issues(results.runs)["sleep_briefly"]
    assert (results.runs[1].latency >= 1.5) == (location == "variant")


async def test_a_time_limit_that_blocking_code_may_have_decided_is_excluded(stub):
    async def block_others(run, question):
        time.sleep(1.2)

    async def sleep_briefly(run, question):
        await asyncio.sleep(0.05)

    options = {"model": stub.model(), "budget": Budget(seconds=1)}
    results = await compare([sleep_briefly, block_others], make_cases(), **options)
    assert (results.runs[0].status, results.runs[0].passed) == ("loop_blocked", None)


async def test_the_order_of_variants_rotates(stub):
    started = []

    def make_variant(name):
        async def log_start(run, question):
            started.append(name)

        return log_start

    variants = {name: make_variant(name) for name in "abc"}
    await compare(variants, make_cases(3), model=stub.model(), concurrency=1)
    assert "".join(started) == "abcbcacab"


async def test_the_attributes_of_the_host_loop_are_restored(stub):
    loop = asyncio.get_running_loop()
    original = loop.call_soon

    def host_wrapper(*args, **kwargs):
        return original(*args, **kwargs)

    loop.call_soon = host_wrapper
    try:
        names = set(vars(loop))
        await run_single_trial(asks, stub.model())
        assert loop.call_soon is host_wrapper
        assert set(vars(loop)) == names
    finally:
        del loop.call_soon


def test_a_comparison_records_and_replays_under_uvloop(stub):
    uvloop = pytest.importorskip("uvloop")

    async def ask_with_timer(run, question):
        await asyncio.sleep(0.01)
        return await asyncio.wait_for(run.ask(question), 30)

    for mode in ("record", "replay"):
        trial = uvloop.run(run_single_trial(ask_with_timer, stub.model(), mode=mode))
        assert (trial.status, trial.passed) == ("ok", True)
    assert len(stub.requests) == 1
