"""The ten faults, over HTTP, with default settings."""

import asyncio
import sys
import threading

import pandas as pd
import pytest
from helpers import add, make_action, make_agent, make_cases
from stub import USAGE, Answer, make_error, make_reply, make_tool_reply

from agentlab import compare, plan_execute, tool
from agentlab.statuses import INFRASTRUCTURE

NO_CHOICES = Answer({"choices": [], "usage": USAGE})


@pytest.fixture
def tools(monkeypatch):
    monkeypatch.setattr(sys.modules["agentlab.tools.tool"], "DEFAULT_TIMEOUT_SECONDS", 0.3)
    released = threading.Event()

    def hang():
        released.wait()

    def crash():
        raise OSError("the disk is gone")

    yield add, hang, crash
    released.set()


def build_faults(build_call):
    return {
        "429": (make_error(429, retry_after=0), "endpoint_error"),
        "500": (make_error(500, retry_after=0), "endpoint_error"),
        "empty choices": (NO_CHOICES, "empty_reply"),
        "not JSON": (build_call("add", "two and three"), "bad_arguments"),
        "unknown tool": (build_call("plus", {}), "unknown_tool"),
        "cut off": (make_reply("The sum i", finish="length"), "cut_off"),
        "same call": (build_call("add", {"a": 1, "b": 1}), "loop"),
        "hang": (build_call("hang", {}), "tool_timeout"),
        "crash": (build_call("crash", {}), "tool_error"),
    }


def build_action_reply(name, arguments):
    return make_reply(make_action(name, arguments))


async def run_trial(stub, variant, **options):
    row = (await compare([variant], make_cases(1, 5), model=stub.model(**options))).trials.iloc[0]
    assert row.input_tokens + row.output_tokens == stub.billed
    return row


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("name", build_faults(make_tool_reply))
class TestReact:
    async def test_recovers_from_a_transient_fault(self, stub, tools, name, native):
        build_call = make_tool_reply if native else build_action_reply
        answer = "5" if native else make_action("final_answer", {"value": 5})
        stub.script(build_faults(build_call)[name][0], build_call("add", {"a": 2, "b": 3}), answer)
        assert (await run_trial(stub, make_agent(*tools, output=int), native_tools=native)).passed

    async def test_persistent_fault_sets_the_status(self, stub, tools, name, native):
        fault, status = build_faults(make_tool_reply if native else build_action_reply)[name]
        stub.script(fault)
        row = await run_trial(stub, make_agent(*tools, output=int), native_tools=native)
        assert row.status == status and row.calls <= 4
        assert pd.isna(row.passed) if status in INFRASTRUCTURE else not row.passed


def build_plan_reply(name, arguments):
    return make_reply({"steps": [{"tool": name, "arguments": arguments}]})


@pytest.mark.parametrize(
    "name", [name for name in build_faults(make_tool_reply) if name != "same call"]
)
class TestPlanExecute:
    async def test_recovers_from_a_transient_fault(self, stub, tools, name):
        stub.script(
            build_faults(build_plan_reply)[name][0], build_plan_reply("add", {"a": 2, "b": 3}), "5"
        )
        assert (await run_trial(stub, make_agent(*tools, loop=plan_execute, output=int))).passed

    async def test_persistent_fault_sets_the_status(self, stub, tools, name):
        stub.script(build_faults(build_plan_reply)[name][0])
        row = await run_trial(stub, make_agent(*tools, loop=plan_execute, output=int))
        assert row.status in ("endpoint_error", "empty_reply", "replan_limit") and row.calls <= 3


async def test_a_reply_with_no_usage_passes_with_unknown_tokens(stub):
    stub.script(make_tool_reply("add", {"a": 2, "b": 3}, usage=None), "5")
    trials = (
        await compare([make_agent(add, output=int)], make_cases(1, 5), model=stub.model())
    ).trials
    assert trials.passed[0] and trials.input_tokens.isna()[0]


def test_a_bare_function_has_a_finite_timeout():
    assert tool(add).timeout == 30


async def test_replay_does_not_execute_a_timed_out_tool(stub):
    executions = []

    async def hang():
        executions.append(1)
        await asyncio.sleep(600)

    stub.script(make_tool_reply("hang", {}), "ok")
    study = [make_agent(tool(hang, timeout=0.1))], make_cases()
    first = await compare(*study, model=stub.model())
    replayed = await compare(*study, model=stub.model(), mode="replay")
    assert replayed.trials.equals(first.trials) and executions == [1]
